"""Decides what changed: a difference counts if it is beyond the noise in every reading."""

from __future__ import annotations

from math import expm1, log
from typing import NamedTuple

from msgspec.structs import replace

from profd.model.diff import Change
from profd.trace._diff import periods
from profd.trace._diff.means import Mean, least_excess
from profd.trace._diff.measured import Measured
from profd.trace._diff.readings import DRIFT, Readings
from profd.trace._diff.tallies import FROM_SAMPLES, LINE, STEP, Tally

_PART_CONFIDENCE = 0.999
"""Hundreds of names are compared at once, so less would flag several by chance."""
_LEAST = 0.01
"""No difference counts that is under this share of the step."""
_IN_THE_DARK = log(2)
"""Readings that are this far apart say nothing of the job."""
_MAX_LOG = 20


class Step(NamedTuple):
    times: Change
    change: float | None = None
    low: float | None = None
    high: float | None = None


class _Part:
    """One name's time on one side."""

    def __init__(self, kind: str, tally: Tally, side: Measured) -> None:
        self._kind, self._tally, self._side = kind, tally, side
        trials = side.tallies.trials(kind, tally)
        self.floors = [self._with_sampling(floor) for floor in trials.floors()]
        self.mean = self.floors[0]
        self.calls = (tally.calls or 0) / max(float(trials.steps.sum()), 1)
        self.drift = 2 * DRIFT if kind in FROM_SAMPLES else DRIFT
        """Samples share the time out among functions and lines, each time a little differently."""
        self.unplaced_ms = side.tallies.trials(kind, side.tallies.unplaced[kind]).mean().value
        is_picked = side.has_picked_steps and kind != LINE
        self.can_tell = bool(self.mean.freedom) and not is_picked
        self.may_wait = kind not in ("operator", "kernel")
        self.waits_ms = side.load.most * side.step.value if tally.host_ms else 0
        """All of the step's waits for a core, if any can have fallen into it."""

    def kept(self, of_host: float) -> float:
        """Its share that is the job's, if so much of all work on the host is."""
        return 1 - (1 - of_host) * self._tally.host_ms / max(float(self._tally.ms.sum()), 1e-12)

    def _with_sampling(self, mean: Mean) -> Mean:
        """A line is known from a count of samples, however steady that was in each stretch."""
        if self._kind != LINE or not (samples := self._side.tallies.samples):
            return mean
        rest = max(self._side.step.value - mean.value, 0)
        return mean._replace(variance=max(mean.variance, mean.value * rest / samples))


class Judge:
    def __init__(self, a: Measured, b: Measured, readings: Readings, cost_differs: bool) -> None:
        """With `cost_differs`, the profiler may have slowed one side and not the other."""
        self._a, self._b, self._readings, self._cost_differs = a, b, readings, cost_differs
        self._has_steps = a.has_enough_steps and b.has_enough_steps
        waits = [min(side.load.likely, side.load.exposed) * side.step.value for side in (a, b)]
        self._used_up_ms = min(abs(waits[0] - waits[1]), readings.spare_ms)
        """A thread that has waited for a core then waits that much less for anything else."""

    def step(self) -> Step:
        a, b, likely = self._a, self._b, self._readings.likely
        times = _unjudged(STEP, a.step.value * likely.a.step, b.step.value * likely.b.step)
        if a.sampled or a.by_clock or b.by_clock or min(times.a_ms, times.b_ms) <= 0:
            return Step(times)  # such steps last as long whatever the job does
        change = times.delta_ms / times.a_ms
        if not (self._has_steps and a.step.freedom and b.step.freedom):
            return Step(times, change)
        least, most = self._least_ratio(b, a), -self._least_ratio(a, b)
        shifts = [each.shift for each in self._readings.all]
        low, high = (expm1(min(end, _MAX_LOG)) for end in (least + min(shifts), most + max(shifts)))
        times = _judged(times, times.a_ms * (change - low if change > 0 else high - change))
        seems_changed = max(least + likely.shift, -most - likely.shift) > log(1 + DRIFT)
        if low <= 0 <= high and (seems_changed or max(shifts) - min(shifts) > _IN_THE_DARK):
            times = replace(times, significance="unknown")
        return Step(times, change, low, high)

    def part(self, key: tuple[str, str], in_a: Tally, in_b: Tally) -> Change:
        """Its times stay as they were measured, since it is unknown where the waits fell."""
        a, b = _Part(key[0], in_a, self._a), _Part(key[0], in_b, self._b)
        found = _unjudged(key, a.mean.value, b.mean.value)
        if in_a.calls is not None or in_b.calls is not None:
            found = replace(found, a_calls=a.calls, b_calls=b.calls)
        if not (self._has_steps and a.can_tell and b.can_tell):
            return found
        # The waits may have spared this part, so its measured time is a reading too.
        kept = [(1.0, 1.0), *((a.kept(x.a.host), b.kept(x.b.host)) for x in self._readings.all)]
        if found.delta_ms > 0:
            return _judged(found, self._noise(b, a, [pair[::-1] for pair in kept]))
        return _judged(found, self._noise(a, b, kept))

    def _least_ratio(self, more: Measured, less: Measured) -> float:
        """The logarithm of the least that one side's measured step can be, over the other's."""
        floors = (more.step, *(each for each in more.trials.floors()[1:] if each.value > 0))
        least = max(least_excess(each.logarithm(), less.step.logarithm()) for each in floors)
        least += log(min(_missed(more, less)[0], 1) / max(_missed(less, more)[1], 1))
        if self._cost_differs:
            cost = max(rank.profiler_cost / rank.total for rank in more.ranks)
            least += log(max(1 - cost, _LEAST))
        return least - _LEAST * (1 - more.load.running)  # the rest has its drift in the readings

    def _noise(self, more: _Part, less: _Part, kept: list[tuple[float, float]]) -> float:
        """How much of the difference is left unproven by the least favourable reading."""
        share = max(of_less / max(of_more, _LEAST) for of_more, of_less in kept)
        other = less.mean.times(share)
        proven = max(least_excess(floor, other, _PART_CONFIDENCE) for floor in more.floors)
        unplaced = max(less.unplaced_ms * share - more.unplaced_ms, 0)  # it may be this part's
        return max(
            more.mean.value - less.mean.value - proven + unplaced,
            more.drift * more.mean.value,
            2 * DRIFT * more.waits_ms,  # the scheduler can take the core at one point of each step
            self._used_up_ms if more.may_wait else 0,
            _LEAST * max(self._a.step.value, self._b.step.value),
        )


def _missed(side: Measured, other: Measured) -> tuple[float, float]:
    """A window may lack its own long steps. With no past to say, it may lack the other side's."""
    knows_own = side.period > 1 or len(side.with_history) >= other.period
    source = side if knows_own else other
    return periods.missed(source.with_history, source.period, len(side.lengths))


def _unjudged(key: tuple[str, str], a_ms: float, b_ms: float) -> Change:
    return Change(
        kind=key[0],
        name=key[1],
        a_ms=a_ms,
        b_ms=b_ms,
        delta_ms=b_ms - a_ms,
        noise_ms=None,
        significance="unknown",
    )


def _judged(change: Change, noise_ms: float) -> Change:
    is_beyond = abs(change.delta_ms) > noise_ms
    return replace(change, noise_ms=noise_ms, significance="change" if is_beyond else "noise")
