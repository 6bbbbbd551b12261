"""The shape of a rank's time, in the window and before it: steady, periodic or growing."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.thresholds import MIN_STEPS
from profd.trace._model import Ints

_WARM_UP_STEPS = 3
_LONG_FACTOR = 1.8
_MIN_EXCESS_NS = 5_000_000
_MIN_TREND_STEPS = 12
_MIN_GROWTH, _MIN_QUARTER_GROWTH = 1.4, 1.05


class Recurrence(NamedTuple):
    times: int
    period: float
    """In steps."""
    regular: bool
    excess: float
    """How much longer than usual such a step is, in nanoseconds."""
    ongoing: bool


class Pace:
    def __init__(self, rank: RankTime) -> None:
        history = rank.facts.history
        before = np.array(history.duration_us, np.float64) * 1e3
        numbers = history.last_step - np.arange(len(before))[::-1]
        settled = numbers > _WARM_UP_STEPS
        self.before = before[settled]
        """The lengths of the steps before the capture."""
        collecting = np.array(history.gc_us[: len(before)], np.float64) * 1e3
        self.collecting = np.pad(collecting, (0, len(before) - len(collecting)))[settled]
        """The time of each of those in garbage collection."""
        # The host's steps in the history say nothing of a device's that it runs ahead of.
        self._first = len(self.before) if rank.runs_ahead else 0
        self.lengths = np.append(self.before, rank.lengths)
        recorded = np.array(rank.numbers or [0], np.float64)
        self._numbers = np.append(numbers[settled], recorded)
        recent = self.lengths[self._first :][-max(2 * len(rank.lengths), 50) :]
        # A window whose steps are all slower has a usual step of its own.
        usual = np.quantile(recent, 0.4, method="lower")
        if len(rank.lengths) >= MIN_STEPS:
            usual = max(usual, np.quantile(rank.lengths, 0.25, method="lower"))
        self.usual = float(usual)
        self.long = rank.lengths >= max(_LONG_FACTOR * self.usual, self.usual + _MIN_EXCESS_NS)
        """Marks the window's steps that are much longer than usual."""

    def mean_step(self, span: float) -> float:
        """Of the latest steps that fill this many nanoseconds."""
        count = int(np.searchsorted(np.cumsum(self.lengths[::-1]), span)) + 1
        return max(float(self.lengths[-count:].mean()), 1)

    def recurrence(self, excess: float) -> Recurrence:
        """How often a step is longer than usual by about this much, or more."""
        hits = np.flatnonzero(self.lengths - self.usual >= excess / 2)
        recorded = hits[hits >= self._first]
        return self.recurrence_of(recorded if len(recorded) > 1 else hits)

    def recurrence_of(self, hits: Ints) -> Recurrence:
        """How often these steps come. They are indices into `lengths`."""
        mean = float((self.lengths[hits] - self.usual).mean()) if len(hits) else 0.0
        if len(hits) < 2:
            return Recurrence(len(hits), len(self.lengths), False, mean, False)
        gaps = np.diff(self._numbers[hits])
        period = float(np.median(gaps))
        regular = bool(period > 1 and np.mean(np.abs(gaps - period) <= period / 10) >= 0.7)
        period = period if regular else len(self.lengths) / len(hits)
        ongoing = bool(self._numbers[-1] - self._numbers[hits[-1]] <= 2 * period)
        return Recurrence(len(hits), period, regular, mean, ongoing)

    def growth(self) -> tuple[float, float] | None:
        """The earliest and the latest usual step, if steps have grown steadily between them."""
        if len(self.lengths) < _MIN_TREND_STEPS:
            return None
        parts = np.array_split(self.lengths, 4)
        quarters = [float(np.median(part)) for part in parts]
        steady = all(later >= _MIN_QUARTER_GROWTH * before for before, later in pairwise(quarters))
        # Other load makes some steps longer, but only real growth lifts the fastest ones as well.
        if not steady or np.quantile(parts[-1], 0.1) < _MIN_GROWTH * quarters[0]:
            return None
        return float(np.median(self.lengths[: max(len(self.lengths) // 10, 3)])), quarters[-1]
