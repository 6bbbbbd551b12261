"""Finds what lies at the root of the graph of waits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from profd._diagnosis.hangs.departures import (
    ABORT,
    HABIT,
    MAJORITY,
    OWN_SIZE,
    PEERS,
    departed,
    has_new_size,
    minority,
    with_own_size,
)
from profd._diagnosis.hangs.frames import collective_in
from profd._diagnosis.hangs.graph import Graph, Wait
from profd._diagnosis.hangs.pairing import Slip, find_slip
from profd._diagnosis.hangs.ranks import (
    ABORTED,
    DEAD,
    GIL_HELD,
    LEFT,
    MISSING,
    STOPPED,
    Rank,
    key_of,
)

# The values of `Root.kind`. docs/hangs.md describes each.
ABSENT = "absent"
DIFFERENT_COLLECTIVE = "different_collective"
DIFFERENT_SIZES = "different_sizes"
CYCLE = "cycle"
DIED = "dead"
DEVICE_STOPPED = "device_stopped"
UNREAD = "unread"
UNEXPLAINED = "unexplained"


class Root(NamedTuple):
    kind: str
    culprits: list[int]
    waits: list[Wait]
    """Those in which it shows."""
    basis: str = ""
    """For ranks that disagree: what set the culprits apart. Empty if nothing did."""
    slip: Slip | None = None


def find_roots(graph: Graph) -> list[Root]:
    """What is proven comes first. A rank that could not be read is named only if nothing is."""
    for wait in graph.waits:
        # What the ranks have called since follows from that, but a rank's own death does not.
        if (slip := find_slip(graph, wait)) and not any(
            rank.condition == DEAD and not rank.has_left for rank in graph.ranks.values()
        ):
            return [Root(DIFFERENT_COLLECTIVE, slip.culprits, [wait], slip=slip)]
    roots = [_mismatch(graph, wait) for wait in graph.waits if wait.is_mismatched]
    roots = roots or list(_oversized(graph))
    # gloo aborts a rank that receives more than it expects, which is not that rank's fault.
    conditions = (DEAD,) if roots else (DEAD, ABORTED)
    if dead := [n for n, rank in graph.ranks.items() if rank.condition in conditions]:
        roots.append(Root(DIED, sorted(dead), _waiting_for(graph, dead)))
    roots += _stopped_devices(graph)
    ended = [n for n, rank in graph.ranks.items() if rank.condition in (DEAD, ABORTED)]
    awaited = {n for wait in graph.waits for n in wait.waits_for} - {*graph.wait_of, *ended}
    receiving = sorted(number for number in awaited if _is_in_unrecorded_call(graph, number))
    if absent := sorted(awaited.difference(receiving)):
        roots.append(Root(ABSENT, absent, _waiting_for(graph, absent)))
    explained = [*awaited, *ended, *(n for root in roots for n in root.culprits)]
    explained += (n for wait in graph.waits if wait.is_mismatched for n in wait.waiters)
    if cycle := graph.cycles(explained):
        waits = list(dict.fromkeys(graph.wait_of[number] for number in cycle))
        odd = minority({n: graph.wait_of[n] for n in cycle}) if len(waits) == 2 else []
        culprits, basis = (odd, PEERS) if odd else departed(cycle, graph.ranks, by_size=False)
        roots.append(Root(CYCLE, culprits, waits, basis))
    if roots or not graph.waits:
        return roots
    return [_behind_unrecorded_calls(graph, receiving) if receiving else _unproven(graph)]


def _mismatch(graph: Graph, wait: Wait) -> Root:
    by_size = len(set(wait.names().values())) == 1
    kind = DIFFERENT_SIZES if by_size else DIFFERENT_COLLECTIVE
    if odd := minority(wait.sizes() if by_size else wait.names()):
        return Root(kind, odd, [wait], MAJORITY)
    if by_size and aborted_in(graph, wait):  # that one had less than the largest, too
        most = max(call.elements for call in wait.calls.values())
        largest = sorted(number for number, call in wait.calls.items() if call.elements == most)
        if len(largest) < len(wait.calls):
            return Root(kind, largest, [wait], ABORT)
    culprits, basis = departed(wait.calls.keys(), graph.ranks, by_size)
    return Root(kind, culprits, [wait], basis)


def aborted_in(graph: Graph, wait: Wait) -> list[int]:
    is_gloo = wait.call.backend == "gloo"
    return [n for n in wait.absent if is_gloo and graph.ranks[n].condition == ABORTED]


def _oversized(graph: Graph) -> Iterator[Root]:
    """An aborted rank leaves no record, so only the others' sizes can show who sent too much."""
    waits = [wait for wait in graph.waits if aborted_in(graph, wait)]
    for wait in waits:
        first, *others = wait.waiters
        if not others and has_new_size(graph.ranks[first]):
            yield Root(DIFFERENT_SIZES, [first], [wait], HABIT)
            return
    ahead = {
        number
        for wait in waits
        if len(aborted_in(graph, wait)) < len(wait.absent)
        for number in wait.waiters
    }
    if waits and len(odd := with_own_size(graph.ranks.values(), ahead)) == 1:
        yield Root(DIFFERENT_SIZES, odd, waits[:1], OWN_SIZE)


def _stopped_devices(graph: Graph) -> Iterator[Root]:
    """A host goes on enqueuing after its device has stopped, so only the finished calls tell."""
    found: dict[int, Wait] = {}
    stopped_in: dict[Wait, set[int]] = {}
    for number in graph.wait_of:
        rank, own = graph.ranks[number], graph.wait_of[number]
        # Behind an absent rank, it may be held by a collective that torch does not record.
        is_explained = own.is_mismatched or not graph.wait_of.keys() >= set(own.absent)
        if rank.is_held_before_its_call and not is_explained:
            found[number] = own
        for (backend, _), calls in rank.calls.items():
            waiting = (c for c in calls if rank.is_overdue(c) and not c.point_to_point)
            if backend != "gloo" and (call := next(waiting, None)):
                if (wait := graph.collective(call)) not in stopped_in:
                    stopped_in[wait] = _stopped_in(graph, wait)
                if number in stopped_in[wait]:
                    found.setdefault(number, wait)
    if found:
        yield Root(DEVICE_STOPPED, sorted(found), list(dict.fromkeys(found.values())))


def _stopped_in(graph: Graph, wait: Wait) -> set[int]:
    if wait.absent or wait.is_mismatched:
        return set()
    if not wait.finished:
        begun = {number for number, call in wait.calls.items() if call.started}
        return set(wait.waiters) - begun if begun else set()
    if not wait.needs_every_rank and (wait.unknown or set(wait.pending) - set(wait.waiters)):
        return set()
    # A rank whose tensor is too small may finish alone, and leave all the others waiting.
    is_sure = len(wait.pending) <= len(wait.finished) or graph.has_finished_later(wait)
    return set(wait.pending) if is_sure else set()


def _is_in_unrecorded_call(graph: Graph, number: int) -> bool:
    """gloo records no send or receive, so only the stack shows that the rank waits in turn."""
    rank = graph.ranks[number]
    return not (rank.condition or rank.is_moving) and bool(collective_in(rank.frames))


def _behind_unrecorded_calls(graph: Graph, receiving: list[int]) -> Root:
    """Their peers are not known. Those may be idle, or have skipped a send and gone on."""
    waits = _waiting_for(graph, receiving)
    if idle := _idle(graph):
        return Root(ABSENT, idle, waits)
    if any(rank.is_unknown and not rank.frames for rank in graph.ranks.values()):
        return Root(ABSENT, [], waits)
    if odd := minority({number: number in graph.wait_of for number in graph.ranks}):
        return Root(CYCLE, odd, waits, PEERS)
    culprits, basis = departed([*graph.wait_of, *receiving], graph.ranks, by_size=False)
    return Root(CYCLE, culprits, waits, basis)


def _unproven(graph: Graph) -> Root:
    ends = [wait for wait in graph.waits if not wait.waits_for]
    if unknown := sorted({number for wait in ends for number in wait.unknown}):
        missing = [number for number in unknown if _left_no_record(graph.ranks[number])]
        # If most of a job was not read, being unread sets no rank apart.
        unread = sum(rank.is_unknown for rank in graph.ranks.values())
        is_rare = unread == 1 or 2 * unread < len(graph.ranks)
        return Root(UNREAD, missing if is_rare else [], [wait for wait in ends if wait.unknown])
    # gloo's dumps list no members, so a rank that has yet to use a group is not seen in it.
    listed = {group.name for rank in graph.ranks.values() for group in rank.record.groups}
    if (idle := _idle(graph)) and any(wait.call.group not in listed for wait in ends):
        return Root(ABSENT, idle, ends)
    for wait in ends:
        if odd := _uneven(graph, wait):
            return Root(DIFFERENT_SIZES, odd, [wait], PEERS)
    return Root(UNEXPLAINED, [], ends)


def _left_no_record(rank: Rank) -> bool:
    return rank.condition == MISSING or (rank.has_ended and not rank.lost_its_peers)


def _uneven(graph: Graph, wait: Wait) -> list[int]:
    """An all_to_all's sizes may differ. They are a sign only where they had been equal so far."""
    if "all_to_all" not in wait.call.name or len(wait.calls) < len(wait.members):
        return []
    own = graph.ranks[wait.waiters[0]].calls[key_of(wait.call)]
    earlier = (graph.collective(c) for c in own if c.finished and c.name == wait.call.name)
    if any(len({call.elements for call in each.calls.values()}) > 1 for each in earlier):
        return []
    odd = minority({number: call.elements for number, call in wait.calls.items()})
    return odd if 2 * len(odd) < len(wait.calls) else []


def _idle(graph: Graph) -> list[int]:
    """The ranks that wait for nobody."""
    return sorted(
        number
        for number, rank in graph.ranks.items()
        if rank.condition in (GIL_HELD, STOPPED, LEFT)
        or not (number in graph.wait_of or rank.is_unknown or collective_in(rank.frames))
    )


def _waiting_for(graph: Graph, ranks: list[int]) -> list[Wait]:
    """Collectives first, as they tell more than a send does, and the largest first."""
    wanted = set(ranks)
    found = (wait for wait in graph.waits if not wanted.isdisjoint(wait.waits_for))
    return sorted(found, key=lambda wait: (wait.call.point_to_point, -len(wait.waiters)))
