"""Joins runs into jobs: the ranks of one attempt, and the attempts of one job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

from msgspec.structs import replace

from profd._diagnosis.history.wording import DEVICE, STRAGGLER
from profd.model import PaceChange, Run
from profd.model._command import program

SAME_MOMENT_S = 30.0
"""The ranks of a job each find one change by themselves, up to so long apart."""
_BY_ADDRESS = "torch-"
"""Unrelated jobs share such a name, since torchrun's address has a default."""


def joined(runs: Iterable[Run]) -> list[Run]:
    """With their attempts, and with the rank that a change waited for. Oldest job first."""
    by_name: dict[object, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.started):
        by_name[_name(run)].append(run)
    found = [run for named in by_name.values() for run in _numbered(list(_attempts(named)))]
    began = {run.id: run.started for run in found}
    return sorted(found, key=lambda run: began[run.story])


def telling_ranks(runs: Sequence[Run]) -> list[Run]:
    """Of each attempt of one job, the rank that has most changes of its own."""
    return [
        max(ranks, key=lambda run: sum(each.rank in (None, run.rank) for each in run.changes))
        for _, ranks in groupby(runs, lambda run: run.attempt)
    ]


def may_be_a_wait(change: PaceChange) -> bool:
    """For another rank. A device that waits in a collective counts as busy."""
    return change.cause in (STRAGGLER, DEVICE)


def _attempts(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """The runs of one job, oldest first, divided where a rank begins again or all have ended."""
    group: list[Run] = []
    for run in runs:
        ends = [each.ended for each in group]
        is_over = all(end is not None and end <= run.first_step_at for end in ends)
        if group and (is_over or any(each.rank == run.rank for each in group)):
            yield group
            group = []
        group.append(run)
    if group:
        yield group


def _name(run: Run) -> object:
    """The same for all ranks and attempts. One allocation may run several programs."""
    if not run.job:
        return run.id
    return run.job, program(run.command).partition(" ")[0]


def _numbered(groups: list[list[Run]]) -> Iterator[Run]:
    stories = [[groups[0]]]
    for earlier, later in pairwise(groups):
        if _restarts(earlier, later):
            stories[-1].append(later)
        else:
            stories.append([later])
    for story in stories:
        for number, group in enumerate(story):
            lost = None
            if number:
                last = max(run.last_step_at for run in story[number - 1])
                lost = max(min(run.first_step_at for run in group) - last, 0)
            attempt = number + 1 if len(story) > 1 else None
            for run in sorted(group, key=lambda run: run.rank or 0):
                changes = tuple(_blamed(change, run, group) for change in run.changes)
                fields = {"attempt": attempt, "story": story[0][0].id, "lost_s": lost}
                yield replace(run, changes=changes, **fields)


def _restarts(earlier: list[Run], later: list[Run]) -> bool:
    began = min(run.first_step_at for run in later)
    if any(run.ended is None or run.last_step_at > began for run in earlier):
        return False  # as in a sweep, whose trials run side by side
    a, b = ({(r.host, r.ancestors[:1], r.parent_started) for r in e} for e in (earlier, later))
    return not earlier[0].job.startswith(_BY_ADDRESS) or not a.isdisjoint(b)


def _blamed(change: PaceChange, run: Run, ranks: Sequence[Run]) -> PaceChange:
    beside = [
        (other, each)
        for other in ranks
        for each in other.changes
        if each.is_slower == change.is_slower
        and each.at - SAME_MOMENT_S <= change.until
        and change.at - SAME_MOMENT_S <= each.until
    ]
    causes = [pair for pair in beside if not may_be_a_wait(pair[1])]
    if not causes or len(causes) == len(beside):
        return change
    if not may_be_a_wait(change):
        return replace(change, rank=run.rank)
    culprit, theirs = max(causes, key=lambda pair: abs(pair[1].after_ms - pair[1].before_ms))
    what = "It waits for" if change.is_slower else "It waits less for"
    return replace(
        change,
        cause=STRAGGLER,
        rank=culprit.rank,
        where=theirs.where,
        finding=f"{what} {culprit.label}. There: {theirs.finding}",
        advice=theirs.advice,
    )
