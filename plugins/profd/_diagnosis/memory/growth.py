"""Tells lasting growth of memory from loading, warm-up, a cache that has filled, and a sawtooth."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise
from statistics import median
from typing import NamedTuple

_MIN_SPAN_S, _MIN_STEPS = 4.0, 10
_STEPLESS_SPAN_S = 30.0
"""Without steps, a leak looks like the loading of a model or of data, except that it goes on."""
_WARM_UP_SHARE = 0.2
_RECENT_S = (600.0, 60.0, 15.0)
_EVENNESS = 0.35
_MIN_GAIN = 1 << 20
SETTLING_BYTES = 12 << 20
"""Less growth than this, with no holder, is a heap that settles."""
_EVIDENT_BYTES, _EVIDENT_S = 32 << 20, 6.0
_MAX_READINGS = 400
_MAX_POINTS = 40

Point = tuple[float, float]
"""A time in seconds, and bytes or a count of steps."""


class Growth(NamedTuple):
    bytes_per_s: float = 0.0
    """Or a count a second, for a curve of counts."""
    seconds: float = 0.0
    """For how long it is known to have lasted."""
    steps_per_s: float = 0.0
    """In that time."""

    @property
    def gain(self) -> float:
        return self.bytes_per_s * self.seconds


def evident_growth(
    ages: Sequence[float], steps: Sequence[int], sizes: Sequence[float]
) -> Growth | None:
    """Growth that is worth telling from a curve alone, with no holder to confirm it."""
    found = growth_of(ages, steps, sizes) or Growth()
    return found if found.gain >= _EVIDENT_BYTES and found.seconds >= _EVIDENT_S else None


def growth_of(
    ages: Sequence[float], steps: Sequence[int], sizes: Sequence[float], least_gain: int = _MIN_GAIN
) -> Growth | None:
    """From a curve's columns, oldest first. None if it is too early to tell."""
    return lasting_growth(points_of(ages, steps, sizes), points_of(ages, steps, steps), least_gain)


def points_of(ages: Sequence[float], steps: Sequence[int], sizes: Sequence[float]) -> list[Point]:
    """A curve's readings from the first step on, or all of them if there has been none."""
    rows = list(zip(ages, steps, sizes, strict=False))[-_MAX_READINGS:]
    return [(-age, size) for age, step, size in rows if step or not rows[-1][1]]


def pace(steps: Sequence[Point], last_s: float) -> float:
    """Steps a second, in the last seconds of a curve."""
    recent = [point for point in steps if point[0] >= steps[-1][0] - last_s]
    seconds = recent[-1][0] - recent[0][0] if recent else 0
    return max(recent[-1][1] - recent[0][1], 0) / seconds if seconds > 0 else 0.0


def lasting_growth(
    points: Sequence[Point], steps: Sequence[Point] = (), least_gain: int = _MIN_GAIN
) -> Growth | None:
    """None if it is too early to tell. `steps` are left out for a process that counts none.

    Memory grows if its floor has risen in every part of a recent stretch, and goes on rising.
    """
    if len(points) < 5 or (whole := points[-1][0] - points[0][0]) < _MIN_SPAN_S:
        return None
    settled = [point for point in points if point[0] >= points[0][0] + _WARM_UP_SHARE * whole]
    verdict: Growth | None = Growth()
    for span in (whole, whole / 2, *(each for each in _RECENT_S if each < whole / 2)):
        recent = [point for point in settled if point[0] >= points[-1][0] - span]
        if span < _MIN_SPAN_S or not _rises(recent, settled, least_gain):
            continue
        seconds = recent[-1][0] - recent[0][0]
        steps_per_s = pace(steps, seconds)
        if not steps or steps_per_s * seconds >= _MIN_STEPS or seconds >= _STEPLESS_SPAN_S:
            return Growth(slope(recent), seconds, steps_per_s)
        verdict = None
    return verdict


def _rises(recent: Sequence[Point], settled: Sequence[Point], least_gain: int) -> bool:
    if len(recent) < 4 or (length := recent[-1][0] - recent[0][0]) <= 0:
        return False
    parts: list[list[float]] = [[] for _ in range(4)]
    for time, size in recent:
        parts[min(max(int(4 * (time - recent[0][0]) / length), 0), 3)].append(size)
    floors = [min(part) for part in parts if part]
    gain, earlier = slope(recent) * length, settled[: -len(parts[-1])]
    is_even = all(b - a >= _EVENNESS * gain / len(parts) for a, b in pairwise(floors))
    is_peak = max(parts[-1]) > max(size for _, size in earlier)
    is_rising = len(floors) > 2 and gain >= least_gain and is_even and is_peak
    return is_rising and _goes_on(recent, _EVENNESS * gain / len(recent))


def _goes_on(points: Sequence[Point], least_rise: float) -> bool:
    """A leak may come in bursts. It has ended once it rests for much longer than it did before."""
    floors = reversed(list(accumulate((size for _, size in reversed(points)), min)))
    rose_at, level = [], -least_rise
    for (time, _), floor in zip(points, floors, strict=True):
        if floor >= level + least_rise:
            rose_at.append(time)
            level = floor
    longest_rest = max((b - a for a, b in pairwise(rose_at)), default=0.0)
    return bool(rose_at) and points[-1][0] - rose_at[-1] < 1.75 * longest_rest


def slope(points: Sequence[Point]) -> float:
    """Theil and Sen's, which a step's own swings do not move.

    The points are taken evenly, or a curve's many recent ones would outvote the rest.
    """
    width = (points[-1][0] - points[0][0]) / _MAX_POINTS if points else 0
    spread = {(point[0] - points[0][0]) // width: point for point in points} if width > 0 else {}
    pairs = combinations(list(spread.values())[-2 * _MAX_POINTS :], 2)
    return median([(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairs if b[0] > a[0]] or [0.0])
