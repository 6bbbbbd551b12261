"""Finds ranks whose collectives have paired up with calls from other lines.

That alone is no fault: rank 0 often waits at one barrier while the rest wait at another. It is one
if some ranks have been a call behind ever since, and are stuck in one that the rest have passed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from profd._diagnosis.hangs.frames import collective_in, in_training_step
from profd._diagnosis.hangs.graph import Graph, Wait
from profd._diagnosis.hangs.ranks import Rank, key_of
from profd.model._collectives import Collective

_MAX_EXTRA, _MAX_AGE = 3, 8

Calls = Mapping[int, Collective]
"""One rank's calls in one group, by their sequence."""


class Slip(NamedTuple):
    behind: list[int]
    """The ranks that made a call which the others did not."""
    ahead: list[int]
    extra: Collective
    partner: Collective
    """What it paired with."""
    culprits: list[int]


def find_slip(graph: Graph, wait: Wait) -> Slip | None:
    """Only if the members fall into two sets, as a third would need another explanation."""
    if wait.call.point_to_point:
        return None
    known = {n: calls for n in wait.members if (calls := _calls(graph.ranks[n], wait))}
    last = wait.call.sequence
    oldest = [min(calls) for calls in known.values() if calls.keys() != {last - 1}]
    first = max([last - _MAX_AGE, *oldest])
    alike: dict[object, list[int]] = defaultdict(list)
    for number, calls in known.items():
        alike[tuple(_place(calls.get(at)) for at in range(first, last + 1))].append(number)
    if len(alike) != 2:
        return None
    one, other = alike.values()
    for behind, ahead in ((one, other), (other, one)):
        own, theirs = known[behind[0]], known[ahead[0]]
        if behind[0] in wait.waiters and (at := _extra_call(own, theirs, first, last)):
            extra = own[at]
            was_skipped = _place(extra) in map(_place, theirs.values())
            is_theirs = len(ahead) < len(behind) or (len(ahead) == len(behind) and was_skipped)
            return Slip(behind, ahead, extra, theirs[at], ahead if is_theirs else behind)
    return None


def _calls(rank: Rank, wait: Wait) -> Calls:
    calls = (c for c in rank.calls.get(key_of(wait.call), ()) if not c.point_to_point)
    if not rank.is_read and rank.last_call and rank.number not in wait.finished:
        # It ended with no record. If its last call fits at all, it is the one before this.
        at = wait.call.sequence - 1
        return {at: replace(rank.last_call, sequence=at)} if rank.last_call.finished else {}
    return {call.sequence: call for call in calls}


def _place(call: Collective | None) -> object:
    """Calls from C++, such as DDP's, have no line."""
    return call and (call.site or (call.name, call.elements))


def _extra_call(own: Calls, theirs: Calls, first: int, last: int) -> int | None:
    """The sequence from which `own` has the calls of `theirs`, but later."""
    mine = {at: _place(call) for at, call in own.items()}
    others = {at: _place(call) for at, call in theirs.items()}
    for at in range(max(first, 1), last):
        if at not in mine or at not in others or mine[at] == others[at]:
            continue
        # Ranks that take turns at two lines never were in step.
        if at > 1 and (at - 1 not in mine or mine[at - 1] != others.get(at - 1) == mine[at]):
            continue
        for count in range(1, min(_MAX_EXTRA, last - at) + 1):
            later = range(at + count, last + 1)
            # In a loop with one line, the odd call may have been made in place of the usual one.
            is_one_line = all(mine.get(each) == mine.get(at - 1) for each in later)
            is_late = all(each in mine and mine[each] == others.get(each - count) for each in later)
            if is_late and not is_one_line and any(own[each].site for each in later):
                return at
    return None


def early_leavers(graph: Graph) -> tuple[list[int], list[int]]:
    """The ranks in a collective outside the training loop, and those that are in a further step."""
    left: list[int] = []
    stayed: list[int] = []
    placed = [rank for rank in graph.ranks.values() if rank.frames and rank.step]
    for rank in placed:
        call = rank.last_call or next(reversed(rank.record.calls), None)
        if in_training_step(rank.frames):
            stayed.append(rank.number)
        elif call and call.site and collective_in(rank.frames):
            (left if call.outside_loop else stayed).append(rank.number)
    is_level = len({rank.step for rank in placed}) == 1
    fits = left and stayed and is_level and len(left) + len(stayed) == len(placed)
    return (sorted(left), sorted(stayed)) if fits else ([], [])
