"""Explains a hang, for live ranks, incidents, post-mortems and dump files alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from profd._diagnosis.hangs import departures, roots
from profd._diagnosis.hangs.frames import (
    collective_in,
    in_backward,
    in_ddp_forward,
    may_wait_for_ranks,
)
from profd._diagnosis.hangs.graph import DEFAULT_GROUP, Graph, Wait
from profd._diagnosis.hangs.outliers import Group, group_by_place, outliers
from profd._diagnosis.hangs.pairing import Slip, early_leavers
from profd._diagnosis.hangs.ranks import ABORTED, GIL_HELD, LEFT, STOPPED, Rank
from profd._diagnosis.hangs.roots import Root, aborted_in, find_roots
from profd.model._collectives import Backlog, Collective
from profd.model._ranks import format_ranks
from profd.model._text import plural

_DESCRIBED = 3
_MAX_RANKS_TEXT = 60
_DISPUTED = (
    "The ranks disagree on the members of group {}, so their records are probably not all from one "
    "run, and nothing can be told from them. Give those of one run alone."
)
_STOPPED_ADVICE = (
    "Unless that work is so long, look for a kernel that never ends, or for an Xid (`dmesg`)."
)
_ABORTED = "aborted, as gloo does to one sent too much"
MISMATCHES = (roots.DIFFERENT_SIZES, roots.DIFFERENT_COLLECTIVE)
_BASES = {
    departures.PEERS: "did not do what the other ranks did at that point",
    departures.HABIT: "had not made such a call at that point before",
    departures.OWN_SIZE: "had just passed a size that no other rank did",
    departures.ABORT: "passed the most",
}

Namer = Callable[[Collection[int]], str]


class Waiting(Struct, frozen=True, kw_only=True):
    """Ranks that are blocked in one call."""

    ranks: tuple[int, ...]
    collective: str
    group: str
    description: str
    sequence: int
    waits_for: tuple[int, ...]
    where: str


class Hang(Struct, frozen=True, kw_only=True):
    kind: str = ""
    """That of its first root. If it is empty, the finding may only say where the ranks are."""
    finding: str = ""
    culprits: tuple[int, ...] = ()
    waits: tuple[Waiting, ...] = ()


def name_ranks(ranks: Collection[int]) -> str:
    text = format_ranks(ranks)
    if len(text) > _MAX_RANKS_TEXT:
        return f"{len(ranks):,} ranks ({text[:_MAX_RANKS_TEXT].rpartition(',')[0]},…)"
    return f"rank {text}" if len(ranks) == 1 else f"ranks {text}"


def explain_hang(ranks: Iterable[Rank], name: Namer = name_ranks) -> Hang:
    """The records of collectives decide. Where they prove nothing, the stacks do.

    `name` is for processes that are not one job's ranks, and so have only their stacks.
    """
    graph = Graph(ranks)
    hang = _explain(graph, name)
    faulty = [rank for rank in graph.ranks.values() if rank.device_faults][:_DESCRIBED]
    said = [f"The GPU of {name([rank.number])} {rank.device_faults}." for rank in faulty]
    return replace(hang, finding=" ".join(filter(None, (hang.finding, *said))))


def _explain(graph: Graph, name: Namer) -> Hang:
    hang = _with_early_leavers(graph, _by_collectives(graph))
    if hang.culprits and hang.kind != roots.UNREAD:
        return hang
    groups = group_by_place(graph.ranks.values())
    odd = outliers(groups)
    if hang.kind == roots.UNREAD:  # whoever was read has arrived, wherever it is now
        odd = [rank for rank in odd if not rank.is_read]
    if hang.finding and not odd:
        return hang
    culprits = tuple(sorted(rank.number for rank in odd))
    kind = ""
    if odd and not any(rank.is_waiting for rank in odd):
        kind = roots.ABSENT
    elif odd and all(group[0].is_waiting for group in groups):
        kind = roots.DIFFERENT_COLLECTIVE
    finding = " ".join(_compare_places(groups, culprits, name))
    return Hang(kind=kind, finding=finding, culprits=culprits, waits=hang.waits)


def _with_early_leavers(graph: Graph, hang: Hang) -> Hang:
    """Their call meets a step's. gloo then aborts whichever rank has the smaller tensor."""
    is_abort = hang.kind == roots.DIED and all(
        graph.ranks[number].condition == ABORTED for number in hang.culprits
    )
    is_open = hang.kind in ("", roots.UNREAD, roots.UNEXPLAINED) and any(
        rank.lost_its_peers for rank in graph.ranks.values()
    )
    is_possible = is_abort or is_open or hang.kind in MISMATCHES
    left, stayed = early_leavers(graph) if is_possible else ([], [])
    if not left:
        return hang
    leaver, stayer = graph.ranks[left[0]], graph.ranks[stayed[0]]
    went_on = f"{collective_in(leaver.frames)}, in {leaver.where}"
    if in_ddp_forward(stayer.frames):  # that may be no step at all
        culprits = min(left, stayed, key=len)
        finding = (
            f"{_subject(stayed)} ran DDP's forward, which broadcasts the model's buffers, in "
            f"{stayer.where}, while {name_ranks(left)} had left the loop for {went_on}. If that "
            "is a further step, give every rank the same number of batches. If it evaluates on "
            "only some ranks, call `model.module` there."
        )
    else:
        culprits, did = left, "stayed in the loop"
        if in_backward(stayer.frames):
            did = "began another step, whose backward reduces the gradients"
        finding = (
            f"{_subject(left)} left the loop early: after {plural(leaver.step or 0, 'step')} "
            f"{'they' if left[1:] else 'it'} went on to {went_on}, while {name_ranks(stayed)} "
            f"{did}, and met that call in {stayer.where}. Give every rank the same number of "
            "batches, and let none skip a step alone."
        )
    if is_abort:
        finding += f" {_subject(hang.culprits, 'was', 'were')} {_ABORTED}."
    kind = hang.kind if hang.kind in MISMATCHES else roots.DIFFERENT_COLLECTIVE
    return replace(hang, kind=kind, finding=finding, culprits=tuple(culprits))


def _by_collectives(graph: Graph) -> Hang:
    if graph.disputed and graph.waits:
        return Hang(kind=roots.UNEXPLAINED, finding=_DISPUTED.format(graph.disputed[0]))
    if not (found := find_roots(graph)):
        return Hang()
    culprits = sorted({number for root in found for number in root.culprits})
    said = (text for root in found[:_DESCRIBED] for text in _Words(graph, root).sentences())
    sentences = list(dict.fromkeys(said))
    if further := {n for root in found[_DESCRIBED:] for n in root.culprits}:
        sentences.append(f"There is more of the kind in {name_ranks(further)}.")
    told = {n for root in found for wait in root.waits[:_DESCRIBED] for n in wait.waiters}
    if rest := graph.wait_of.keys() - told - set(culprits):
        sentences.append(f"{_subject(rest, 'waits', 'wait')} in turn, in other calls.")
    return Hang(
        kind=found[0].kind,
        finding=" ".join(sentences),
        culprits=tuple(culprits),
        waits=tuple(_waiting(graph, wait) for wait in graph.waits),
    )


def _compare_places(groups: list[Group], culprits: Collection[int], name: Namer) -> Iterator[str]:
    if culprits:
        yield f"{name(culprits).capitalize()} {'differs' if len(culprits) == 1 else 'differ'}."
    placed = [group for group in groups if group[0].frames or group[0].is_silent]
    for group in sorted(placed, key=lambda g: g[0].number not in culprits)[: _DESCRIBED + 1]:
        rank = group[0]
        one, many = _tense(rank)
        subject = name([each.number for each in group]).capitalize()
        yield f"{subject} {many if group[1:] else one} {_doing(rank)}."
    if len(placed) == 1 and (backlog := placed[0][0].backlog):
        yield _describe_backlog(backlog, name([placed[0][0].number]))
        yield _STOPPED_ADVICE
    if all(g[0].is_waiting for g in placed) and any(collective_in(g[0].frames) for g in placed):
        if placed[1:]:
            yield "They all wait, in different places, so their collectives may not match."
        elif placed[0][1:]:
            yield (
                "No rank differs. They may be waiting for one that is not shown here, or for the "
                "network, or have called it with different arguments."
            )


def _describe_backlog(backlog: Backlog, owner: str) -> str:
    after, until = backlog.after or "the step's start", backlog.until or "the step's end"
    step = f"in step {backlog.step}" if backlog.step else "before any step had ended"
    return (
        f"For {backlog.waited_s:,.0f} s, the device of {owner} has not got through the work that "
        f"was queued between {after} and {until}, {step}."
    )


def _doing(rank: Rank) -> str:
    """To follow "it is". Empty if nothing is known."""
    where = f" in {rank.where}" if rank.where else ""
    if rank.condition == STOPPED:
        return f"stopped{where}"
    if rank.condition == GIL_HELD:
        return f"stuck with the GIL held{where}" if where else "probably stuck with the GIL held"
    if call := collective_in(rank.frames):
        return f"waiting for {call}{where}"
    return f"in backward, called{where}" if in_backward(rank.frames) else where.lstrip()


def _tense(rank: Rank) -> tuple[str, str]:
    if rank.has_ended and rank.frames:
        return "was last seen", "were last seen"
    return ("was", "were") if rank.has_ended else ("is", "are")


def _subject(ranks: Collection[int], one: str = "", many: str = "") -> str:
    return f"{name_ranks(ranks).capitalize()} {one if len(ranks) == 1 else many or one}".rstrip()


def _waiting(graph: Graph, wait: Wait) -> Waiting:
    return Waiting(
        ranks=tuple(wait.waiters),
        collective=" or ".join(sorted({call.name for call in wait.calls.values()})),
        group=wait.call.group,
        description=wait.call.description,
        sequence=wait.call.sequence,
        waits_for=tuple(wait.waits_for or wait.unknown),
        where=_line(graph, wait, wait.waiters[0]),
    )


def _line(graph: Graph, wait: Wait, number: int) -> str:
    """Where a rank made the call, if its dump says. Otherwise, where it is."""
    call = wait.calls.get(number)
    return (call and call.where) or graph.ranks[number].where


class _Words:
    def __init__(self, graph: Graph, root: Root) -> None:
        self._graph = graph
        self._root = root
        self._culprits = root.culprits

    def sentences(self) -> Iterator[str]:
        if self._root.slip is not None:
            return self._slip(self._root.slip)
        return {
            roots.ABSENT: self._absent,
            roots.DIED: self._absent,
            roots.DIFFERENT_COLLECTIVE: self._mismatch,
            roots.DIFFERENT_SIZES: self._mismatch,
            roots.CYCLE: self._cycle,
            roots.DEVICE_STOPPED: self._device_stopped,
            roots.UNREAD: self._unread,
            roots.UNEXPLAINED: self._unexplained,
        }[self._root.kind]()

    def _absent(self) -> Iterator[str]:
        alike: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number in self._culprits:
            alike[self._state(self._graph.ranks[number])].append(number)
        for (one, many), numbers in list(alike.items())[:_DESCRIBED]:
            yield f"{_subject(numbers, one, many)}."
        if rest := [number for ranks in list(alike.values())[_DESCRIBED:] for number in ranks]:
            yield f"{_subject(rest, 'is', 'are')} absent too."
        yield from self._waits()
        ranks = [self._graph.ranks[number] for number in self._culprits]
        yield from self._backlog()
        if not ranks:
            yield "Those wait in a send or a receive, probably for a rank that was not read."
        elif any(wait.call.backend == "gloo" for wait in self._root.waits):
            if any(rank.condition == ABORTED for rank in ranks):
                yield "gloo also aborts a rank that is sent more than it expects: see its stderr."
            elif any(rank.is_read and not rank.frames for rank in ranks):
                yield "gloo records no send or receive, so the wait may go on through one."

    def _state(self, rank: Rank) -> tuple[str, str]:
        """What to say of one such rank, and of several."""
        if self._root.kind == roots.DIED:
            return f"is dead: it {rank.detail}", f"are dead: each {rank.detail}"
        if rank.condition == LEFT:
            return (
                "never arrived: its program has ended",
                "never arrived: their programs have ended",
            )
        state = _doing(rank)
        if collective_in(rank.frames) and not rank.is_silent:
            state += ", whose peer is not recorded"
        elif not state and rank.is_moving:
            state = "busy with other collectives"
        elif not state:
            last = next((call for call in reversed(rank.record.calls) if call.where), None)
            state = "in no collective" + (f", after {last.name} in {last.where}" if last else "")
        one, many = _tense(rank)
        return f"never arrived: it {one} {state}", f"never arrived: they {many} {state}"

    def _mismatch(self) -> Iterator[str]:
        [wait], by_size = self._root.waits, self._root.kind == roots.DIFFERENT_SIZES
        alike: dict[str, list[int]] = defaultdict(list)
        for number in sorted(wait.calls, key=lambda number: number not in self._culprits):
            call = wait.calls[number]
            tensor = f"{call.dtype} {call.shape}"
            if wait.is_unbalanced:
                tensor += f" for {call.output_elements:,} in return"
            alike[f"passed {tensor}" if by_size else f"called {call.name}"].append(number)
        parts = [
            f"{name_ranks(ranks)} {what}{self._at(wait, ranks[0])}"
            for what, ranks in list(alike.items())[:_DESCRIBED]
        ]
        sizes = f"gave different sizes to {wait.call.name}"
        what = sizes if by_size else "called different collectives as"
        listed = ", and ".join([", but ".join(parts[:2]), *parts[2:]])
        # A size of its own may have been in an earlier call.
        if self._root.basis != departures.OWN_SIZE or wait.is_mismatched:
            yield f"The ranks {what} #{wait.call.sequence} of {_group(wait)}: {listed}."
        if aborted := aborted_in(self._graph, wait):
            yield f"{_subject(aborted, 'was', 'were')} {_ABORTED}."
        yield from self._basis()

    def _slip(self, slip: Slip) -> Iterator[str]:
        [wait], extra, partner = self._root.waits, slip.extra, slip.partner
        what = f"{extra.name}, at {_telling_line(extra, partner)}," if extra.where else extra.name
        behind, ahead = name_ranks(slip.behind), name_ranks(slip.ahead)
        if slip.culprits == slip.behind:
            yield f"{_subject(slip.behind)} called {what} and {ahead} did not."
        else:
            yield f"{_subject(slip.ahead)} skipped the {what} that {behind} called."
        line = f"at {_telling_line(partner, extra)}" if partner.where else "from C++, such as DDP's"
        yield f"As #{extra.sequence} of {_group(wait)}, it paired with a call {line}."
        call = wait.calls[slip.behind[0]]
        at = f", at {_telling_line(call, extra)}," if call.where else ","
        yield f"That left {behind} in {call.name} #{call.sequence}{at} which {ahead} had passed."

    def _cycle(self) -> Iterator[str]:
        yield "The ranks wait for each other in a cycle."
        yield from self._waits()
        for number in {n for wait in self._root.waits for n in wait.waits_for}:
            rank = self._graph.ranks[number]
            if number not in self._graph.wait_of and (call := collective_in(rank.frames)):
                yield f"Rank {number} is waiting for {call} in {rank.where}."
                break
        yield from self._basis()

    def _basis(self) -> Iterator[str]:
        if not self._root.basis:
            yield "Nothing shows which of them is at fault: compare those lines."
        elif self._root.basis in _BASES:
            verdict = _subject(self._culprits, "is", "are")
            who = "it" if len(self._culprits) == 1 else "they"
            yield f"{verdict} probably at fault, as {who} {_BASES[self._root.basis]}."

    def _device_stopped(self) -> Iterator[str]:
        devices = "device" if len(self._culprits) == 1 else "devices"
        yield f"The {devices} of {name_ranks(self._culprits)} stopped, while the host went on."
        for wait in self._root.waits[:_DESCRIBED]:
            stuck = sorted({*wait.pending, *wait.waiters} & set(self._culprits))
            at = self._at(wait, stuck[0])
            if not (others := wait.finished or sorted(set(wait.pending) - set(stuck))):
                yield f"{_subject(stuck)} only enqueued {_call(wait)}{at}."
                continue
            verbs = (
                ("has finished", "have finished")
                if wait.finished
                else ("has called", "have called")
            )
            yield (
                f"{_subject(others, *verbs)} {_call(wait)}, "
                f"which {name_ranks(stuck)} only enqueued{at}."
            )
        yield from list(self._backlog()) or [
            "Look there for a CUDA error or an Xid (`dmesg`), or for a kernel that never ends."
        ]

    def _backlog(self) -> Iterator[str]:
        for rank in (self._graph.ranks[number] for number in self._culprits):
            if rank.backlog and rank.is_held_before_its_call:
                yield _describe_backlog(rank.backlog, name_ranks([rank.number]))
                yield _STOPPED_ADVICE
                return

    def _unread(self) -> Iterator[str]:
        yield from self._waits()
        unknown = sorted({number for wait in self._root.waits for number in wait.unknown})
        why = self._graph.ranks[unknown[0]].detail
        why = f"each{why[2:]}" if unknown[1:] and why.startswith("it ") else why
        text = f"All that were read have arrived, but nothing is known of {name_ranks(unknown)}"
        yield f"{text}: {why}." if why else f"{text}."
        if self._culprits:
            yield f"{_subject(self._culprits, 'is', 'are')} probably hung or dead."

    def _unexplained(self) -> Iterator[str]:
        yield from self._waits()
        wait = self._root.waits[0]
        if wait.finished:
            yield f"{_subject(wait.finished, 'has', 'have')} finished it, or failed in it."
        yield (
            "Every rank has arrived, and no difference is recorded. They may have given different "
            "roots or splits, or the network may be down."
        )
        if wait.call.backend != "gloo" and not any(call.started for call in wait.calls.values()):
            yield "A device may also have stopped: look for a CUDA error or an Xid (`dmesg`)."
            if wait.call.backend == "nccl":  # the back end before torch 2.15
                yield "TORCH_NCCL_ENABLE_TIMING=1 shows which."

    def _waits(self) -> Iterator[str]:
        # In a cycle the culprit waits too, and its line is the one to mend.
        waits = sorted(self._root.waits, key=lambda w: set(self._culprits).isdisjoint(w.waiters))
        for wait in waits[:_DESCRIBED]:
            first = self._graph.ranks[wait.waiters[0]]
            call, at = wait.calls.get(first.number, wait.call), self._at(wait, first.number)
            if call.finished:  # on gloo, a call that failed looks the same
                yield f"{_subject(wait.waiters)} last called {_call(wait)}{at}."
                continue
            seconds = first.waited_s(call)
            verbs = ("has waited", "have waited") if seconds >= 1 else ("waits", "wait")
            length = f" {seconds:,.0f} s" if seconds >= 1 else ""
            whom = f" for {name_ranks(wait.waits_for)}" if wait.waits_for else ""
            subject = _subject(wait.waiters, *verbs)
            yield f"{subject}{length}{whom} in {_call(wait)}{at}."

    def _at(self, wait: Wait, number: int) -> str:
        """A rank may have gone on from an asynchronous call, or from one that failed."""
        rank, line = self._graph.ranks[number], _line(self._graph, wait, number)
        call = wait.calls.get(number)
        is_queued = call and call.backend != "gloo" and call is not rank.record.calls[-1]
        is_elsewhere = is_queued or not may_wait_for_ranks(rank.frames)
        has_left = rank.frames and line == rank.where and is_elsewhere
        return f", {'now in' if has_left else 'at'} {line}" if line else ""


def _telling_line(call: Collective, other: Collective) -> str:
    """Both may have been made by one helper, and then its callers tell them apart."""
    pairs = zip((call.where, *call.callers), (other.where, *other.callers), strict=False)
    return next((line for line, theirs in pairs if line != theirs), call.where)


def _call(wait: Wait) -> str:
    number = "" if wait.call.point_to_point else f" #{wait.call.sequence}"
    return f"{wait.call.name}{number} of {_group(wait)}"


def _group(wait: Wait) -> str:
    if wait.call.description == DEFAULT_GROUP:
        return "the default group"
    about = ", ".join(filter(None, (wait.call.description, name_ranks(wait.members))))
    return f"group {wait.call.group} ({about})"
