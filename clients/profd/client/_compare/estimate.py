"""The change and its interval, from rounds in which both sides ran the same steps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from math import hypot
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from profd.model.diff import Significance

CONFIDENCE = 0.995
"""Of each look. The comparison looks several times, and promises 99%."""
MIN_ROUNDS = 4
_LAUNCH_SPREAD = 0.008
"""Two launches of one command differ by about this, with the places that their memory gets."""
_FAULT_DOUBT = 1.5
"""A page fault may cost a job this many times its bare price, through the caches that it cools."""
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
    luck: float = 0.0
    """How much more of B's time than of A's went to page faults. glibc returns freed memory to
    the kernel, or not, by where it lies in the heap, which can slow a whole launch by 10%."""


class Estimate(NamedTuple):
    change: float
    by_rounds: float
    by_launches: float
    by_luck: float
    """The parts of the interval's half width. The last two shrink only with new launches."""
    a: float
    """A's mean step."""
    rounds: int

    @property
    def half_width(self) -> float:
        return hypot(self.by_rounds, self.by_launches, self.by_luck)

    @property
    def low(self) -> float:
        return max(self.change - self.half_width, -1)

    @property
    def high(self) -> float:
        return self.change + self.half_width

    @property
    def significance(self) -> Significance:
        if self.low > 0 or self.high < 0:
            return "change"
        return "noise" if max(-self.low, self.high) < _SAME else "unknown"

    def is_sure(self, limit: float | None) -> bool:
        """Whether to stop. A change must also be known well enough to be worth quoting."""
        fine = max(_FINE, _FINE_OF_CHANGE * abs(self.change))
        is_fine = hypot(self.by_rounds, self.by_luck) <= fine
        is_decided = limit is None or not self.low <= limit < self.high
        return is_decided and (
            self.significance == "noise" or (self.low * self.high > 0 and is_fine)
        )


def estimate(rounds: Sequence[Round]) -> Estimate | None:
    """From all rounds, or from the undisturbed ones, or those of launches that are most alike.

    These are known from outside the steps' times, so a long step of the job's own is no outlier.
    """
    found = []
    for chosen in ([each for each in rounds if not each.is_busy], rounds):
        launches = sorted(_by_launch(chosen), key=lambda each: abs(_luck(each)))
        for count in range(1, len(launches) + 1):
            if sum(map(len, launches[:count])) >= MIN_ROUNDS:
                found.append(_of_rounds(launches[:count]))
        if len(launches) >= MIN_ROUNDS:
            found.append(_of_launches(launches))
    return min(found, key=lambda each: each.half_width, default=None)


def margin(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The half width of the interval of each column's mean."""
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
    return np.asarray(quantile * stats.sem(values), np.float64)


def _by_launch(rounds: Sequence[Round]) -> list[list[Round]]:
    return [list(group) for _, group in groupby(rounds, key=lambda each: each.launch)]


def _luck(rounds: Sequence[Round]) -> float:
    return sum(each.luck for each in rounds) / sum(each.a for each in rounds)


def _of_rounds(launches: Sequence[Sequence[Round]]) -> Estimate:
    """A difference in page faults may be the command's or the launch's, so it is left in doubt."""
    rounds = [each for launch in launches for each in launch]
    a, b, steps, *_ = np.array(rounds, np.float64).T
    ratio = b.sum() / a.sum()
    # Launches count by their time, and a short one adds little.
    weights = np.array([sum(each.a for each in launch) for launch in launches]) / a.sum()
    spread = _LAUNCH_SPREAD * ratio * np.linalg.norm(weights)
    return Estimate(
        change=float(ratio - 1),
        by_rounds=float(margin((b - ratio * a) / a.mean())),
        by_launches=float(stats.norm.ppf((1 + CONFIDENCE) / 2) * spread),
        by_luck=_FAULT_DOUBT * abs(_luck(rounds)),
        a=float(a.sum() / steps.sum()),
        rounds=len(rounds),
    )


def _of_launches(launches: Sequence[Sequence[Round]]) -> Estimate:
    """Their own spread has all luck in it, so page faults that every launch shows are counted."""
    found = _of_rounds(launches)
    a, b = np.array([np.sum(each, axis=0)[:2] for each in launches]).T
    by_rounds = float(margin((b - (1 + found.change) * a) / a.mean()))
    return found._replace(by_rounds=max(by_rounds, found.by_rounds), by_luck=0.0)
