"""Sets of time intervals, with union (|), intersection (&) and difference (-)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profd.trace._model import Ints, Mask

_GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True, eq=False)
class Intervals:
    """Sorted, disjoint intervals of nanoseconds, none of them empty. Make a set with `of`."""

    start: Ints
    end: Ints

    @staticmethod
    def of(start: Ints, end: Ints) -> Intervals:
        """The union of spans that come in any order."""
        nonempty = end > start
        start, end = start[nonempty], end[nonempty]
        if not len(start):
            return Intervals(start, end)
        order = np.argsort(start, kind="stable")
        start, end = start[order], np.maximum.accumulate(end[order])
        apart = start[1:] > end[:-1]
        return Intervals(start[np.append(True, apart)], end[np.append(apart, True)])

    @staticmethod
    def joined(one: Intervals, other: Intervals) -> Intervals:
        """The intervals of two sets that do not overlap. Those that touch stay apart."""
        start, end = np.append(one.start, other.start), np.append(one.end, other.end)
        return Intervals(np.sort(start), np.sort(end))

    def __len__(self) -> int:
        return len(self.start)

    def __or__(self, other: Intervals) -> Intervals:
        if not self or not other:
            return self or other
        return Intervals.of(np.append(self.start, other.start), np.append(self.end, other.end))

    def __and__(self, other: Intervals) -> Intervals:
        if len(self) > len(other):
            return other & self
        first = np.searchsorted(other.end, self.start, "right")
        count = np.searchsorted(other.start, self.end, "left") - first
        ours = np.repeat(np.arange(len(self)), count)
        theirs = np.arange(len(ours)) + (first - (np.cumsum(count) - count))[ours]
        return Intervals(
            np.maximum(self.start[ours], other.start[theirs]),
            np.minimum(self.end[ours], other.end[theirs]),
        )

    def __sub__(self, other: Intervals) -> Intervals:
        if not self or not other:
            return self
        limits = np.iinfo(np.int64)
        outside = Intervals(np.append(limits.min, other.end), np.append(other.start, limits.max))
        return self & outside

    @property
    def lengths(self) -> Ints:
        return self.end - self.start

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    def take(self, chosen: Mask) -> Intervals:
        return Intervals(self.start[chosen], self.end[chosen])

    def find(self, times: Ints) -> Ints:
        """The index of the interval that holds each time, or -1."""
        if not self:
            return np.full(len(times), -1, np.int64)
        index = np.searchsorted(self.start, times, "right") - 1
        return np.where(times < self.end[index], index, -1)

    def holds(self, time: int) -> bool:
        return bool(self.find(np.array([time], np.int64))[0] >= 0)

    def within(self, start: Ints, end: Ints) -> Ints:
        """How much of the set lies between each start and its end."""
        return self._total_before(end) - self._total_before(start)

    def reach(self, start: Ints, amount: Ints) -> Ints:
        """From each start, when this much of the set has passed. The set must not be empty."""
        wanted = self._total_before(start) + amount
        index = np.clip(np.searchsorted(self._cumulative_lengths, wanted), 1, len(self)) - 1
        reached: Ints = self.start[index] + wanted - self._cumulative_lengths[index]
        return np.maximum(reached, start)

    def spread(self, count: int) -> Ints:
        """A time in each of `count` equal shares of the set, in step with no period."""
        places = np.arange(count) + (np.arange(count) * _GOLDEN_RATIO + 0.5) % 1
        offsets = (places * (self.total / count)).astype(np.int64)
        index = (
            np.minimum(np.searchsorted(self._cumulative_lengths, offsets, "right"), len(self)) - 1
        )
        moments: Ints = self.start[index] + offsets - self._cumulative_lengths[index]
        return moments

    @cached_property
    def _cumulative_lengths(self) -> Ints:
        return np.append(0, np.cumsum(self.lengths))

    def _total_before(self, times: Ints) -> Ints:
        if not self:
            return np.zeros(len(times), np.int64)
        begun = np.searchsorted(self.start, times, "right")
        remaining = np.where(begun > 0, np.maximum(self.end[begun - 1] - times, 0), 0)
        passed: Ints = self._cumulative_lengths[begun] - remaining
        return passed


def innermost(start: Ints, end: Ints, times: Ints) -> Ints:
    """The index of the innermost of these nested spans that holds each time, or -1."""
    asked = np.sort(times)
    order = np.flatnonzero(np.searchsorted(asked, end) > np.searchsorted(asked, start))
    if not (count := len(order)):
        return np.full(len(times), -1, np.int64)
    order = order[np.lexsort((-end[order], start[order]))]
    start, end, index = start[order], end[order], np.arange(count)
    ends = np.sort(end)
    keys = np.sort((index - np.searchsorted(ends, start, "right")) * count + index)
    # It is the latest span to have begun at the depth that is open then.
    begun = np.searchsorted(start, times, "right")
    depth = begun - np.searchsorted(ends, times, "right") - 1
    found = keys[np.searchsorted(keys, depth * count + begun) - 1] % count
    return np.where((depth >= 0) & (found < begun) & (end[found] > times), order[found], -1)


EMPTY = Intervals(np.empty(0, np.int64), np.empty(0, np.int64))
