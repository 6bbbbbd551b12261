"""Says from which stack each operator was called, and how sure that is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import takewhile

import numpy as np

from profd._diagnosis import places
from profd._diagnosis.frames import line_label, parse_frame
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.graph import Graph
from profd.trace._analysis.intervals import innermost
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK, Role
from profd.trace._analysis.slices import Stack
from profd.trace._analysis.thresholds import LONG_GAP_NS
from profd.trace._model import Frame, Ints, Sample
from profd.trace._nesting import lay_out
from profd.trace._queries import rows_by, sample_times

_CONTEXT = 3
"""Two operators are taken to be of one line if so many on each side of them have the same names."""
_NEAR = 8
"""Between two sampled operators that are further apart, the job may have left their function."""
_MAX_DEPTH = 400


class OperatorStacks:
    """Python stays on one line while an outermost operator runs, so one sample in it is proof.

    Few operators are ever sampled. But steps and layers repeat, so a sample in its twin will do.
    Any other operator gets the frames that the sampled ones on both sides of it share.
    """

    def __init__(self, rank: RankTime, graph: Graph) -> None:
        self._rank, self._graph = rank, graph
        self.stacks: list[Stack] = [()]
        self._numbers: dict[Stack, int] = {(): 0}
        self._sampled: dict[int, tuple[Ints, Ints, Ints]] = {}
        self._backward = rank.host.time(rank.host.having(Role.BACKWARD))

    def at(self, time: Ints, track: np.ndarray | None = None) -> tuple[Ints, Ints]:
        """An index into `stacks` for each time, and how many nanoseconds away it was sampled.

        That is zero if the stack is sure. Backward counts for the line that made the node.
        """
        rank = self._rank
        track = np.full(len(time), rank.thread) if track is None else track.copy()
        training = (track == rank.thread) | np.isin(
            track, rank.host.track[rank.on_training_threads]
        )
        backward = training & (self._backward.find(time) >= 0)
        if self._graph and backward.any():
            time = np.where(backward, self._graph.made_at(time), time)
        track[backward] = rank.thread
        found, away = np.zeros((2, len(time)), np.int64)
        for number, own in rows_by(track.astype(np.int32)).items():
            if number in self._samples:
                ends, stacks, distances = self._of_operators(number)
                operator = np.searchsorted(ends, time[own], "right")
                found[own], away[own] = stacks[operator], distances[operator]
        if len(rank.python_rows) or not rank.all_samples:
            unsure = training & ((away > 0) | (found == 0))
            found[unsure], away[unsure] = self.in_spans(time[unsure]), 0
        return found, away

    def in_spans(self, time: Ints) -> Ints:
        """From Python spans, which have each function's first line, or else from scopes."""
        rows, stacks = self._spans
        start = self._rank.trace.events.start[rows]
        end = start + self._rank.trace.events.duration[rows]
        return np.append(stacks, 0)[innermost(start, end, time)]

    @cached_property
    def _samples(self) -> dict[int, list[Sample]]:
        found = defaultdict(list)
        for sample in self._rank.all_samples:
            if sample.stack:
                found[sample.track].append(sample)
        return dict(found)

    @cached_property
    def _spans(self) -> tuple[Ints, Ints]:
        """Their rows, and each one's stack."""
        rank, trace = self._rank, self._rank.trace
        if not len(rows := rank.python_rows):
            named = rank.host.having(Role.SCOPE, Role.MODULE, Role.OPTIMIZER, Role.DATA)
            scopes = rank.host.take(named & (rank.host.track == rank.thread))
            used, index = np.unique(scopes.callee, return_inverse=True)
            names = [self._number((Frame(rank.callees[at].name, "", 0),)) for at in used.tolist()]
            return scopes.row, np.array(names, np.int64)[index]
        parent = lay_out(trace, rows).parent
        stacks = np.full(len(trace.events) + 1, -1, np.int64)  # by row. The last is for "no parent"
        stacks[-1], left = 0, rows
        for _ in range(_MAX_DEPTH):
            ready = stacks[parent[left]] >= 0
            level, left = left[ready], left[~ready]
            calls, index = np.unique(
                stacks[parent[level]] << 32 | trace.events.name[level], return_inverse=True
            )
            numbers = [self._called(*divmod(call, 1 << 32)) for call in calls.tolist()]
            stacks[level] = np.array(numbers, np.int64)[index]
            if not len(left):
                break
        rows = rows[stacks[rows] >= 0]
        return rows, stacks[rows]

    def _called(self, caller: int, name: int) -> int:
        frame = parse_frame(self._rank.trace.names[name])
        return self._number((*self.stacks[caller], frame)) if frame else caller

    def _of_operators(self, track: int) -> tuple[Ints, Ints, Ints]:
        """The ends of a thread's outermost operators, and their stacks and distances and a zero."""
        if track not in self._sampled:
            calls = self._rank.calls
            work = calls.take(calls.having(*WORK) & (calls.track == track)).outermost()
            if self._graph:
                work = work.take(self._backward.find(work.start) < 0)
            stacks, away = np.zeros((2, len(work) + 1), np.int64)
            if len(work):
                stacks[:-1], away[:-1] = self._from_samples(work, self._samples[track])
            self._sampled[track] = work.start + work.duration, stacks, away
        return self._sampled[track]

    def _from_samples(self, work: Calls, samples: list[Sample]) -> tuple[Ints, Ints]:
        times, end = sample_times(samples), work.start + work.duration
        operator = np.minimum(np.searchsorted(end, times, "right"), len(work) - 1)
        inside = (work.start[operator] <= times) & (times < end[operator])
        beside = (operator > 0) & (work.start[operator] - end[operator - 1] < LONG_GAP_NS)
        beside &= ~inside & (times < end[operator])
        position = self._positions(work)
        found = np.zeros(len(work), np.int64)
        for keys in (position, self._contexts(work)):
            found = np.where(found > 0, found, self._shared(keys, operator, samples, inside))
        landmarks = np.where(found > 0, found, self._shared(position, operator, samples, beside))
        between, away = self._between(work, position, landmarks)
        return np.where(found > 0, found, between), np.where(found > 0, 0, away)

    def _shared(
        self, keys: Ints, operator: Ints, samples: Sequence[Sample], chosen: np.ndarray
    ) -> Ints:
        """For each operator, the frames that all chosen samples in those with its key share."""
        by_key = defaultdict(set)
        for at in np.flatnonzero(chosen).tolist():
            by_key[int(keys[operator[at]])].add(samples[at].stack)
        known = np.array(sorted(by_key), np.int64)
        stacks = [self._number(_agreed(by_key[key])) for key in known.tolist()]
        index = np.searchsorted(known, keys)
        return np.where(np.append(known, -1)[index] == keys, np.array([*stacks, 0])[index], 0)

    def _between(self, work: Calls, position: Ints, landmarks: Ints) -> tuple[Ints, Ints]:
        index = np.arange(len(work))
        before = np.maximum.accumulate(np.where(landmarks > 0, index, 0))
        after = np.minimum.accumulate(np.where(landmarks > 0, index, index[-1])[::-1])[::-1]
        in_one_step = position[after] - position[before] == after - before
        pairs = landmarks[before] << 32 | landmarks[after] << 1 | (after - before > _NEAR)
        kinds, kind = np.unique(pairs * in_one_step, return_inverse=True)
        stacks = [
            self._around(pair >> 32, pair >> 1 & 2**31 - 1, pair & 1) for pair in kinds.tolist()
        ]
        away = np.minimum(work.start - work.start[before], work.start[after] - work.start)
        return np.array(stacks, np.int64)[kind], np.maximum(away, 1)

    def _around(self, before: int, after: int, far: int) -> int:
        stack = _common(self.stacks[before], self.stacks[after])
        outer = places.above_modules(stack)
        if far and outer != stack:
            stack = stack[: len(outer) + 1]
        elif far and stack and before == after:  # a loop may have come round to the same line
            stack = (*stack[:-1], stack[-1]._replace(line=places.UNKNOWN_LINE))
        return self._number(stack)

    def _positions(self, work: Calls) -> Ints:
        """A number for each operator, which its twins in steps of the same kind share."""
        step = np.searchsorted(self._rank.steps.start, work.start, "right")
        ordinal = np.arange(len(work)) - np.searchsorted(step, step)
        signature = np.bincount(step), np.bincount(step, (work.callee + 1.0) * (ordinal + 1))
        kind = np.unique(signature, axis=1, return_inverse=True)[1].ravel()
        positions: Ints = (kind[step].astype(np.int64) << 32) + ordinal
        return positions

    def _contexts(self, work: Calls) -> Ints:
        """A number that its twins in other layers, and in other turns of a loop, share."""
        keys = self._graph.feeds_backward(work.start).astype(np.int64)
        for shift in range(-_CONTEXT, _CONTEXT + 1):
            keys = (keys * 1_000_003 + np.roll(work.callee, shift)) % (1 << 41)
        return keys

    def _number(self, stack: Stack) -> int:
        if (number := self._numbers.get(stack)) is None:
            number = self._numbers[stack] = len(self.stacks)
            self.stacks.append(stack)
        return number


def operator_lines(
    rank: RankTime, time: Ints, track: np.ndarray, labels: dict[str | None, int]
) -> tuple[Ints, Ints]:
    """As `OperatorStacks.at`, but with each stack's line, which it numbers in `labels`."""
    operators = rank.host.take(rank.host.having(Role.OPERATOR, Role.BACKWARD))
    known = OperatorStacks(rank, Graph(rank, operators))
    stacks, away = known.at(time, track)
    lines = map(places.Places([sample.stack for sample in rank.samples]).line, known.stacks)
    numbers = [labels.setdefault(line and line_label(line), len(labels)) for line in lines]
    return np.array(numbers)[stacks], away


def _agreed(stacks: set[Stack]) -> Stack:
    """A sample that waited for the GIL may show the code just after its operator."""
    return reduce(_common, sorted(stacks))


def _common(one: Stack, other: Stack) -> Stack:
    """The outer frames that both have, and the function in which their lines part."""
    same = tuple(a for a, _ in takewhile(lambda p: p[0] == p[1], zip(one, other, strict=False)))
    for a, b in zip(one[len(same) :][:1], other[len(same) :], strict=False):
        if places.function_of(a) == places.function_of(b):
            return (*same, a._replace(line=places.UNKNOWN_LINE))
    return same
