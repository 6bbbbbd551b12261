"""Follows the threads that run an event loop, and finds the callbacks that hold one for long."""

from __future__ import annotations

import sys
from collections import Counter
from contextlib import suppress

from profd.agent._process import event_loops, gc_timing, stacks, threads
from profd.agent._recorders.sampling.sampler import Round
from profd.agent._shared.samples import PAUSED, Stack

_SEARCH_NS = 1_000_000_000
_UNDELAYED_NS = 25_000_000
_MAX_THREADS = 64
_MAX_LOOPS = 8
_MAX_STACKS = 200


class Callback:
    """One callback, for as long as it has been seen to run. Times are in nanoseconds."""

    def __init__(self, thread: int, start: int, step: int, gc_before: int) -> None:
        self.thread = thread
        self.start = start
        """Where its frames begin in each of `samples`."""
        self.step = step
        self.samples: Counter[Stack] = Counter()
        self.time = self.gil_time = self.gc_time = 0
        self.ended = False
        self.is_certain = False
        """It is known to be one callback, and not many with the same stack."""
        self.reported_for: set[str] = set()
        """The ids of the rules that have been told of it while it ran."""
        self._gc_before = gc_before

    def add(self, stack: Stack, time: int, sampled: Round) -> None:
        """Add the time since the last sample, unless another thread or a pause made this late."""
        if sampled.delay not in ("", PAUSED) and sampled.holder == self.thread:
            self.gil_time += sampled.held
        elif sampled.delay or not self.time:
            time = min(time, _UNDELAYED_NS)
        if len(self.samples) >= _MAX_STACKS and stack not in self.samples:
            stack = max(self.samples, key=self.samples.__getitem__)
        self.samples[stack] += time
        self.time += time
        self.gc_time = gc_timing.total_ns[0] - self._gc_before


class _Loop:
    def __init__(self) -> None:
        self.base: Stack = ()
        """The frames that run a loop in C, if the job has started it by a call of its own."""
        self.progress: event_loops.Progress | None = None
        self.has_turned = False
        """Until then it may be a script that only wraps its work in `asyncio.run`."""
        self.callback: Callback | None = None

    def callback_start(self, stack: Stack) -> int | None:
        start = event_loops.callback_start(stack)
        if start is None and self.base and stack[: len(self.base)] == self.base:
            return len(self.base)
        return start


class LoopSampler:
    def __init__(self) -> None:
        self._loops: dict[int, _Loop] = {}
        self._next_search = self._last = self._gc = 0

    def has_loops(self) -> bool:
        return bool(self._loops)

    def follow(self, sampled: Round, now: int, step: int, is_gap: bool) -> list[Callback]:
        """The callbacks that are running or have just ended. The time of a gap goes to none."""
        found: list[Callback] = []
        seen = {sample.ident: sample.stack for sample in sampled.samples}
        for thread, loop in list(self._loops.items()):
            stack = seen.get(thread) or stacks.stack_of(thread)
            if (start := loop.callback_start(stack)) is None:
                del self._loops[thread]
            self._identify(thread, loop, stack)
            moved = loop.progress is not None and loop.progress.has_moved()
            busy = start is not None and start < len(stack)
            if (last := loop.callback) is not None and (
                moved or not busy or is_gap or self._is_another(last, loop, stack)
            ):
                last.ended, loop.callback = True, None
                found.append(last)
            loop.has_turned |= moved or not busy
            if busy and not is_gap and start is not None and loop.has_turned:
                loop.callback = loop.callback or Callback(thread, start, step, self._gc)
                loop.callback.is_certain = loop.progress is not None
                loop.callback.add(stack, now - (self._last or now), sampled)
                found.append(loop.callback)
        if now >= self._next_search and "asyncio" in sys.modules:
            self._next_search = now + _SEARCH_NS
            self._search()
        self._last, self._gc = now, gc_timing.total_ns[0]
        return found

    @staticmethod
    def _is_another(callback: Callback, loop: _Loop, stack: Stack) -> bool:
        first, at = next(iter(callback.samples)), callback.start
        return loop.callback_start(stack) != at or first[at][:2] != stack[at][:2]

    @staticmethod
    def _identify(thread: int, loop: _Loop, stack: Stack) -> None:
        """Find the loop's object: by a task that it is running, or else from its frame."""
        known = loop.progress.loop() if loop.progress else None
        for found, coroutine in event_loops.running_tasks():
            owner = getattr(found, "_thread_id", None)
            is_here = owner == thread if owner else any(frame[:2] == coroutine for frame in stack)
            if is_here or found is known:
                break
        else:
            found = event_loops.loop_on(thread)
        if found is not None and found is not known:
            with suppress(TypeError):
                loop.progress = event_loops.Progress(found)
                loop.progress.has_moved()

    def _search(self) -> None:
        coroutines = [coroutine for _, coroutine in event_loops.running_tasks()]
        for thread in threads.idents()[-_MAX_THREADS:]:
            if thread in self._loops or len(self._loops) >= _MAX_LOOPS:
                continue
            stack, loop = stacks.stack_of(thread), _Loop()
            task = next((at for at, frame in enumerate(stack) if frame[:2] in coroutines), 0)
            loop.base = stack[:task]
            if (start := loop.callback_start(stack)) is not None:
                loop.has_turned = start == len(stack)
                self._loops[thread] = loop
