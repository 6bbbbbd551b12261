"""Compares the slowest steps of two sides.

A few spikes widen the spread that the means are judged by, and so hide their own effect there.
"""

from __future__ import annotations

import numpy as np

from profd.model.diff import Change, Significance, Tail
from profd.trace._analysis.thresholds import TIME_SLICE_NS
from profd.trace._diff.means import Floats

_MIN_STEPS = 5
_SPIKE_FACTOR = 3
_SPIKE_EXCESS_MS = TIME_SLICE_NS / 1e6
_SLOW_FACTOR = 2
# For each of the two kinds of evidence, how many slow steps the other side should have had.
_FEW_EXPECTED = 1.5
_MANY_EXPECTED = 10
_MIN_SHARE_OF_TIME = 0.1


def measure(steps: Floats) -> Tail | None:
    if len(steps) < _MIN_STEPS:
        return None
    median, p90, p99 = np.percentile(steps, (50, 90, 99), method="higher").tolist()
    return Tail(
        median_ms=median, p90_ms=p90, p99_ms=p99, max_ms=float(steps.max()), spikes=_spikes(steps)
    )


def compare(a: Floats, b: Floats, lost_a: float, lost_b: float) -> Change | None:
    """The mean of the slow steps that one side lacks, against as large a share of the other's.

    `lost_a` and `lost_b` are the shares of each side's time that its machine can have taken.
    """
    if min(len(a), len(b)) < _MIN_STEPS:
        return None
    a, b = np.sort(a)[::-1], np.sort(b)[::-1]
    (in_a, of_a), (in_b, of_b) = _unmatched(a, b, lost_a), _unmatched(b, a, lost_b)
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


def _spikes(steps: Floats) -> int:
    median = float(np.median(steps))
    return int((steps >= max(_SPIKE_FACTOR * median, median + _SPIKE_EXCESS_MS)).sum())


def _unmatched(own: Floats, other: Floats, lost: float) -> tuple[int, Significance]:
    """How many of a side's slowest steps the other side comes nowhere near, and if that counts.

    It counts if there are many, or if a few spikes took a good part of the window, unless the
    machine can have made them. Both sides have their longest step first.
    """
    median, spikes = float(np.median(own)), _spikes(own)
    slow = own[own >= _SLOW_FACTOR * median]
    counts = np.arange(1, len(slow) + 1)
    expected = counts * len(other) / len(own)
    # A step of the other side is a match if it is at least halfway from the median to this one.
    matches = len(other) - np.searchsorted(other[::-1], (slow + median) / 2)
    lacking = (matches <= expected / 4) & (np.cumsum(slow - median) > lost * own.sum())
    costly = (counts <= spikes) & (np.cumsum(slow - median) >= _MIN_SHARE_OF_TIME * own.sum())
    few = costly & (counts > 1) & (expected >= _FEW_EXPECTED)
    many = np.minimum(counts, expected) >= _MANY_EXPECTED
    if (clear := counts[lacking & (few | many)]).size:
        return int(clear[-1]), "change"
    if (possible := counts[lacking & costly]).size:
        return int(possible[-1]), "unknown"
    return 0, "noise"
