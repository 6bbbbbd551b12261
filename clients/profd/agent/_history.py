"""The job's steps, counted all the time, and the garbage collections within them."""

from __future__ import annotations

import gc
from _thread import get_ident, get_native_id
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from time import monotonic_ns, time_ns

_RECENT_STEPS = 31


class History:
    def __init__(self) -> None:
        self.count = 0
        self.source = ""
        self.thread = 0
        """The `threading` ident of the thread that took the last step."""
        self._last = 0
        self._lengths: deque[int] = deque(maxlen=_RECENT_STEPS)

    def advance(self) -> None:
        now = monotonic_ns()
        if self._last:
            self._lengths.append(now - self._last)
        self._last, self.thread = now, get_ident()
        self.count += 1

    def typical_s(self) -> float | None:
        """The median of recent steps."""
        lengths = sorted(self._lengths)
        return lengths[len(lengths) // 2] / 1e9 if lengths else None

    def since_s(self) -> float | None:
        """The time since the last step ended."""
        return (monotonic_ns() - self._last) / 1e9 if self._last else None


class Collections:
    """Times garbage collections with no Python code in the callback.

    A signal that comes during a collection is handled in the first bytecode after it. If that is
    in a callback, the exception is printed and dropped, and the job has lost a Ctrl-C.
    """

    def __init__(self) -> None:
        self._marks: deque[tuple[bool, int, int]] = deque(maxlen=20_000)
        self._start = 0
        # The collector calls (phase, info), which getattr takes as a name and a default.
        probe = type("Probe", (), {"start": self._marker(True), "stop": self._marker(False)})
        self._callback = partial(getattr, probe())

    def _marker(self, starting: bool) -> property:
        marks = zip(repeat(starting), iter(time_ns, None), iter(get_native_id, None))
        return property(partial(next, map(self._marks.append, marks)))

    def watch(self) -> None:
        gc.callbacks.append(self._callback)

    def unwatch(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def drain(self) -> Iterator[tuple[int, int, int]]:
        """Start, end and thread of each collection since the last call."""
        for _ in range(len(self._marks)):
            try:
                starting, time, tid = self._marks.popleft()
            except IndexError:  # another thread is draining too
                return
            if not starting and self._start:
                yield self._start, time, tid
            self._start = time if starting else 0
