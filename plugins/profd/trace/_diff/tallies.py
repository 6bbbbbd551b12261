"""Adds up the time of each phase, operator, function and line of a side, stretch by stretch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profd._diagnosis.frames import function_label, line_label
from profd._diagnosis.states import phase_of
from profd.model.summary import PHASE_TITLES
from profd.trace._analysis.account import Account
from profd.trace._analysis.lines import by_line, host_code
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import ON_DEVICE, OP_KINDS
from profd.trace._analysis.slices import Slice, State, times_of, total
from profd.trace._diff.means import Floats, Trials
from profd.trace._diff.periods import Stretches
from profd.trace._model import Ints, Mask

SLICES = 10
"""Of a side that has only samples, so many slices act as its steps. Each is scaled to a second."""
STEP = ("step", "step")
LINE = "line"
FROM_SAMPLES = ("function", LINE)
UNPLACED = ""
"""The name for time that no function or line has, since no sample fell into it."""
_UNMOVED = (State.SLEEP, State.BUSY)


@dataclass
class Tally:
    ms: Floats
    """In each stretch."""
    host_ms: float = 0.0
    """The part of their sum that a busy or a slow host would lengthen."""
    calls: float | None = None

    def __add__(self, other: Tally) -> Tally:
        calls = None if self.calls is None else self.calls + (other.calls or 0)
        return Tally(
            self.ms + other.ms,
            self.host_ms + other.host_ms,
            other.calls if calls is None else calls,
        )


class Tallies:
    """By kind and name. The ranks' steps are pooled."""

    def __init__(self, ranks: Sequence[RankTime], stretches: Stretches, sampled: bool) -> None:
        self._stretches, self._sampled = stretches, sampled
        self._has_operators = any(rank.has_operators.any() for rank in ranks)
        self.empty = Tally(np.zeros(stretches.total))
        self.by_key: dict[tuple[str, str], Tally] = defaultdict(lambda: self.empty)
        self.unplaced: dict[str, Tally] = defaultdict(lambda: self.empty)
        self._steps, self._detailed_steps, self._steps_with_stacks = np.zeros((3, stretches.total))
        self.samples = 0
        """How many stack samples the lines and functions rest on."""
        for rank in ranks:
            (self._add_samples if sampled else self._add_steps)(rank)

    def of(self, key: tuple[str, str]) -> Tally:
        return self.by_key.get(key, self.empty)

    def trials(self, kind: str, tally: Tally) -> Trials:
        """All steps have a length and lines, but only those with operators have the rest."""
        steps = {"step": self._steps, LINE: self._steps_with_stacks}.get(kind, self._detailed_steps)
        return Trials(tally.ms, steps)

    def add_code(self, account: Account) -> None:
        rank = account.rank
        steps = len(_slices(rank) if self._sampled else rank.lengths)
        self._steps_with_stacks += self._stretches.sums(np.arange(steps))
        self.samples += account.sample_count
        detailed = self._detailed(rank)
        functions = {function_label(line): own for line, own in host_code(account).items()}
        functions[UNPLACED] = account.select(State.PYTHON, test=lambda each: not each.stack)
        for name, slices in functions.items():
            if slices := [each for each in slices if detailed[each.step]]:
                self._add_slices(("function", name), rank, slices, [each.ns for each in slices])
        # The account's estimate of the profiler's cost differs from run to run, so it is put back.
        cost = total(account.select(State.PROFILER)) / max(total(account.select(State.CALLS)), 1)
        scales = {State.PROFILER: 0, State.CALLS: 1 + cost}
        for place, slices in by_line(account).items():
            name = line_label(place) if place and place.file else UNPLACED
            times = [each.exposed_ns * scales.get(each.state, 1) for each in slices]
            self._add_slices((LINE, name), rank, slices, times)

    def _detailed(self, rank: RankTime) -> Mask:
        return rank.has_operators if self._has_operators else np.ones_like(rank.has_operators)

    def _add_slices(
        self, key: tuple[str, str], rank: RankTime, slices: list[Slice], ns: list[float]
    ) -> None:
        ms = np.array(ns) / 1e6
        if self._sampled:
            starts = np.array([rank.samples[part[0]].time for part in _slices(rank)])
            step = np.maximum(np.searchsorted(starts, times_of(slices), "right") - 1, 0)
            ms *= 1e9 / np.maximum(np.diff(starts, append=rank.steps.end[-1]), 1)[step]
        else:
            step = np.array([each.step for each in slices])
            ms *= len(rank.lengths)  # a slice's time is of the mean step
        on_host = np.array([each.on_host and each.state not in _UNMOVED for each in slices])
        host_ms = float(self._stretches.sums(step, ms * on_host).sum())
        tally = Tally(self._stretches.sums(step, ms), host_ms)
        if key[1] == UNPLACED:
            self.unplaced[key[0]] += tally
        else:
            self.by_key[key] += tally

    def _add(self, key: tuple[str, str], steps: Ints, ns: Ints | Floats) -> None:
        ms = self._stretches.sums(steps, ns / 1e6)
        self.by_key[key] += Tally(ms, float(ms.sum()))

    def _add_samples(self, rank: RankTime) -> None:
        for at, part in enumerate(_slices(rank)):
            self._steps[at] += 1
            self._detailed_steps[at] += 1
            phases = (PHASE_TITLES[phase_of(rank.samples[each].stack)] for each in part)
            counts = Counter({STEP: len(part)}) + Counter(("phase", name) for name in phases)
            for key, count in counts.items():
                self._add(key, np.array([at]), np.array([1e9 * count / len(part)]))

    def _add_steps(self, rank: RankTime) -> None:
        steps, detailed = np.arange(len(rank.lengths)), self._detailed(rank)
        self._steps += self._stretches.sums(steps)
        self._detailed_steps += self._stretches.sums(steps[detailed])
        self._add(STEP, steps, rank.lengths)
        for name, times in rank.phase_times.items() if rank.has_host else ():
            self._add(("phase", PHASE_TITLES[name]), steps[detailed], times[detailed])
        self._add_calls(rank, detailed)

    def _add_calls(self, rank: RankTime, detailed: Mask) -> None:
        calls = rank.calls
        # Workers can run outside the steps, so a call counts for the last step that began before
        # it, or before its launch.
        start = calls.start.copy()
        if rank.device:
            start[calls.having(*ON_DEVICE)] = rank.device.launches.start
        step = np.maximum(np.searchsorted(rank.steps.start, start, "right") - 1, 0)
        stretch, width = self._stretches.of_step[step], self._stretches.total
        kept = detailed[step] & (stretch >= 0)
        calls, size = calls.take(kept), len(rank.callees)
        cells = calls.callee.astype(np.int64) * width + stretch[kept]
        times = np.bincount(cells, calls.self_time / 1e6, size * width).reshape(size, width)
        counts = np.bincount(calls.callee, calls.counted, size)
        for at in np.flatnonzero(np.bincount(calls.callee)).tolist():
            name, _, role = rank.callees[at]
            host_ms = 0 if role in ON_DEVICE else float(times[at].sum())
            own = Tally(times[at].astype(np.float64), host_ms, float(counts[at]))
            self.by_key[OP_KINDS[role], name] += own


def _slices(rank: RankTime) -> list[Ints]:
    """The indices of the samples of each."""
    return list(filter(len, np.array_split(np.arange(len(rank.samples)), SLICES)))
