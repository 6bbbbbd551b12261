"""The training thread's CPU time as it grows. It shows in which steps the thread had no core."""

from __future__ import annotations

from collections import deque
from time import time_ns

from profd.agent._process import threads

_EVERY_NS = 15_000_000
_KEPT = 400
_PARTS = 60


class CpuCurve:
    """Only the link thread adds to it. It reads one clock, which does not release the GIL."""

    def __init__(self) -> None:
        self._tid = 0
        self._points: deque[tuple[int, int]] = deque(maxlen=_KEPT)

    def add(self, tid: int, window_ns: int = 0) -> None:
        """As a window grows its points move apart, so that its start stays among those kept."""
        now, points = time_ns(), self._points
        if tid != self._tid or (points and now < points[-1][0]):
            self._tid = tid
            points.clear()
        if tid and not (points and now - points[-1][0] < max(_EVERY_NS, window_ns // _PARTS)):
            points.append((now, threads.cpu_time_ns(tid)))

    def columns(self) -> dict[str, list[int]]:
        """In microseconds. The time is Unix time."""
        points = self._points.copy()
        return {"at_us": [at // 1000 for at, _ in points], "ran_us": [n // 1000 for _, n in points]}
