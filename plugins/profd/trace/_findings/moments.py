"""Finds the moment of a trace that a claim is about."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from profd.model.summary import Moment
from profd.trace._analysis.account import Account
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK, Role
from profd.trace._analysis.slices import OPERATORS, Slice, State, heaviest, totals
from profd.trace._findings.rule import Claim

# One of many like operators says less than the line that runs them all.
_TELLING_SHARE = 0.25
_ROLES_IN = {
    State.GC: (Role.GC,),
    State.INPUT: (Role.DATA, Role.LOADER),
    **dict.fromkeys((*OPERATORS, State.DEVICE, State.COPY, State.ALLOCATOR, State.RANK), WORK),
}
_MAX_SLICES = 200


def moment_of(account: Account, claim: Claim, has_place: bool) -> Moment | None:
    """The step with most of the claim's time and, in it, the span with most of that."""
    rank, slices = account.rank, claim.slices
    if not slices and claim.place:
        slices = [each for each in account.slices if claim.place in each.stack]
    if not slices:
        return None
    step = main_step(slices)
    own = sorted((each for each in slices if each.step == step), key=_weight, reverse=True)
    rows = _rows(rank, own := own[:_MAX_SLICES])
    row, time = next(iter(totals(zip(rows, map(_weight, own), strict=True)).items()))
    main = own[rows.index(row)]
    is_one_of_many = time < _TELLING_SHARE * sum(map(_weight, own))
    if row < 0 or (has_place and is_one_of_many and main.on_host and main.state is not State.GC):
        return rank.moment(main.time, step=step)
    return rank.moment_of_span(row, step)


def main_step(slices: Sequence[Slice]) -> int:
    """The index of the step that has most of their time."""
    return heaviest((each.step, _weight(each)) for each in slices) or 0


def _weight(each: Slice) -> float:
    return each.exposed_ns or each.ns / 1e3


def _rows(rank: RankTime, slices: Sequence[Slice]) -> list[int]:
    """The event that is each one's kernel, or the innermost call of its kind. -1 if none is."""
    calls, times = rank.host, [each.time for each in slices]
    near = (calls.start <= max(times)) & (calls.start + calls.duration > min(times))
    calls = calls.take(near & (rank.on_training_threads | (calls.role == Role.GC)))
    rows, ends = [], calls.start + calls.duration
    for each in slices:
        if rank.device and not each.on_host:
            rows.append(int(rank.device.calls.row[each.kernel]))
            continue
        around = np.flatnonzero((calls.start <= each.time) & (each.time < ends))
        around = around[np.isin(calls.role[around], _ROLES_IN.get(each.state, ()))]
        rows.append(int(calls.row[around[calls.duration[around].argmin()]]) if len(around) else -1)
    return rows
