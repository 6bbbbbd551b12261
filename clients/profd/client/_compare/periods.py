"""Finds after how many steps a long one recurs, such as a rollout or an evaluation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

_LONG = (1.5, 3, 6, 12)
"""Times the usual step. The higher ones stand out from a busy machine's long steps."""
_MIN_TIMES = 3
_MIN_SHARE = 0.03
"""Of the time. Less than this hardly varies a turn, whether or not it has a whole period."""
_CANDIDATES, _CHANCE = 8, 0.002


def period_of(lengths: Mapping[int, float]) -> int:
    """`lengths` go by step number, and may have gaps. One if nothing recurs.

    A diff's analysis of variance would see periods in a neighbour that comes and goes. That makes
    whole stretches long, but only the job makes every nth step so.
    """
    if len(lengths) < 2 * _MIN_TIMES:
        return 1
    numbers, times = np.array(list(lengths)), np.array(list(lengths.values()), np.float64)
    usual = np.median(times)
    explained: dict[int, float] = defaultdict(float)
    for factor in _LONG:
        is_long = times > factor * usual
        gaps = Counter(np.diff(numbers[is_long]).tolist()).most_common(_CANDIDATES)
        for period in (gap for gap, _ in gaps if gap > 1):
            phase = numbers % period
            count, long = np.bincount(phase), np.bincount(phase, is_long)
            # By chance, some phase of some period has a few long steps in a row.
            is_unlikely = is_long.mean() ** long * period * len(gaps) < _CHANCE
            recurs = (long >= _MIN_TIMES) & (long >= 0.9 * count) & is_unlikely
            share = (times - usual)[recurs[phase]].sum() / times.sum()
            explained[period] = max(explained[period], share)
    least = max(_MIN_SHARE, 0.8 * max(explained.values(), default=0))
    return min((period for period, share in explained.items() if share >= least), default=1)
