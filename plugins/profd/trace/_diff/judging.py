"""Decides what changed: a difference counts if it is beyond the noise in every reading."""

from __future__ import annotations

from collections.abc import Iterable
from math import expm1, log
from typing import NamedTuple

from profd.model.diff import Change, Significance
from profd.trace._diff import periods
from profd.trace._diff.means import Mean, least_excess
from profd.trace._diff.measured import Measured
from profd.trace._diff.readings import DRIFT, Reading, Readings
from profd.trace._diff.tallies import LINE, Tally

_STEP_CONFIDENCE = 0.99
_PART_CONFIDENCE = 0.999
"""Hundreds of names are compared at once, so less would flag several by chance."""
_LEAST = 0.01
"""No difference counts that is under this share of the step."""
_MAX_LOG = 20


class Step(NamedTuple):
    times: Change
    change: float | None = None
    low: float | None = None
    high: float | None = None


class Judge:
    def __init__(self, a: Measured, b: Measured, cost_differs: bool) -> None:
        """With `cost_differs`, the profiler may have slowed one side and not the other."""
        self._a, self._b, self._cost_differs = a, b, cost_differs
        self.readings = Readings(a, b)
        self._can_tell = a.has_enough_steps and b.has_enough_steps

    def step(self) -> Step:
        a, b, likely = self._a, self._b, self.readings.likely
        a_ms, b_ms = a.step.value * likely.a.step, b.step.value * likely.b.step
        unknown = _change(("step", "step"), a_ms, b_ms, None)
        if a.sampled or a.by_clock or b.by_clock or min(a_ms, b_ms) <= 0:
            return Step(unknown)  # such steps last as long whatever the job does
        if not (self._can_tell and a.step.freedom and b.step.freedom):
            return Step(unknown, b_ms / a_ms - 1)
        low, high = self._interval(self.readings.all)
        delta = b_ms - a_ms
        noise = delta - low * a_ms if delta > 0 else high * a_ms - delta
        significance: Significance = "change" if low > 0 or high < 0 else "noise"
        seems_low, seems_high = self._interval([self.readings.at_one_speed])
        if significance == "noise" and (seems_low > DRIFT or seems_high < -DRIFT):
            significance = "unknown"  # a clear difference, which the machine can have made
        return Step(_change(("step", "step"), a_ms, b_ms, noise, significance), delta / a_ms, low, high)

    def _interval(self, readings: Iterable[Reading]) -> tuple[float, float]:
        """Of B/A - 1."""
        a, b = self._a, self._b
        shifts = [log(each.b.step / each.a.step) for each in readings]
        low = self._least_ratio(b, a) + min(shifts)
        high = max(shifts) - self._least_ratio(a, b)
        return expm1(min(low, _MAX_LOG)), expm1(min(high, _MAX_LOG))

    def _least_ratio(self, more: Measured, less: Measured) -> float:
        """The logarithm of the least that one side's step can be, over the other's."""
        floors = [more.step, *more.trials.floors()[1:]]
        least = max(
            least_excess(floor.logarithm(), less.step.logarithm(), _STEP_CONFIDENCE)
            for floor in floors
            if floor.value > 0
        )
        least += log(min(_missed(more, less)[0], 1) / max(_missed(less, more)[1], 1))
        if self._cost_differs:
            cost = max(rank.profiler_cost / rank.total for rank in more.ranks)
            least += log(max(1 - cost, _LEAST))
        return least - log(1 + _LEAST)

    def part(self, key: tuple[str, str], in_a: Tally, in_b: Tally) -> Change:
        """Its times are as they were measured, since it is unknown where the waits fell."""
        a, b = self._a.tallies.trials(key[0], in_a), self._b.tallies.trials(key[0], in_b)
        mean_a, mean_b = a.mean(), b.mean()
        noise = None
        if self._can_tell and mean_a.freedom and mean_b.freedom:
            noise = self._noise(key[0], in_a, in_b, mean_a, mean_b)
        calls = [None, None] if in_a.calls is None and in_b.calls is None else [
            (tally.calls or 0) / max(float(trials.steps.sum()), 1)
            for tally, trials in ((in_a, a), (in_b, b))
        ]
        return _change(key, mean_a.value, mean_b.value, noise, None, *calls)

    def _noise(self, kind: str, in_a: Tally, in_b: Tally, mean_a: Mean, mean_b: Mean) -> float:
        delta = abs(mean_b.value - mean_a.value)
        sides = [(self._a, in_a, mean_a, 0), (self._b, in_b, mean_b, 1)]
        (more, in_more, mean, at), (less, in_less, other, _) = sorted(
            sides, key=lambda side: -side[2].value
        )
        floors = more.tallies.trials(kind, in_more).floors()
        floors = [_with_sampling(floor, kind, more) for floor in floors]
        other = _with_sampling(other, kind, less)
        # The waits may have spared this part, so its measured time is a reading too.
        factors = {(1.0, 1.0)} | {
            (_factor(in_more, each[at].host), _factor(in_less, each[1 - at].host))
            for each in self.readings.all
        }
        own, others = min(factors, key=lambda pair: pair[0] * mean.value - pair[1] * other.value)
        excess = max(least_excess(f.times(own), other.times(others), _PART_CONFIDENCE) for f in floors)
        step = max(self._a.step.value, self._b.step.value)
        # The scheduler can take the core at the same point of every step.
        waits = more.load.most * more.step.value if in_more.host_ms else 0
        return max(delta - excess / max(own, _LEAST), DRIFT * max(mean.value, waits), _LEAST * step)


def _missed(side: Measured, other: Measured) -> tuple[float, float]:
    """A window may lack its own long steps. With no past to say, it may lack the other side's."""
    knows_own = side.period > 1 or len(side.with_history) >= other.period
    source = side if knows_own else other
    return periods.missed(source.with_history, source.period, len(side.lengths))


def _factor(tally: Tally, host: float) -> float:
    return 1 - (1 - host) * tally.host_ms / max(float(tally.ms.sum()), 1e-12)


def _with_sampling(mean: Mean, kind: str, side: Measured) -> Mean:
    """A line is known from a count of samples, however steady that was from stretch to stretch."""
    if kind != LINE or not side.tallies.samples:
        return mean
    rest = max(side.step.value - mean.value, 0)
    return mean._replace(variance=max(mean.variance, mean.value * rest / side.tallies.samples))


def _change(
    key: tuple[str, str],
    a_ms: float,
    b_ms: float,
    noise_ms: float | None,
    significance: Significance | None = None,
    a_calls: float | None = None,
    b_calls: float | None = None,
) -> Change:
    if significance is None:
        beyond = noise_ms is not None and abs(b_ms - a_ms) > noise_ms
        significance = "unknown" if noise_ms is None else "change" if beyond else "noise"
    return Change(
        kind=key[0],
        name=key[1],
        a_ms=a_ms,
        b_ms=b_ms,
        delta_ms=b_ms - a_ms,
        noise_ms=noise_ms,
        significance=significance,
        a_calls=a_calls,
        b_calls=b_calls,
    )
