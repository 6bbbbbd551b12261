"""How long the ranks wait for each other.

Every rank leaves a collective at about the same time, so the one that came last spent the least
time in it. That needs no common clock, and no matching of one collective to another.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.thresholds import MIN_STEPS


def waiting_ranks(ranks: Sequence[RankTime]) -> list[RankTime]:
    """The ranks that wait in collectives, or none if they cannot have waited for each other."""
    ranks = [rank for rank in ranks if rank.collective_waits]
    numbers = [rank.rank.number for rank in ranks if rank.rank.number is not None]
    # Two files of one rank are two runs, which never waited for each other.
    return ranks if len(ranks) > 1 and len(set(numbers)) == len(numbers) else []


def wait_times(ranks: Sequence[RankTime]) -> tuple[NDArray[np.float64], list[int]]:
    """Time in collectives, with a row for each rank, and the numbers of the columns' steps.

    If the ranks have too few steps in common, there is one column: each rank's mean.
    """
    waits = [rank.per_step(rank.collective_waits) for rank in ranks]
    common = sorted(set.intersection(*(set(rank.numbers) for rank in ranks)))
    if len(common) < min(MIN_STEPS, *(len(own) for own in waits)):
        return np.array([[own.mean()] for own in waits]), []
    by_number = [dict(zip(r.numbers, w, strict=True)) for r, w in zip(ranks, waits, strict=True)]
    return np.array([[own[number] for number in common] for own in by_number], np.float64), common
