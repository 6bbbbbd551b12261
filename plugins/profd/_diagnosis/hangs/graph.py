"""The graph of who waits for whom: a rank waits in one call, and that call waits for ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from profd._diagnosis.hangs.ranks import (
    ABORTED,
    DEAD,
    MISSING,
    GroupKey,
    Progress,
    Rank,
    key_of,
    parse_runs,
)
from profd.model._collectives import Collective

DEFAULT_GROUP = "default_pg"
_NEEDS_EVERY_RANK = ("all_reduce", "allreduce", "all_gather", "reduce_scatter", "barrier")


@dataclass(eq=False)
class Wait:
    """One collective with each member's part in it, or one send or receive."""

    call: Collective
    members: list[int]
    waiters: list[int] = field(default_factory=list)
    """The ranks that are blocked in it."""
    calls: dict[int, Collective] = field(default_factory=dict)
    """By rank, where its record still has the call."""
    absent: list[int] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)
    pending: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    waits_for: list[int] = field(default_factory=list)

    @property
    def needs_every_rank(self) -> bool:
        """Whether no rank can finish it before all have begun. A broadcast's root can."""
        if "all_to_all" in self.call.name:  # NCCL skips the ranks that it exchanges nothing with
            return self.call.backend == "gloo"
        return any(name in self.call.name for name in _NEEDS_EVERY_RANK)

    def names(self) -> dict[int, object]:
        return {rank: call.name for rank, call in self.calls.items()}

    def sizes(self) -> dict[int, object]:
        """What must be equal in all ranks."""
        uneven = "all_to_all" in self.call.name or "coalesced" in self.call.name
        sized = ((rank, call) for rank, call in self.calls.items() if call.dtype)
        return {rank: (call.dtype, 0 if uneven else call.elements) for rank, call in sized}

    @property
    def is_unbalanced(self) -> bool:
        """Whether the ranks of an all_to_all expect another amount than they send."""
        if "all_to_all" not in self.call.name or len(self.calls) < len(self.members):
            return False
        return bool(sum(call.elements - call.output_elements for call in self.calls.values()))

    @property
    def is_mismatched(self) -> bool:
        differs = any(len(set(each.values())) > 1 for each in (self.names(), self.sizes()))
        return differs or self.is_unbalanced


class Graph:
    def __init__(self, ranks: Iterable[Rank]) -> None:
        self.ranks = {rank.number: rank for rank in ranks}
        self.wait_of: dict[int, Wait] = {}
        """By rank, for those that are blocked."""
        self._waits: dict[tuple[GroupKey, int], Wait] = {}
        self._members: dict[str, set[int]] = defaultdict(set)
        self._newest: dict[GroupKey, int] = Counter()
        self.disputed: list[str] = []
        """The groups of which two ranks list different members."""
        self._find_members()
        for rank in list(self.ranks.values()):
            if (wait := self._wait_of(rank)) is not None:
                wait.waiters.append(rank.number)
                self.wait_of[rank.number] = wait
        self.waits = list(dict.fromkeys(self.wait_of.values()))
        for wait in self.waits:
            wait.waiters.sort()
            wait.waits_for = wait.absent or self._queued(wait)

    def collective(self, call: Collective) -> Wait:
        if (wait := self._waits.get((key_of(call), call.sequence))) is None:
            wait = Wait(call, sorted(self._members[call.group]))
            self._waits[key_of(call), call.sequence] = wait
            for number in wait.members:
                self._place(self.ranks[number], wait)
        return wait

    def has_finished_later(self, wait: Wait) -> bool:
        """Whether a rank has also finished a later collective of the group."""
        calls = (c for n in wait.finished for c in self.ranks[n].calls.get(key_of(wait.call), ()))
        return any(call.sequence > wait.call.sequence + (not call.finished) for call in calls)

    def cycles(self, roots: Iterable[int]) -> list[int]:
        """The ranks that wait for each other, and for none of these roots."""
        awaited_in: dict[int, list[Wait]] = defaultdict(list)
        for wait in self.waits:
            for number in wait.waits_for:
                awaited_in[number].append(wait)
        explained: set[Wait] = set()
        ends = [*roots, *(n for wait in self.waits if not wait.waits_for for n in wait.waiters)]
        for number in ends:  # it grows
            fresh = [wait for wait in awaited_in[number] if wait not in explained]
            explained.update(fresh)
            ends += (waiter for wait in fresh for waiter in wait.waiters)
        left = {n for n, wait in self.wait_of.items() if wait not in explained} - set(ends)
        while True:  # drop those that nobody waits for
            waits = {self.wait_of[number] for number in left}
            if (awaited := left & {n for wait in waits for n in wait.waits_for}) == left:
                return sorted(left)
            left = awaited

    def _find_members(self) -> None:
        """From the groups' lists and from their calls, since gloo's dumps have no lists."""
        listed = {(g.name, g.ranks) for rank in self.ranks.values() for g in rank.record.groups}
        lists = Counter(name for name, runs in listed if runs)
        self.disputed = sorted(name for name, count in lists.items() if count > 1)
        for name, runs in listed:
            self._members[name] |= parse_runs(runs)
        worlds = set()
        for rank in self.ranks.values():
            for key, calls in rank.calls.items():
                self._members[key[1]].add(rank.number)
                self._newest[key] = max(self._newest[key], calls[-1].sequence)
                worlds |= {key[1]} if calls[-1].description == DEFAULT_GROUP else set()
        for number in set().union(*self._members.values()) - self.ranks.keys():
            self.ranks[number] = Rank(number, condition=MISSING)
        for name in worlds:
            self._members[name].update(self.ranks)

    def _wait_of(self, rank: Rank) -> Wait | None:
        if (call := rank.blocked_in) is not None:
            return self._transfer(rank, call) if call.point_to_point else self.collective(call)
        # gloo marks a call that has failed as finished. The other members' parts tell which it was.
        if (last := next(reversed(rank.record.calls), None)) and last.backend == "gloo":
            wait = self.collective(last)
            is_doubtful = wait.unknown and not rank.frames and not self._has_gone_on(wait)
            has_lost = any(self.ranks[n].condition in (DEAD, ABORTED) for n in wait.absent)
            is_short = (wait.absent or is_doubtful) and wait.needs_every_rank
            if wait.is_mismatched or has_lost or is_short:
                return wait if last.finished else None
        return None

    def _has_gone_on(self, wait: Wait) -> bool:
        """Whether a member has made a later call, which shows that this one succeeded."""
        return any(self.ranks[n].record.calls[-1] is not wait.calls.get(n) for n in wait.finished)

    def _transfer(self, rank: Rank, call: Collective) -> Wait:
        wait = Wait(call, sorted(self._members[call.group]), calls={rank.number: call})
        if (peer := self.ranks.get(-1 if call.peer is None else call.peer)) is None:
            return wait
        other = peer.blocked_in
        if peer.is_unknown:
            wait.unknown.append(peer.number)
        elif not (other and other.peer == rank.number and other.name != call.name):
            wait.absent.append(peer.number)
        return wait

    def _place(self, rank: Rank, wait: Wait) -> None:
        if not rank.is_read:
            (wait.unknown if rank.is_unknown else wait.absent).append(rank.number)
            return
        progress, call = rank.progress(wait.call, self._newest[key_of(wait.call)])
        lists = {Progress.ABSENT: wait.absent, Progress.PENDING: wait.pending}
        lists.get(progress, wait.finished).append(rank.number)
        if call is not None:
            wait.calls[rank.number] = call

    def _queued(self, wait: Wait) -> list[int]:
        """The ranks that have called it, but whose device is still held by an earlier call."""
        if wait.call.backend == "gloo":  # each group has threads of its own
            return []
        return [number for number in wait.pending if self.wait_of.get(number, wait) is not wait]
