"""Reports the code that blocks an event loop, so that no other request can be served."""

from __future__ import annotations

from time import monotonic_ns
from typing import Any

from profd.agent._process import event_loops, stacks
from profd.agent._recorders.sampling.sampler import Round
from profd.agent._shared.samples import Seen
from profd.agent._steps.history import History
from profd.agent._watch.backoff import Backoff
from profd.agent._watch.incident_queue import IncidentQueue
from profd.agent._watch.loop_sampler import Callback, LoopSampler
from profd.agent._watch.slow_steps import Rule

_LASTING_S = 5.0
"""From this length on, a block is reported without waiting for its end."""
_MAX_PLACES = 100
_STILL_BLOCKED = "It was still blocked when this was reported."
_MAY_BE_MANY = "This may also have been many short callbacks in a row."
_HELD_THE_GIL = "C code held the GIL, so every other thread waited too."


class _Place:
    def __init__(self) -> None:
        self.backoff = Backoff()
        self.longest: dict[str, Any] | None = None
        """The incident of the longest block since the last report, with the count of them all."""
        self.evidence: dict[str, Any] = {}


class BlockedLoops:
    def __init__(self, history: History, incidents: IncidentQueue) -> None:
        self._history = history
        self._incidents = incidents
        self._sampler = LoopSampler()
        self._places: dict[str, _Place] = {}
        self._rules: list[Rule] = []
        self._capturing = False

    @property
    def has_loops(self) -> bool:
        return self._serves() and self._sampler.has_loops()

    def has_unreported(self) -> bool:
        return any(place.longest for place in list(self._places.values()))

    def take(self, found: Round) -> None:
        if self._serves():
            now, step = monotonic_ns(), self._history.count
            for callback in self._sampler.follow(found, now, step, self._capturing):
                if ids := [rule.id for rule in self._rules if _triggers(rule, callback)]:
                    callback.reported_for.update(ids)
                    self._note(callback, ids)

    def tick(self, rules: list[Rule], capturing: bool, flush: bool) -> None:
        self._rules, self._capturing, now = rules, capturing, monotonic_ns()
        for place in self._places.values():
            if place.longest is not None and (flush or place.backoff.allows(now)):
                place.backoff.note_report(now)
                self._incidents.add(place.longest, **place.evidence)
                place.longest, place.evidence = None, {}

    def _serves(self) -> bool:
        """A training job is judged by its steps. A loop in it is only a logger's."""
        return self._history.source in ("", "manual", "executorch")

    def _note(self, callback: Callback, rule_ids: list[str]) -> None:
        if self._history.thread == callback.thread and self._history.count != callback.step:
            return  # it took steps, which the rules for steps judge
        samples = [Seen(stack, time) for stack, time in callback.samples.most_common()]
        if event_loops.is_interactive(commonest := samples[0].stack[callback.start :]):
            return
        evidence = {"during": samples, "callback_start": callback.start}
        note = "" if callback.is_certain else _MAY_BE_MANY
        if callback.gil_time >= callback.time / 2:
            note = _HELD_THE_GIL
        key = "" if callback.gc_time >= callback.time / 2 else stacks.describe(commonest)
        incident: dict[str, Any] = {
            "kind": "blocked",
            "step": callback.step,
            "duration_ms": callback.time / 1e6,
            "gc_ms": min(callback.gc_time, callback.time) / 1e6,
            "count": 1,
            "note": note if callback.ended else f"{_STILL_BLOCKED} {note}".rstrip(),
            "rules": rule_ids,
        }
        if not callback.ended:
            self._incidents.add(incident, **evidence)
            return
        if len(self._places) >= _MAX_PLACES and key not in self._places:
            del self._places[next(iter(self._places))]
        place = self._places.setdefault(key, _Place())
        earlier = place.longest or {"duration_ms": 0, "count": 0}
        if incident["duration_ms"] > earlier["duration_ms"]:
            place.longest, place.evidence = incident, evidence
        place.longest = {**(place.longest or incident), "count": earlier["count"] + 1}


def _triggers(rule: Rule, callback: Callback) -> bool:
    slow_s = rule.slow_s or (event_loops.BLOCKED_S if rule.slow_factor else float("inf"))
    if callback.ended:
        return callback.time >= slow_s * 1e9
    lasting_s = min(max(slow_s, _LASTING_S), rule.hang_s or float("inf"))
    return callback.time >= lasting_s * 1e9 and rule.id not in callback.reported_for
