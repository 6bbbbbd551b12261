"""Looks for a lasting shift in the latest buckets. docs/history.md has the method.

Libraries for change points need numpy, which the daemon does without, and would find the machine's
shifts as readily as the job's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import copysign, log, sqrt
from statistics import median
from typing import NamedTuple

from profd._diagnosis.history.buckets import regroup
from profd._diagnosis.history.periods import Period, compare, function_at, spread
from profd.model import Bucket
from profd.model._history import LineShift

WINDOWS_S = tuple(120 * 4**power for power in range(8))
"""From two minutes to three weeks. A drift shows only in one that is long enough."""
LOOKS_PER_WINDOW = 12
_PARTS = 48
_MIN_BEFORE, _MIN_AFTER = 4, 6
_MIN_BEFORE_S = 7.0
_LEAST, _LEAST_S = 0.07, 45.0
_LARGE, _LARGE_S = 0.25, 20.0
"""A change of this size must have lasted this long."""
_UNEXPLAINED, _UNEXPLAINED_S, _STEADY = 0.1, 300.0, 0.025
"""With no line to show for it, the pace must have been this steady for so long on both sides."""
_APART = 0.85
"""So many of each side's parts must lie on that side of the middle."""
_OUTLIER = 1.5
_LINES_TRIED = 2
_EDGE = 4


class Found(NamedTuple):
    at: float
    step: int
    is_drift: bool
    before_ms: float
    after_ms: float
    lines: tuple[LineShift, ...]
    settled: int
    """The step from which the next change is to be looked for."""


def find(buckets: Sequence[Bucket]) -> Found | None:
    """A machine's noise may hide a shift in the pace, but not one in a line's share."""
    usable = [each for each in buckets if each.captured_s < each.seconds / 10]
    parts = regroup([each for each in usable if each.samples] or usable, _PARTS)
    if len(parts) < _MIN_BEFORE + _MIN_AFTER:
        return None
    for series, least in _series(parts):
        if (at := _split(series, least)) and (found := _judge(parts, series, at)):
            return found
    return None


def _series(parts: Sequence[Bucket]) -> Iterator[tuple[list[float], float]]:
    """Each comes with the least shift in it that could matter."""
    yield [log(part.step_ms) for part in parts], _LEAST / 2
    yield from _shares(parts, function_at)
    yield from _shares(parts, str)


def _shares(
    parts: Sequence[Bucket], key: Callable[[str], str]
) -> Iterator[tuple[list[float], float]]:
    shares: list[dict[str, float]] = [defaultdict(float) for _ in parts]
    gains: dict[str, float] = defaultdict(float)
    for at, (part, own) in enumerate(zip(parts, shares, strict=True)):
        for line in part.lines:
            own[where := key(line.where)] += line.seconds / part.seconds
            gains[where] += line.seconds / part.seconds * (at - (len(parts) - 1) / 2)
    for where in sorted(gains, key=lambda each: -abs(gains[each]))[:_LINES_TRIED]:
        yield [own[where] for own in shares], _LEAST / 2


def _split(series: Sequence[float], least: float) -> int:
    """Where it parts into two levels, or zero. By ranks, an outlier counts like any part."""
    count = len(series)
    ranks = [sum((each > other) - (each < other) for other in series) for each in series]
    sums = list(accumulate(ranks))
    at = max(range(1, count), key=lambda k: abs(sums[k - 1]) / sqrt(k * (count - k)))
    old, new = median(series[:at]), median(series[at:])
    if abs(new - old) < least:
        return 0
    sides = [copysign(1, (each - (old + new) / 2) * (new - old)) for each in series]
    sums_of_sides = list(accumulate(sides))
    at = min(range(1, count), key=lambda k: (sums_of_sides[k - 1], abs(k - at)))
    before, after = sides[:at], sides[at:]
    is_apart = before.count(-1) >= _APART * len(before) and after.count(1) >= _APART * len(after)
    goes_on = median(after[-3:]) == 1
    return at if is_apart and goes_on and at >= _MIN_BEFORE and len(after) >= _MIN_AFTER else 0


def _judge(parts: Sequence[Bucket], series: Sequence[float], at: int) -> Found | None:
    rise = median(series[at:]) - median(series[:at])
    jump = median(series[at : at + _EDGE]) - median(series[at - _EDGE : at])
    jitter = spread([later - earlier for earlier, later in pairwise(series)])
    is_drift = jump / rise < 0.5 and abs(rise - jump) > jitter
    # The part before the split may hold the change's start.
    before, after = _usual(parts[: at - (at > _MIN_BEFORE)]), _usual(parts[at:])
    shift, measured = compare(before, after), after.step_ms - before.step_ms
    size = abs(shift.own_ms) / min(before.step_ms, after.step_ms)
    lasted = parts[-1].end - parts[at].start
    if size < _LEAST or (abs(shift.own_ms) < abs(measured) / 4 and not shift.is_new):
        if not _is_plain(before, after):
            return None
        shift = shift._replace(lines=(), own_ms=measured)
    elif before.seconds < _MIN_BEFORE_S or lasted < (_LARGE_S if size >= _LARGE else _LEAST_S):
        return None
    lines = [e for e in shift.lines if (e.after_ms - e.before_ms) * shift.own_ms > 0]
    first = at
    if not 0.5 < measured / shift.own_ms < 2:  # the machine has changed too, or samples mislead
        is_long = min(before.seconds, lasted) >= _LEAST_S
        if not (shift.is_new or (is_long and abs(shift.own_ms) > 2 * shift.own_noise_ms)):
            return None
        paces = before.step_ms, max(before.step_ms + shift.own_ms, before.step_ms / 100)
    elif is_drift:
        paces = _usual(parts[:_EDGE]).step_ms, _usual(parts[-_EDGE:]).step_ms
        level = median(series[:_EDGE])
        first = max(k for k in range(at + 1) if not k or (series[k] - level) * rise <= 0)
    else:
        paces = before.step_ms, after.step_ms
    if shift.is_new and lines and shift.own_ms > 0 and not is_drift:
        first = at = _first_with(parts, at, lines[0].where)  # the machine may have slowed before
    return Found(parts[first].start, parts[first].step, is_drift, *paces, (*lines,), parts[at].step)


def _first_with(parts: Sequence[Bucket], start: int, where: str) -> int:
    later = range(start, len(parts))
    return next((k for k in later if any(e.where == where for e in parts[k].lines)), start)


def _usual(parts: Sequence[Bucket]) -> Period:
    """Without the few that hold a stall, an evaluation or the warm-up."""
    middle = sorted(part.step_ms for part in parts)[(len(parts) - 1) // 2]
    return Period([part for part in parts if part.step_ms <= _OUTLIER * middle])


def _is_plain(before: Period, after: Period) -> bool:
    """Whether the pace alone shows it, on a machine that is otherwise steady and not busy."""
    size = abs(after.step_ms - before.step_ms)
    return size >= _UNEXPLAINED * min(before.step_ms, after.step_ms) and all(
        side.seconds >= _UNEXPLAINED_S
        and side.spread <= _STEADY
        and side.core_wait_ms is not None
        and side.core_wait_ms + side.idle_ms < size / 10
        for side in (before, after)
    )
