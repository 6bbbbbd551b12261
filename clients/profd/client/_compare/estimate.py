"""The change and its interval, from rounds in which both sides ran the same steps."""

from __future__ import annotations

from collections.abc import Sequence
from math import hypot, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from profd.model.diff import Significance

CONFIDENCE = 0.995
"""Of each look. The comparison looks several times, at two sets of rounds, and promises 99%."""
MIN_ROUNDS = 4
_LAUNCH_SPREAD = 0.008
"""Two launches of one command differ by about this, with the places that their memory gets."""
_SAME = 0.04
"""An interval within this is no change. It leaves room for a change of 5% to be seen."""
_FINE = 0.025
_FINE_OF_CHANGE = 0.25


class Round(NamedTuple):
    a: float
    b: float
    """Each side's time for the steps, without its waits for the machine."""
    steps: int
    is_busy: bool
    launch: int


class Estimate(NamedTuple):
    change: float
    by_rounds: float
    by_launches: float
    """The two parts of the interval's half width. The second shrinks only with new launches."""
    a: float
    """A's mean step."""
    rounds: int

    @property
    def low(self) -> float:
        return max(self.change - hypot(self.by_rounds, self.by_launches), -1)

    @property
    def high(self) -> float:
        return self.change + hypot(self.by_rounds, self.by_launches)

    @property
    def significance(self) -> Significance:
        if self.low > 0 or self.high < 0:
            return "change"
        return "noise" if max(-self.low, self.high) < _SAME else "unknown"

    def is_sure(self, limit: float | None) -> bool:
        """Whether to stop. A change must also be known well enough to be worth quoting."""
        is_fine = self.by_rounds <= max(_FINE, _FINE_OF_CHANGE * abs(self.change))
        is_decided = limit is None or not self.low <= limit < self.high
        return is_decided and (
            self.significance == "noise" or (self.low * self.high > 0 and is_fine)
        )


def estimate(rounds: Sequence[Round]) -> Estimate | None:
    """From all rounds, or from the undisturbed ones alone if they tell more.

    Which are undisturbed is known from outside the job, so a long step of its own is no outlier.
    """
    quiet = [each for each in rounds if not each.is_busy]
    found = [_estimate(chosen) for chosen in (quiet, rounds) if len(chosen) >= MIN_ROUNDS]
    return min(found, key=lambda each: each.high - each.low, default=None)


def margin(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The half width of the interval of each column's mean."""
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
    return np.asarray(quantile * stats.sem(values), np.float64)


def _estimate(rounds: Sequence[Round]) -> Estimate:
    a, b, steps, _, launch = np.array(rounds, np.float64).T
    ratio = b.sum() / a.sum()
    launches = np.unique(launch)
    ratios = [b[launch == each].sum() / a[launch == each].sum() for each in launches]
    # With a round or two in each launch, the rounds' own spread already has the launches' in it.
    seen = np.std(ratios, ddof=1) if 1 < len(launches) <= len(rounds) / MIN_ROUNDS else 0
    spread = max(_LAUNCH_SPREAD * ratio, float(seen)) / sqrt(len(launches))
    return Estimate(
        change=float(ratio - 1),
        by_rounds=float(margin((b - ratio * a) / a.mean())),
        by_launches=float(stats.norm.ppf((1 + CONFIDENCE) / 2) * spread),
        a=float(a.sum() / steps.sum()),
        rounds=len(rounds),
    )
