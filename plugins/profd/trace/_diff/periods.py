"""Cuts a side's steps into stretches of whole periods, whose spread is the noise.

A rollout or an evaluation every few steps is a part of the job. Each stretch holds as many of them
as any other, so they add nothing to the spread.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from profd.trace._analysis.thresholds import MIN_STEPS
from profd.trace._diff.means import Floats
from profd.trace._model import Ints

STRETCHES = 12
"""The machine's load and speed last for a while, so neighbouring steps are no separate trials."""
_MAX_STEPS, _MAX_PERIOD = 2000, 500
_CONFIDENCE = 0.9999
"""The test is made for normal noise, and that of steps has a longer tail."""
_MIN_EXPLAINED = 0.25
"""The share of the steps' variance that a period must explain to be worth the steps it drops."""
_MIN_SWING = 0.02
"""The steps of a very steady job also show the beat of profd's own timers."""


class Stretches(NamedTuple):
    period: int
    """In steps. It is 1 if the job has none, or if the window is shorter than one."""
    of_step: Ints
    """Each step's stretch. It is -1 for those before the first whole period."""

    @property
    def total(self) -> int:
        return int(self.of_step.max(initial=0)) + 1

    def sums(self, steps: Ints, weights: Floats | Ints | None = None) -> Floats:
        """Adds the weights up by the stretches of these steps."""
        sums = np.bincount(self.of_step[steps] + 1, weights, self.total + 1)
        return sums[1:].astype(np.float64)


def cut(steps: int, period: int) -> Stretches:
    period = period if period <= steps else 1
    periods = steps // period
    of_period = np.arange(periods) * min(periods, STRETCHES) // max(periods, 1)
    return Stretches(period, np.append(np.full(steps % period, -1), of_period.repeat(period)))


def find(lengths: Floats) -> int:
    """The period that best explains these steps, by an analysis of variance. 1 if none does."""
    if len(lengths) <= MIN_STEPS:
        return 1
    from scipy.special import fdtrc

    lengths = np.maximum(lengths[-_MAX_STEPS:], 1e-6)
    values = np.sqrt(lengths / _level(lengths))  # so that one stall does not outweigh the rest
    count, spread = len(values), float(values.var() * len(values))
    # Three long steps are two periods and one step apart.
    candidates = range(2, min((count - 1) // (MIN_STEPS - 1), _MAX_PERIOD) + 1)
    best, least = 1, spread / max(count - 1, 1)
    for period in candidates if spread > 1e-9 else ():
        left = float(np.square(values - _by_place(values, period)[np.arange(count) % period]).sum())
        variance = left / (count - period)
        explained = max(least * (count - best) - left, 0) / (period - best)
        chance = fdtrc(period - best, count - period, explained / max(variance, 1e-12))
        matters = variance < (1 - _MIN_EXPLAINED) * least and least - variance > _MIN_SWING**2
        if matters and chance * len(candidates) < 1 - _CONFIDENCE:
            best, least = period, variance
    return best


def missed(lengths: Floats, period: int, steps: int) -> tuple[float, float]:
    """A whole period's mean over that of so many steps in a row: at least, and at most."""
    if steps >= period:
        return 1, 1
    places = _by_place(lengths, period)
    means = np.convolve(np.append(places, places[: steps - 1]), np.ones(steps) / steps, "valid")
    return float(places.mean() / means.max()), float(places.mean() / means.min())


def _by_place(values: Floats, period: int) -> Floats:
    """The mean at each place in the period."""
    place = np.arange(len(values)) % period
    return np.bincount(place, values) / np.bincount(place)


def _level(values: Floats) -> Floats:
    """The usual step around each. It moves as load comes and goes, and as the profiler starts."""
    parts = np.array_split(values, max(len(values) // (2 * STRETCHES), 1))
    return np.concatenate([np.full(len(part), np.quantile(part, 0.25)) for part in parts])
