"""Compares the slowest steps of two sides.

A few spikes widen the spread that the means are judged by, and so hide their own effect there.
"""

from __future__ import annotations

from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from profd.model.diff import Change, Significance, Tail
from profd.trace._analysis.rank import RankTime

Steps = NDArray[np.float64]
"""Each step's milliseconds, longest first."""

_MIN_STEPS = 5
_SPIKE_FACTOR = 3
_SPIKE_EXCESS_MS = 25
"""More than a thread loses waiting for a core."""
_SLOW_FACTOR = 2
_SHIFT_FACTOR = 1.25
# For each of the two kinds of evidence, how many slow steps the other side should have had.
_FEW_EXPECTED = 1.5
_MANY_EXPECTED = 10
_MIN_SHARE_OF_TIME = 0.1


def step_lengths(ranks: list[RankTime]) -> Steps:
    """The slowest rank's time for each step, so that a stall counts once however many share it."""
    by_rank = [rank.lengths.tolist() for rank in ranks if rank.numbers]
    slowest = [max(step) / 1e6 for step in zip_longest(*by_rank, fillvalue=0)]
    return np.array(sorted(slowest, reverse=True), np.float64)


def measure(steps: Steps) -> Tail | None:
    if len(steps) < _MIN_STEPS:
        return None
    median, p90, p99 = np.percentile(steps, (50, 90, 99), method="higher").tolist()
    return Tail(
        median_ms=median, p90_ms=p90, p99_ms=p99, max_ms=float(steps[0]), spikes=_spikes(steps)
    )


def compare(a: Steps, b: Steps) -> Change | None:
    """The mean of the slow steps that one side lacks, against as large a share of the other's."""
    if min(len(a), len(b)) < _MIN_STEPS:
        return None
    (in_a, of_a), (in_b, of_b) = _unmatched(a, b), _unmatched(b, a)
    significance = min(of_a, of_b, key=("change", "unknown", "noise").index)
    share = in_a / len(a) if of_a == significance else in_b / len(b)
    a_ms, b_ms = (float(side[: max(round(share * len(side)), 1)].mean()) for side in (a, b))
    return Change(
        kind="tail",
        name="slowest steps",
        a_ms=a_ms,
        b_ms=b_ms,
        delta_ms=b_ms - a_ms,
        noise_ms=None,
        significance=significance,
    )


def explains(a: Steps, b: Steps) -> bool:
    """Whether the steps above the median make up most of the difference between the means."""
    means, medians = b.mean() - a.mean(), np.median(b) - np.median(a)
    return bool((means - medians) * means > means**2 / 2)


def have_shifted(a: Steps, b: Steps) -> bool:
    """Whether the usual steps are clearly longer on the side with the longer mean."""
    if min(len(a), len(b)) < _MIN_STEPS:
        return False
    faster, slower = sorted((a, b), key=lambda steps: float(steps.mean()))
    return bool(np.quantile(slower, 0.25) > _SHIFT_FACTOR * np.quantile(faster, 0.75))


def _spikes(steps: Steps) -> int:
    median = float(np.median(steps))
    return int((steps >= max(_SPIKE_FACTOR * median, median + _SPIKE_EXCESS_MS)).sum())


def _unmatched(own: Steps, other: Steps) -> tuple[int, Significance]:
    """How many of a side's slowest steps the other side comes nowhere near, and if that counts.

    It counts if there are many, or if a few spikes took a good part of the window.
    """
    median, spikes = float(np.median(own)), _spikes(own)
    slow = own[own >= _SLOW_FACTOR * median]
    counts = np.arange(1, len(slow) + 1)
    expected = counts * len(other) / len(own)
    # A step of the other side is a match if it is at least halfway from the median to this one.
    matches = len(other) - np.searchsorted(other[::-1], (slow + median) / 2)
    lacking = matches <= expected / 4
    costly = (counts <= spikes) & (np.cumsum(slow - median) >= _MIN_SHARE_OF_TIME * own.sum())
    few = costly & (counts > 1) & (expected >= _FEW_EXPECTED)
    many = np.minimum(counts, expected) >= _MANY_EXPECTED
    if (clear := counts[lacking & (few | many)]).size:
        return int(clear[-1]), "change"
    if (possible := counts[lacking & costly]).size:
        return int(possible[-1]), "unknown"
    return 0, "noise"
