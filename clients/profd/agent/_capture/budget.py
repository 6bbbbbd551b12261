"""How much memory a capture may take, and whether it is about to take more.

Counting events is not enough. The profiler can keep tensors alive and fragment the heap, and a
GPU's events cannot be counted at all. So the budget also follows how much the process really grows.
"""

from __future__ import annotations

from collections import deque
from time import monotonic

from profd.agent._process import limits
from profd.agent._recorders.recorder import Recorder
from profd.agent._spans.span_log import SpanLog
from profd.agent._steps.gauges import resident_bytes

MIN_LIMIT = 8 << 20
"""With less than this to spare, a capture does not start."""
_DEFAULT_SHARE = 0.25
_MAX_SHARE = 0.6
_UNKNOWN_HEADROOM = 1 << 30
_HEADROOM_EVERY_S = 0.25
_SPAN_BYTES = 100


class Budget:
    def __init__(self, asked: int | None, recorder: Recorder, log: SpanLog) -> None:
        """The limit is a share of the headroom, and no more than the user has `asked` for."""
        new_threads = 2 if recorder.uses_profiler else 0  # the finisher, and one of the profiler's
        headroom = limits.headroom(new_threads)
        self._headroom = _UNKNOWN_HEADROOM if headroom is None else headroom
        self._headroom_read_at = self._began_at = monotonic()
        share = int(self._headroom * (_MAX_SHARE if asked else _DEFAULT_SHARE))
        self.limit = min(asked or share, share)
        self.too_small = share < MIN_LIMIT
        self.set_by_job = self.limit != asked and (bool(asked) or share < _UNKNOWN_HEADROOM // 4)
        """Whether the job is short of memory, so that a higher --max-memory would not help."""
        self._recorder, self._log = recorder, log
        self._peak_before = limits.peak_resident_bytes()
        self._low_before = resident_bytes() or self._peak_before
        self._recent: deque[tuple[float, int]] = deque()
        self._growth = 0
        self._at_last_step = (0, 0)
        self._rising: tuple[int, int, int] | None = (0, 0, 0)
        """While each step ends larger than the last: their number, and the first and last size."""

    def measure(self, step_s: float | None, begun: bool) -> None:
        """Track the growth of the process, without taking a step's activations for growth.

        That is the rise of its low point over a step. A rise above its highest earlier size counts
        at once, since one step may be long.
        """
        if not self._recorder.uses_profiler:  # any growth is the job's own
            return
        now = monotonic()
        if now - self._headroom_read_at >= _HEADROOM_EVERY_S:
            self._read_headroom()
        if (size := resident_bytes()) is None:
            return
        while self._recent and self._recent[-1][1] >= size:
            self._recent.pop()  # so that the oldest one left is always the lowest
        self._recent.append((now, size))
        while self._recent[0][0] < now - (step_s or 1):
            self._recent.popleft()
        low = self._recent[0][1]
        if not begun:
            self._low_before, self._peak_before = low, max(size, self._peak_before)
            self._began_at = now
        elif now - self._began_at <= (step_s or 1):  # the few earlier readings may all be high
            self._low_before = min(self._low_before, size)
        self._growth = max(low - self._low_before, size - self._peak_before, 0)

    def allows_another_step(self) -> bool:
        """Call it at each recorded step's end. The next is taken to add as much as that one."""
        if self._recorder.uses_profiler:
            self._measure_at_boundary()
        (last_peak, last_growth), peak = self._at_last_step, self._peak_bytes()
        self._at_last_step = (peak, self._growth)
        # Growth counts twice, because the low point that shows it is a step old.
        return not self.is_exceeded(max(peak - last_peak, 0) + max(self._growth - last_growth, 0))

    def is_exceeded(self, bytes_to_come: int = 0) -> bool:
        if self._to_finish(bytes_to_come) > self._headroom * _MAX_SHARE:  # others took the room
            self.set_by_job = True
            return True
        return self._peak_bytes() + bytes_to_come > self.limit

    def can_finish(self) -> bool:
        """Running out of memory in the profiler's C++ would abort the job."""
        self._read_headroom()
        return self._to_finish() < self._headroom

    def _measure_at_boundary(self) -> None:
        """Several short steps may pass between two calls of `measure`.

        A job that is larger at the end of every step is growing, even below its earlier peak.
        """
        size = resident_bytes() or 0
        self._growth = max(self._growth, size - self._peak_before)
        if self._rising is not None:
            rises, first, last = self._rising
            self._rising = (rises + 1, first or size, size) if size > last else None
            if self._rising and rises:
                kept = (size - first) * (rises + 1) // rises
                self._growth = max(self._growth, min(kept, size - self._low_before))

    def _peak_bytes(self) -> int:
        """What the capture would take at its peak, if it ended now."""
        recorded = max(self._recorder.memory()[0], self._growth)
        return recorded + self._to_finish() + self._log.lines_written * _SPAN_BYTES

    def _to_finish(self, bytes_to_come: int = 0) -> int:
        counted = self._recorder.memory()[1] + bytes_to_come
        return max(counted, self._growth * self._recorder.growth_factor)

    def _read_headroom(self) -> None:
        self._headroom_read_at = monotonic()
        if (headroom := limits.headroom()) is not None:
            self._headroom = headroom
