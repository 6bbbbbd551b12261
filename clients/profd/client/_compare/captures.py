"""Captures both sides, once their steps are timed, for the lines and findings that changed."""

from __future__ import annotations

import linecache
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from profd.agent._shared.protocol import TURN_SAMPLE_S
from profd.client._client import Client
from profd.client._compare.estimate import Estimate
from profd.client._compare.launch import Launch, OutOfTime
from profd.client._compare.lines import Look, changed_lines
from profd.client._compare.sides import Sides
from profd.client._compare.timing import Timing
from profd.client._compare.turns import take_turn
from profd.model import Options, ProfdError, Selector, State
from profd.model.diff import FindingChange, LineChange
from profd.model.summary import Finding
from profd.trace._diff import findings

_CAPTURE_S = 1.0
_MIN_STEPS = 3
_AT_ONCE = 3
"""Captures of one launch, if the sides run one at a time."""
_MOST_PAIRS = 24
_EXPLAINED = 0.6
_POLL_S = 0.05
_NEED_STEPS = (State.WAITING, State.WARMUP, State.RECORDING, State.FINISHING)
_OF_THE_MACHINE = ("busy-cores",)


class Captures:
    def __init__(self, client: Client, sides: Sides, timing: Timing) -> None:
        self.lines: tuple[LineChange, ...] = ()
        self.problem = ""
        self._client, self._sides, self._timing = client, sides, timing
        self._pairs: list[tuple[Look, Look]] = []

    def run(self, found: Estimate, on_message: Callable[[str], None]) -> None:
        """Until lines explain most of the change."""
        step_ms = found.a * 1e3, found.a * (1 + found.change) * 1e3
        with suppress(OutOfTime):
            for _ in range(_MOST_PAIRS):
                if time.monotonic() + self._sides.start_s >= self._sides.deadline:
                    break
                on_message("Looking for the lines")
                self._pairs += zip(*self._sides.each(self._capture_some), strict=False)
                self.lines = changed_lines(self._pairs, step_ms, (_read, _read))
                if self.problem and not self._pairs:
                    break
                if self._pairs and self._is_explained(found, step_ms[1] - step_ms[0]):
                    break
        self.problem = "" if self._pairs else self.problem or "the time was up"

    def findings(self) -> tuple[FindingChange, ...]:
        """One that comes and goes on a side is neither gone nor new."""
        (usual_a, any_a), (usual_b, any_b) = (
            _tally([pair[side].summary.findings for pair in self._pairs]) for side in (0, 1)
        )
        kept = usual_a.keys() | usual_b.keys()
        a, b = ([each for key, each in side.items() if key in kept] for side in (any_a, any_b))
        return tuple(filter(self._shows_in_lines, findings.compare(a, b)))

    def _shows_in_lines(self, change: FindingChange) -> bool:
        """A finding also comes or goes when only its share of the step changes."""
        gained = (change.b.saves_ms if change.b else 0) - (change.a.saves_ms if change.a else 0)
        moved = sum(abs(each.change_ms) for each in self.lines if each.change_ms * gained > 0)
        return change.status == "remains" or moved >= abs(gained) / 3

    def _is_explained(self, found: Estimate, change_ms: float) -> bool:
        if found.significance != "change":
            return True
        # A long line that has only just passed its noise would otherwise lead by chance.
        surest = max(self.lines, key=lambda e: abs(e.change_ms) - (e.noise_ms or 0), default=None)
        share = sum(each.change_ms for each in self.lines) / change_ms
        return _EXPLAINED <= share <= 1 / _EXPLAINED and surest is self.lines[0]

    def _capture_some(self, launch: Launch) -> list[Look]:
        looks = []
        for _ in range(_AT_ONCE if self._sides.one_at_a_time else 1):
            try:
                looks += [] if launch.has_ended else self._capture(launch)
            except ProfdError as error:
                self.problem = str(error)
            launch.family.freeze()
        return looks

    def _capture(self, launch: Launch) -> list[Look]:
        client, steps = self._client, self._timing.whole_periods(_CAPTURE_S, _MIN_STEPS)
        options = Options(active_iters=steps, warmup=1, start_step=launch.step + 1)
        launch.family.thaw()  # its agents must answer, while its steps still wait
        capture = client.trigger(Selector(pids=tuple(t.pid for t in launch.trainers)), options)
        # The last step lets the recorder's open scopes close.
        turn = take_turn(launch, 1, steps + 1, losses=False)
        launch.family.thaw()
        while not (capture := client.capture(capture.id)).state.final:
            time.sleep(_POLL_S)
            if time.monotonic() >= self._sides.deadline:
                raise OutOfTime
            # Kineto may need further steps, for its kernels to end.
            if client.capture(capture.id).state in _NEED_STEPS and not launch.has_ended:
                take_turn(launch, 0, 1, losses=False)
                launch.family.thaw()
        if not capture.state.has_result:
            reasons = (target.reason for target in capture.targets if target.reason)
            raise ProfdError(next(reasons, f"A capture was {capture.state.value}."))
        summary = client.summary(capture.id)
        client.remove(capture.id)
        if len(turn.lengths) < _MIN_STEPS:
            return []
        return [Look(summary, sum(turn.lengths) / 1e9 / TURN_SAMPLE_S, turn.is_busy)]


def _tally(
    captures: Sequence[Sequence[Finding]],
) -> tuple[dict[object, Finding], dict[object, Finding]]:
    """The findings that most of the captures have, and those that any has."""
    keyed = [findings.by_identity(each) for each in captures]
    every = {k: f for each in keyed for k, f in each.items() if f.cause not in _OF_THE_MACHINE}
    counts = Counter(key for each in keyed for key in each)
    return {key: each for key, each in every.items() if 2 * counts[key] > len(keyed)}, every


def _read(file: str) -> Sequence[str]:
    linecache.checkcache(file)
    return linecache.getlines(file)
