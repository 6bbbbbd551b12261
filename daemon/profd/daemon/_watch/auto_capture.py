"""Captures a lasting slowdown, within the rule's --cooldown and --max-captures."""

from __future__ import annotations

import asyncio
import time
from weakref import WeakValueDictionary

from msgspec.structs import replace

from profd.daemon._agents.registry import Agent, Registry
from profd.daemon._agents.selection import Selection
from profd.daemon._captures import arming
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._watch.incident_capture import without_capture
from profd.model import Incident, Options, ProfdError, Rule

COOLDOWN_S = 600.0
MAX_CAPTURES = 3
_REMEMBERED_JOBS = 10_000


class AutoCapture:
    def __init__(self, registry: Registry, lifecycle: Lifecycle) -> None:
        self._registry = registry
        self._lifecycle = lifecycle
        self._history: dict[tuple[str, object], list[tuple[float, str]]] = {}
        """The time and the id of each capture that was started, by rule and job."""
        self._deciding: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        """By rule and job. A job's ranks report a slowdown together, and share one capture."""

    async def capture(self, incident: Incident, rule: Rule, agents: list[Agent]) -> Incident:
        """Capture `agents`, the job's ranks that the rule applies to, if the rule's limits allow.

        Returns the incident with the capture's id, or with a note on why there is no capture.
        """
        first = min(agents, key=lambda agent: agent.start_time)
        key = (rule.id, (first.pid, first.start_time))
        taken = self._history.setdefault(key, [])
        if len(self._history) > _REMEMBERED_JOBS:
            del self._history[next(iter(self._history))]
        async with self._deciding.setdefault(key, asyncio.Lock()):
            return await self._capture(incident, rule, agents, taken)

    async def _capture(
        self, incident: Incident, rule: Rule, agents: list[Agent], taken: list[tuple[float, str]]
    ) -> Incident:
        cooldown = COOLDOWN_S if rule.cooldown_s is None else rule.cooldown_s
        if taken and taken[-1][1] in self._lifecycle.runs:  # another rank reported it first
            return replace(incident, capture_id=taken[-1][1])
        if len(taken) >= (rule.max_captures or MAX_CAPTURES):
            why = f"--max-captures is {len(taken)}, and the last was {taken[-1][1]}."
        elif taken and (ago := time.monotonic() - taken[-1][0]) < cooldown:
            why = f"{taken[-1][1]} was taken {ago:.0f} s before, and --cooldown is {cooldown:g} s."
        else:
            try:
                await self._registry.refresh(agents)
                ranks = sorted(agents, key=lambda agent: agent.process.rank or 0)
                plan = arming.plan(Selection(ranks, []), Options(active_iters=rule.capture_steps))
                capture = await self._lifecycle.trigger(plan, f"rule {rule.id}")
            except ProfdError as error:
                why = str(error)
            else:
                taken.append((time.monotonic(), capture.id))
                return replace(incident, capture_id=capture.id)
        return without_capture(incident, why)
