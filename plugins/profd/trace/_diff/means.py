"""A mean with its uncertainty, and the interval for the difference of two: Welch's t."""

from __future__ import annotations

from math import log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

CONFIDENCE = 0.99
_MIN_TO_CAP = 5


class Mean(NamedTuple):
    value: float
    variance: float
    """Of the value, and not of the single trials."""
    freedom: float
    """Zero if there were too few trials to know the variance."""

    def times(self, factor: float) -> Mean:
        return Mean(self.value * factor, self.variance * factor**2, self.freedom)

    def logarithm(self) -> Mean:
        return Mean(log(self.value), self.variance / self.value**2, self.freedom)


class Trials(NamedTuple):
    """The time in each stretch, and its number of steps."""

    ms: Floats
    steps: Floats

    def mean(self) -> Mean:
        ms, steps = self.ms[self.steps > 0], self.steps[self.steps > 0]
        count, total = len(steps), max(float(steps.sum()), 1)
        value = float(ms.sum()) / total
        squares = float(np.square(ms - value * steps).sum())
        return Mean(value, squares / total**2 * count / max(count - 1, 1), max(count - 1, 0))

    def floors(self) -> list[Mean]:
        """Means that the true one is no less than.

        One stall widens the interval on both sides, although it can only have added time. So the
        mean counts also with the longest stretches cut down.
        """
        ms, steps = self.ms[self.steps > 0], self.steps[self.steps > 0]
        if len(steps) < _MIN_TO_CAP:
            return [self.mean()]
        cap = np.quantile(ms / steps, 0.8, method="lower")
        return [self.mean(), Trials(np.minimum(ms, cap * steps), steps).mean()]


def margin(mean: Mean, confidence: float = CONFIDENCE) -> float:
    """Half the width of its interval."""
    from scipy.special import stdtrit  # scipy.stats takes three times as long to import

    return float(stdtrit(mean.freedom, (1 + confidence) / 2)) * sqrt(mean.variance)


def least_excess(more: Mean, less: Mean, confidence: float = CONFIDENCE) -> float:
    """The lower end of the interval for `more - less`."""
    excess, variance = more.value - less.value, more.variance + less.variance
    if not variance:
        return excess
    freedom = 1 / sum((each.variance / variance) ** 2 / each.freedom for each in (more, less))
    return excess - margin(Mean(excess, variance, freedom), confidence)
