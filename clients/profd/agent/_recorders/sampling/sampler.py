"""Samples the threads' stacks into a span log, each with what its thread was doing."""

from __future__ import annotations

import ctypes
import os
import posix
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic_ns, time_ns
from typing import ClassVar

from profd.agent._process import stacks, threads
from profd.agent._process.descriptors import Descriptor
from profd.agent._recorders.sampling.gil import Gil, Moment
from profd.agent._spans.span_log import SpanLog

_OTHERS_AT_ONCE = 8
_MAX_OPEN_FILES = 8
_MAX_REPEATS = 2000
_LONG_CALL_NS = 1_000_000
_LONG_CALL_SWITCHES = 4
_GOLDEN_RATIO = 0.6180339887498949


class Sampler:
    """Only the link thread uses it, in place of its own wait."""

    gil: ClassVar[Gil | None] = None
    """Without it, samples favour the lines that release the GIL, and know only long waits."""

    def __init__(
        self,
        log: SpanLog,
        interval_s: float,
        target: Callable[[], tuple[int, int]],
        other_threads: bool = True,
    ) -> None:
        """`target` gives the ident and native id of the thread that matters, or zeros for none."""
        self._log = log
        self._interval = int(interval_s * 1e9)
        self._target = target
        self._with_others = other_threads
        self._due = monotonic_ns()
        self._count = 0
        self._moment = Moment()
        self._files: dict[int, Descriptor | None] = {}
        self._others: dict[int, tuple[int, int, int]] = {}
        """By native id, at the last sample: the time, the thread's CPU time, and its stack's id."""
        self._cpu_time = -1
        """Of the thread that matters, at the last sample."""
        self._closed = False

    def wait(self, socket: int, seconds: float) -> bool:
        """Wait for about this long, or until the socket is readable, and return whether it is."""
        if (left := self._due - monotonic_ns()) <= 0:
            # Never at once: we have the GIL now because the job is at a line that releases it.
            left = self._next_interval()
            self._due = monotonic_ns() + left
        # The link thread's tick moves to the sample if that is near: each waking costs the job.
        if left > seconds * 1e9 + self._interval / 2:
            return threads.readable(socket, seconds)
        moment, (ident, tid) = self._moment, self._target()
        if self.gil is None or not ident:
            moment = Moment(time_ns() + left)
            if threads.readable(socket, left / 1e9):
                return True
        elif self.gil.wait(socket, left, self._system_call_file(tid), ctypes.byref(moment)):
            return True
        if ident and self._target() == (ident, tid):
            self._sample(ident, tid, moment)
        return False

    def close(self) -> None:
        self._closed = True
        for file in list(self._files.values()):
            if file is not None:
                file.close()

    def _next_interval(self) -> int:
        """Uneven intervals keep in step with no period of the job's."""
        self._count += 1
        return int(self._interval * (0.5 + self._count * _GOLDEN_RATIO % 1))

    def _sample(self, ident: int, tid: int, moment: Moment) -> None:
        # No stack can have changed while we waited for the GIL, as during a long call of C.
        if self.gil is None:
            late, state = self._judge_by_clocks(tid, moment)
        else:
            late, state = time_ns() - moment.time if moment.holder else 0, self.gil.state(moment)
        times = range(moment.time, moment.time + max(late, 1), self._interval)[:_MAX_REPEATS]
        if moment.holder == ident and state in ("", "run", "gil"):
            state = "python"
        in_long_call = late > _LONG_CALL_NS and moment.holder in (ident, 0)
        stack = self._stack_id(ident, before_entry=in_long_call)
        found = [(tid, stack, state)]
        if self._with_others:
            found += self._other_threads(ident, moment)
        for time in times:
            for each in found:
                self._log.sample(time, *each)

    def _judge_by_clocks(self, tid: int, moment: Moment) -> tuple[int, str]:
        """For how long a call has kept the GIL from us, and the state, with no native library."""
        late, switch = time_ns() - moment.time, sys.getswitchinterval() * 1e9
        before, self._cpu_time = self._cpu_time, threads.cpu_time_ns(tid)
        if late > _LONG_CALL_SWITCHES * switch:
            return late, ""
        moment.time += late  # Python code may have run meanwhile
        # The thread has not run since the last sample, although the GIL was to be had.
        return 0, "sleep" if self._cpu_time == before and late < switch else ""

    def _other_threads(self, training: int, moment: Moment) -> list[tuple[int, int, str]]:
        others = [(i, tid) for i, (tid, _) in threads.listed().items() if tid and i != training]
        if len(others) > _OTHERS_AT_ONCE:
            turn = self._count * _OTHERS_AT_ONCE % len(others)
            others = others[turn:] + others[:turn]
            others.sort(key=lambda other: other[0] != moment.holder)
        found, now = [], monotonic_ns()
        for ident, tid in others[:_OTHERS_AT_ONCE]:
            used = threads.cpu_time_ns(tid)
            then, before, stack = self._others.get(tid, (now, -1, 0))
            stack = stack if used == before else self._stack_id(ident, before_entry=False)
            self._others[tid] = (now, used, stack)
            busy = before >= 0 and 4 * (used - before) > now - then
            found.append((tid, stack, "python" if ident == moment.holder else "run" * busy))
        return found

    def _stack_id(self, ident: int, before_entry: bool) -> int:
        stack = stacks.stack_of(ident, before_entry)
        return self._log.stack(stack, lambda: stacks.generators(ident))

    def _system_call_file(self, tid: int) -> int:
        """If the job has closed and reused the number, a read at an offset does it no harm."""
        if tid not in self._files and len(self._files) < _MAX_OPEN_FILES and not self._closed:
            self._files[tid] = None
            with suppress(OSError):
                path = f"/proc/self/task/{tid}/syscall"
                self._files[tid] = Descriptor(posix.open(path, os.O_RDONLY))
            if self._closed:  # by the finisher, meanwhile
                self.close()
        file = self._files.get(tid)
        return -1 if file is None else file.unchecked
