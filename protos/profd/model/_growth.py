"""Tells lasting growth of memory from warm-up, a cache that has filled, and a sawtooth."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, pairwise
from statistics import median
from typing import NamedTuple

MIN_SPAN_S = 4.0
_WARM_UP_SHARE = 0.2
_RECENT_S = (600.0, 60.0, 15.0)
_EVENNESS = 0.35
_MIN_GAIN = 1 << 20
_MAX_POINTS = 40

Point = tuple[float, float]
"""A time in seconds, and bytes."""


class Growth(NamedTuple):
    bytes_per_s: float = 0.0
    seconds: float = 0.0
    """For how long it is known to have lasted."""

    @property
    def gain(self) -> float:
        return self.bytes_per_s * self.seconds


def points_of(ages: Sequence[float], steps: Sequence[int], sizes: Sequence[float]) -> list[Point]:
    """A curve's readings from the first step on, or all of them if there has been none."""
    rows = list(zip(ages, steps, sizes, strict=False))
    return [(-age, size) for age, step, size in rows if step or not rows[-1][1]]


def lasting_growth(points: Sequence[Point]) -> Growth | None:
    """None if there are too few readings to tell.

    Memory grows if its floor rises in every part of a recent stretch, and it is at a new peak.
    """
    if len(points) < 5 or (whole := points[-1][0] - points[0][0]) < MIN_SPAN_S:
        return None
    settled = [point for point in points if point[0] >= points[0][0] + _WARM_UP_SHARE * whole]
    for span in (whole, whole / 2, *(each for each in _RECENT_S if each < whole / 2)):
        recent = [point for point in settled if point[0] >= points[-1][0] - span]
        if span >= MIN_SPAN_S and _rises(recent, settled):
            return Growth(_slope(recent), recent[-1][0] - recent[0][0])
    return Growth()


def _rises(recent: Sequence[Point], settled: Sequence[Point]) -> bool:
    if len(recent) < 4 or (length := recent[-1][0] - recent[0][0]) <= 0:
        return False
    parts: list[list[float]] = [[] for _ in range(4)]
    for time, size in recent:
        parts[min(int(4 * (time - recent[0][0]) / length), 3)].append(size)
    floors = [min(part) for part in parts if part]
    gain, earlier = _slope(recent) * length, settled[: -len(parts[-1])]
    is_even = all(b - a >= _EVENNESS * gain / len(parts) for a, b in pairwise(floors))
    is_peak = max(parts[-1]) > max(size for _, size in earlier)
    return len(floors) > 2 and gain >= _MIN_GAIN and is_even and is_peak


def _slope(points: Sequence[Point]) -> float:
    """Theil and Sen's, which a step's own swings do not move."""
    pairs = combinations(points[:: len(points) // _MAX_POINTS + 1], 2)
    return median([(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairs if b[0] > a[0]] or [0.0])
