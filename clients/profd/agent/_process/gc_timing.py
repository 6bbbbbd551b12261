"""Times garbage collections with no Python code in the callback.

A signal that comes during a collection is handled at the next bytecode. If that bytecode is in a
callback, the exception is printed and dropped, and the job has lost a Ctrl-C. So each callback is
a chain of C iterators, which the collector advances by one item.

A collection may also start at the recursion limit, where calling even a C function raises. `map`
is called with no such check, and `iter` drops any error from looking up `__iter__`. So that lookup
does the work. It cannot see the collector's arguments, and tells a stop by the statistics.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, repeat
from operator import getitem, itemgetter, lt, mul, ne, sub
from time import monotonic_ns, time_ns
from typing import Any

from profd.agent._process.threads import get_native_id

total_ns = deque([0], maxlen=1)
"""Its one item is the time in all collections since `keep_total`."""


def keep_total() -> None:
    lengths = map(mul, _stops(), _compared(sub, monotonic_ns))
    gc.callbacks.append(_callback(map(total_ns.append, accumulate(lengths))))


class GcEvents:
    """Records each garbage collection, for a capture."""

    def __init__(self) -> None:
        self._marks: deque[tuple[bool, int, int]] = deque(maxlen=20_000)
        self._start = 0
        marks = zip(_stops(), iter(time_ns, None), iter(get_native_id, None))  # noqa: B905
        self._callback = _callback(map(self._marks.append, marks))

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def drain(self) -> Iterator[tuple[int, int, int]]:
        """Start, end and thread of each collection since the last call."""
        for _ in range(len(self._marks)):
            try:
                stopping, time, tid = self._marks.popleft()
            except IndexError:  # another thread is draining too
                return
            if stopping and self._start:
                yield self._start, time, tid
            self._start = 0 if stopping else time


def _compared(compare: Callable[[Any, Any], Any], read: Callable[[], object]) -> Iterator[Any]:
    """Each reading against the one before. `pairwise` and `islice` would end at the first error."""
    last = deque([read()], maxlen=2)
    newer = map(getitem, repeat(last), map(bool, map(last.appendleft, iter(read, None))))
    return map(compare, newer, map(getitem, repeat(last), repeat(1)))


def _stops() -> Iterator[bool]:
    """For each call, whether it ends a collection: one has been counted since a start."""
    stops = accumulate(_compared(ne, gc.get_stats), lt, initial=True)
    next(stops)
    return stops


def _callback(work: Iterator[None]) -> Callable[..., object]:
    lookup = property(partial(next, map(itemgetter(1), zip(work, repeat(().__iter__)))))
    return partial(map, int, type("Work", (), {"__iter__": lookup, "__getitem__": int})())
