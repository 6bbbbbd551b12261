"""Compares two periods line by line, and tells the job's part from the machine's.

A slower machine stretches all that runs on its cores. So a line is the job's only if it has grown
by more than the other lines could excuse.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import copysign, exp, hypot, inf, log, sqrt
from statistics import median
from typing import NamedTuple

from profd._diagnosis.frames import function_label, parse_place
from profd._diagnosis.history.buckets import OTHER_LINES
from profd._diagnosis.states import ON_CORE, State
from profd.model import Bucket
from profd.model._history import LineShift

Key = Callable[[str], Hashable]
"""Gives places that stand for the same code the same value."""

ERRORS = 3.5
"""So many standard errors count as noise. Many lines are looked at, and often."""
_MAX_FACTOR = 3
"""A shared machine's speed drifts twofold with nothing to show for it, but not by this much."""
_WAIT_COST = 3
"""While one of a pool's threads waits for a core, the others spin, and caches go cold."""
_JUMPS = 20
_NEW = 4
_MORE = 1.25
_MIN_BUCKETS = 4
_ON_CORE = {state.value for state in ON_CORE}
_IDLE = {State.IDLE.value}
"""A server's wait for its next request says how many come, and not how fast it is."""
_OFF_CORES = {State.SLEEP.value, State.BUSY.value}
"""These alone do not depend on this machine's speed. A loader's and a rank's work does."""
_PLAINLY_OWN = {State.PYTHON.value, *_OFF_CORES}
"""Operators on a busy machine may take a hundred times as long, and these may not."""


class _Line:
    """Milliseconds of the mean step."""

    def __init__(self) -> None:
        self.states: dict[str, float] = defaultdict(float)
        self.places: dict[str, float] = defaultdict(float)
        self.seconds: dict[int, float] = defaultdict(float)
        """By bucket."""
        self.ms = 0.0

    def ms_in(self, states: set[str]) -> float:
        return sum(ms for state, ms in self.states.items() if state in states)


class Period:
    def __init__(self, buckets: Sequence[Bucket], key: Key = lambda where: where) -> None:
        self.buckets = buckets
        self.steps, self.seconds = sum(b.steps for b in buckets), sum(b.seconds for b in buckets)
        self.samples = sum(b.samples for b in buckets)
        self.step_ms = 1e3 * self.seconds / self.steps
        self.spread = spread([log(b.step_ms) for b in buckets])
        self.lines: dict[Hashable, _Line] = defaultdict(_Line)
        for at, bucket in enumerate(buckets):
            for each in bucket.lines:
                line = self.lines[key(each.where) if each.where else each.state]
                ms = 1e3 * each.seconds / self.steps
                line.ms += ms
                line.states[each.state] += ms
                line.places[each.where] += ms
                line.seconds[at] += each.seconds
        waits = [(b.core_wait_s, b.seconds) for b in buckets if b.core_wait_s is not None]
        watched = sum(length for _, length in waits)
        share = sum(wait for wait, _ in waits) / watched if 2 * watched > self.seconds else None
        self.core_wait_ms = None if share is None else share * self.step_ms
        self.idle_ms = sum(line.ms_in(_IDLE) for line in self.lines.values())
        self.on_core_ms = sum(line.ms_in(_ON_CORE) for line in self.lines.values())

    @property
    def step_error_ms(self) -> float:
        return self._error([1e3 * b.seconds - self.step_ms * b.steps for b in self.buckets])

    def error_ms(self, line: _Line, pooled_share: float) -> float:
        """Of its share of the step. Buckets can agree by chance, but not beyond their samples."""
        share = line.ms / self.step_ms
        off = [line.seconds.get(at, 0) - share * b.seconds for at, b in enumerate(self.buckets)]
        by_buckets = 1e3 * self._error(off) if len(off) >= _MIN_BUCKETS else 0
        return max(by_buckets, self.sampling_error_ms(pooled_share * self.step_ms))

    def sampling_error_ms(self, ms: float) -> float:
        if not self.samples:
            return 0
        variance = ms * abs(self.step_ms - ms) / self.samples
        return sqrt(variance + (self.step_ms / self.samples) ** 2)

    def _error(self, residuals: Sequence[float]) -> float:
        if (count := len(residuals)) < 2:
            return inf
        return sqrt(sum(each**2 for each in residuals) * count / (count - 1)) / self.steps


class Shift(NamedTuple):
    lines: tuple[LineShift, ...]
    """Those that are surely the job's, the largest change first."""
    own_ms: float
    """What they add to the step, on a machine that is as before."""
    own_noise_ms: float
    is_new: bool
    """Whether the first is one that no machine could have made."""


def compare(a: Period, b: Period) -> Shift:
    """A function's lines may each be too short to be sure of. Then they go by its longest."""
    by_line = _compare(a, b)
    by_function = _compare(*(Period(side.buckets, function_at) for side in (a, b)))
    return by_function if abs(by_function.own_ms) > _MORE * abs(by_line.own_ms) else by_line


@lru_cache(maxsize=4096)
def function_at(where: str) -> str:
    """The same in another checkout."""
    return function_label(place) if (place := parse_place(where)) else where


def _compare(a: Period, b: Period) -> Shift:
    pairs = {
        key: (a.lines.get(key, _Line()), b.lines.get(key, _Line())) for key in a.lines | b.lines
    }
    pairs.pop(OTHER_LINES, None)
    unknown = abs(b.step_ms - a.step_ms)
    waits = a.core_wait_ms, b.core_wait_ms
    doubt = unknown if waits[0] is None or waits[1] is None else _doubt(waits[0], waits[1])
    # A machine that jitters much also jumps, by far more.
    jitter = min(max(a.spread, b.spread), 1)
    sure, wander = [], exp(2 * jitter + _JUMPS * jitter**2)
    for old, new in pairs.values():
        share = (old.ms * a.steps + new.ms * b.steps) / 1e3 / (a.seconds + b.seconds)
        noise = ERRORS * hypot(a.error_ms(old, share), b.error_ms(new, share))
        if abs(new.ms - old.ms) <= noise or _line_shift(old, new, noise).state in _IDLE:
            continue
        factor = _factor(a, b, old.ms_in(_ON_CORE), new.ms_in(_ON_CORE))
        # One kind of work may suffer twice as much as the others.
        ends = min(factor**2, 1) / wander, max(factor**2, 1) * wander
        low, high = sorted(_own(old, new, end) for end in ends)
        if low > noise or high < -noise:
            sure.append((old, new, noise))
    in_a = sum(old.ms_in(_ON_CORE) for old, _, _ in sure)
    factor = _factor(a, b, in_a, sum(new.ms_in(_ON_CORE) for _, new, _ in sure))
    doubted = [each for each in sure if not _is_plainly_own(*each[:2])]
    if abs(sum(_own(old, new, factor) for old, new, _ in doubted)) <= doubt:
        sure = [each for each in sure if each not in doubted]
    sure.sort(key=lambda each: -abs(_own(each[0], each[1], factor)))
    fixed = sum(new.ms_in(_OFF_CORES) - old.ms_in(_OFF_CORES) for old, new, _ in sure)
    stretched = sum(_own(old, new, factor) for old, new, _ in sure) - fixed
    return Shift(
        lines=tuple(_line_shift(*each) for each in sure),
        own_ms=fixed + stretched / max(factor, 1),
        own_noise_ms=hypot(*(noise for _, _, noise in sure)),
        is_new=bool(sure) and _is_plainly_own(*sure[0][:2]),
    )


def spread(values: Sequence[float]) -> float:
    """A standard deviation that a few outliers do not move."""
    middle = median(values)
    return 1.48 * median(abs(each - middle) for each in values)


def _doubt(wait_a: float, wait_b: float) -> float:
    return _WAIT_COST * abs(wait_b - wait_a) + min(wait_a, wait_b) / 4


def _factor(a: Period, b: Period, without_a: float, without_b: float) -> float:
    """How many times longer the other work on the cores takes in `b`, as far as that is sure."""
    old, new = a.on_core_ms - without_a, b.on_core_ms - without_b
    if min(old / a.step_ms, new / b.step_ms) < 1e-3:
        return 1
    error = hypot(a.sampling_error_ms(old) / old, b.sampling_error_ms(new) / new)
    size = max(abs(log(new / old)) - error, 0)
    return exp(copysign(size, new - old)) if size < log(_MAX_FACTOR) else 1


def _own(old: _Line, new: _Line, factor: float) -> float:
    fixed = old.ms_in(_OFF_CORES)
    return new.ms - fixed - factor * (old.ms - fixed)


def _is_plainly_own(old: _Line, new: _Line) -> bool:
    """Code that only one period runs, or the device's time."""
    less, more = sorted((old, new), key=lambda line: line.ms)
    is_new = more.ms_in(_PLAINLY_OWN) > max(_NEW * less.ms, more.ms / 2)
    return is_new or State.BUSY.value in more.states


def _line_shift(old: _Line, new: _Line, noise: float) -> LineShift:
    places, sign = new.places or old.places, copysign(1, new.ms - old.ms)
    return LineShift(
        where=max(places, key=places.__getitem__),
        state=max(
            old.states | new.states,
            key=lambda state: sign * (new.states.get(state, 0) - old.states.get(state, 0)),
        ),
        before_ms=old.ms,
        after_ms=new.ms,
        noise_ms=noise,
    )
