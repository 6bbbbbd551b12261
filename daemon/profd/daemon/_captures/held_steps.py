"""Finds the steps that a job's flight recorder still holds. Times are on the job's own clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.memory import Mark, SharedMemory

_MAX_SWITCH_NS = 200_000
"""A capture switches operators on just after a step begins, and no operator runs in between."""


class HeldStep(NamedTuple):
    number: int
    start: int
    end: int
    tid: int
    """The thread that ended it."""
    operators: bool


class HeldSteps:
    """A reading of the newest `count` marks. `ended` is the Unix time of a dead job's end.

    With `as_of`, a Unix time too, it leaves out what a living job has done since.
    """

    def __init__(
        self,
        memory: SharedMemory,
        count: int,
        ended: float | None = None,
        as_of: float | None = None,
    ) -> None:
        self.clock_offset = memory.word(layout.CLOCK_OFFSET_AT)
        # A mark's time is the job's word, so keep it within what Unix time can be.
        self._marks = [mark for mark in memory.marks(count) if mark.time < layout.NEVER // 2]
        if as_of is not None:
            ended, until = as_of, int(as_of * 1e9) - self.clock_offset
            self._marks = [mark for mark in self._marks if mark.time <= until]
        newest = self._marks[-1].time if self._marks else 0
        now = time.time_ns() if ended is None else int(ended * 1e9)
        self.now = max(now - self.clock_offset, newest)
        self._since = memory.complete_since(layout.SCOPES)
        # The first number is left out: its start is unread, overwritten, or the process's.
        steps = list(_steps(self._marks, self.now))
        self.running = steps[-1] if len(steps) > 1 else None
        """The step that has not ended, as far as it has come."""
        self.ended = [step for step in steps[1:-1] if step.start >= self._since]

    def slices(self, since: int) -> list[HeldStep]:
        """Time with no steps in it, divided where operators were switched on or off."""
        edges = [next(same) for _, same in groupby(self._marks, lambda mark: bool(mark.operators))]
        ends = [*(mark.time for mark in edges[1:]), self.now]
        since = max(since, self._since)
        found = [(mark, end) for mark, end in zip(edges, ends, strict=False) if end > since]
        return [
            HeldStep(number, max(mark.time, since), end, 0, bool(mark.operators))
            for number, (mark, end) in enumerate(found)
        ]


def read_back(
    memory: SharedMemory, enough: Callable[[HeldSteps], bool], as_of: float | None = None
) -> HeldSteps:
    """Reads further back until there is `enough`, which is asked only if some step has ended.

    All the marks take some tens of milliseconds: call it in a thread.
    """
    for count in (128, 2048):
        if (held := HeldSteps(memory, count, as_of=as_of)).ended and enough(held):
            return held
    return HeldSteps(memory, layout.MARKS, as_of=as_of)


def _steps(marks: Sequence[Mark], now: int) -> Iterator[HeldStep]:
    first = off = 0
    for index, mark in enumerate(marks):
        following = marks[index + 1] if index + 1 < len(marks) else None
        end = now if following is None else following.time
        off += 0 if mark.operators else end - mark.time
        if following is None or following.step != mark.step:
            start, tid = marks[first].time, (following or marks[first]).tid
            recorded = off <= _MAX_SWITCH_NS and 2 * off < end - start
            yield HeldStep(min(mark.step, layout.NEVER), start, max(end, start), tid, recorded)
            first, off = index + 1, 0
