"""Where the records of collectives name nobody, finds the ranks whose stacks stand out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from profd._diagnosis.hangs.frames import stack_key
from profd._diagnosis.hangs.ranks import Rank

Group = list[Rank]
"""Ranks that are in the same place."""


def group_by_place(ranks: Iterable[Rank]) -> list[Group]:
    """The largest first. Empty for a job that is taking steps, whose stacks are only a snapshot."""
    seen = [rank for rank in ranks if rank.frames or rank.is_silent or rank.lost_its_peers]
    is_stuck = any(rank.is_silent or (rank.step and not rank.is_stepping) for rank in seen)
    if not is_stuck and any(rank.is_stepping for rank in seen):
        return []
    groups: dict[object, Group] = defaultdict(list)
    for rank in seen:
        # A traceback and a sample of one place have different frames.
        place = rank.where if rank.has_ended else stack_key(rank.frames)
        groups[place, rank.condition, rank.is_waiting].append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def outliers(groups: list[Group]) -> list[Rank]:
    """Tries the signs of a culprit, strongest first, until one fits at most half of the ranks."""
    placed = [group for group in groups if group[0].frames]
    steps = [rank.step for group in groups for rank in group if rank.step is not None]
    earliest = min(steps, default=-1)
    for suspects in (
        [group for group in groups if group[0].is_silent],
        [group for group in groups if not group[0].is_waiting],
        [group for group in placed if len(group) < len(placed[0])],
        [group for group in placed if placed[1:] and all(r.step == earliest for r in group)],
    ):
        found = [rank for group in suspects for rank in group]
        if 0 < len(found) <= sum(map(len, groups)) / 2 and not any(r.is_stepping for r in found):
            return found
    return []
