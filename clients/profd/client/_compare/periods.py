"""Finds after how many steps a long one recurs, such as a rollout or an evaluation."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

_LONG = 1.5
_MIN_TIMES = 3
_MIN_SHARE = 0.03
"""Of the time. Less than this hardly varies a turn, whether or not it has a whole period."""
_LONGEST_STEPS = 60


def period_of(lengths: Mapping[int, float]) -> int:
    """`lengths` go by step number, and may have gaps. One if nothing recurs.

    Other load makes random steps long, but only the job makes all of every nth one so.
    """
    if len(lengths) < 2 * _MIN_TIMES:
        return 1
    numbers, times = np.array(list(lengths)), np.array(list(lengths.values()), np.float64)
    excess = times - np.median(times)
    is_long = times > _LONG * np.median(times)
    longest = np.sort(numbers[is_long][np.argsort(-times[is_long])[:_LONGEST_STEPS]])
    gaps = {int(gap) for ahead in (1, 2, 3) for gap in longest[ahead:] - longest[:-ahead]}
    explained = {}
    for period in sorted(gaps - {1}):
        phase = numbers % period
        count, long = np.bincount(phase), np.bincount(phase, is_long)
        # By chance, some phase of some period has a few long steps in a row.
        is_unlikely = is_long.mean() ** long * period * len(gaps) < 0.01
        recurs = (long >= _MIN_TIMES) & (long >= 0.9 * count) & is_unlikely
        explained[period] = excess[recurs[phase]].sum() / times.sum()
    best = max(explained.values(), default=0)
    return next((p for p, share in explained.items() if share >= max(_MIN_SHARE, 0.8 * best)), 1)
