"""The ranks wait for one another, or for their collectives."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from profd.trace._analysis import places
from profd.trace._analysis.account import DISTRIBUTED, RUNNING, Slice, State, total
from profd.trace._analysis.operators import named
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._findings import communication, known_costs
from profd.trace._findings.evidence import Candidate, Evidence, function_in, heaviest_line
from profd.trace._findings.wording import Wording, how_to_record, time_text
from profd.trace._model import Frame
from profd.trace._queries import distributed_info

_MIN_WAIT_SHARE = 0.2
_MOSTLY_LAST = 0.75
_MIN_COMMUNICATION_SHARE = 0.3
_MORE_WORK = 1.25
_OBJECT_COLLECTIVE = re.compile(r"_object(_list)?$")
_REDUCER = "torch.distributed.ddp.reducer|torch::distributed::reducer"
_COMMUNICATION = Wording(
    "communication",
    "communication-bound",
    0.75,
    "The job waits for communication.",
    "Communicate less for each sample: use a larger batch, join small collectives into one, drop "
    "needless barriers, or compress gradients. Check the link between ranks.",
)


def pace_setter(ranks: list[RankTime]) -> RankTime:
    """The rank that waits least for the others."""
    return min(ranks, key=lambda rank: rank.phase_times["communication_ms"].mean())


def object_collectives(seen: Evidence) -> None:
    def pickles(each: Slice) -> bool:
        frames = (f for f in each.stack if _OBJECT_COLLECTIVE.search(f.function))
        return places.has_file(tuple(frames), DISTRIBUTED)

    slices = seen.select(test=pickles)
    seen.report(
        slices,
        0.95,
        cause="object-collective",
        kind="communication-bound",
        what="Pickling and exchanging the objects take",
        headline="The ranks exchange Python objects, with all_gather_object or the like.",
        advice="Reduce or gather tensors instead, as with all_reduce, and do so less often.",
        where=seen.where(slices),
    )


def collectives(seen: Evidence) -> None:
    """The wait of the rank that comes last is the collectives' own cost."""
    rank, waits = seen.rank, seen.select(State.RANK)
    own = 1.0
    if ranks := communication.peers([rank, *seen.peers]):
        times, _ = communication.wait_times(ranks)
        own = min(float(times.min(axis=0).mean()) / max(float(times[0].mean()), 1), 1)
    if (passes := _reducing_passes(rank)) >= 2 and seen.report(
        waits + seen.during(_REDUCER, seen.select(*RUNNING)),
        1 - 1 / passes,
        cause="no-sync",
        kind="communication-bound",
        what="Reducing gradients takes",
        headline=f"Gradients are all-reduced {passes} times for each update.",
        advice="Run all but the last backward of an accumulation under model.no_sync().",
        where=seen.where(waits),
    ):
        return
    if own * seen.share(waits) >= _MIN_COMMUNICATION_SHARE:
        calls = named(rank, r"(gloo|mpi|ucc):\w")
        name, _ = rank.longest(calls, calls.duration)
        wording = known_costs.recognise(seen, waits, known_costs.COLLECTIVES) or _COMMUNICATION
        advice = wording.advice
        world = distributed_info(rank.rank.metadata).get("world_size")
        if 1 + len(seen.peers) < (world if isinstance(world, int) else 2):
            advice = (
                f"{how_to_record(rank, 'ranks')} first: a straggler would look the same. {advice}"
            )
        seen.report(
            waits,
            wording.gain * own,
            cause=wording.cause,
            kind=wording.kind,
            what="Waiting for collectives takes",
            headline=wording.headline,
            advice=advice,
            where=seen.where(waits),
            evidence=[f"A step has {len(calls) / len(rank.lengths):,.0f}; the largest is {name}."],
            min_samples=1,
        )


def _reducing_passes(rank: RankTime) -> int:
    """In how many of a step's passes through DDP the gradients are reduced."""
    forwards, reductions = (
        named(rank, "DistributedDataParallel.forward"),
        named(rank, "c10d::allreduce"),
    )
    in_backward = rank.host.time(rank.host.having(Role.BACKWARD)).find(reductions.start) >= 0
    passes = np.unique(np.searchsorted(forwards.start, reductions.start[in_backward]))
    return round(len(passes) / len(rank.lengths)) if len(forwards) else 0


def imbalance(seen: Evidence) -> None:
    """It comes last, and turns the findings of a late rank into those of a straggler."""
    ranks = communication.peers([seen.rank, *seen.peers])
    if not ranks or ranks[0] is not seen.rank:
        return
    waits, aligned = communication.wait_times(ranks)
    excess = waits - waits.min(axis=0)
    lost = float(np.median(excess[1:], axis=0).mean())
    if float(excess.sum(axis=0).mean()) / (len(ranks) - 1) < _MIN_WAIT_SHARE * seen.step:
        return
    if lost >= _MOSTLY_LAST * (lost + float(excess[0].mean())):
        others = float(np.median(waits[1:].mean(axis=1)))
        fact = (
            f"The others wait {time_text(others)} of a {time_text(seen.step)} step in collectives, "
            f"and {seen.rank.label} only {time_text(float(waits[0].mean()))}."
        )
        _straggler(seen, ranks[1:], lost, fact)
    elif aligned:
        _taking_turns(seen, ranks, excess)


def _straggler(seen: Evidence, others: list[RankTime], lost: float, fact: str) -> None:
    late, other = seen.rank, Evidence(others[len(others) // 2])
    headline = f"The other ranks wait for {late.label}."
    extra = _extra_lines(seen, seen.account.slices, other, other.account.slices)
    shares = [each.facts.usage.unscheduled_share for each in (seen, other)]
    unscheduled = _running_time(seen) * (1 / (1 - shares[0]) - 1 / (1 - shares[1]))
    own = [
        each
        for each in seen.found
        if each.kind != "communication-bound"
        and 3 * each.saves >= lost
        and (2 * unscheduled >= lost if each.where is None else _only_here(each, seen, other))
    ]
    for each in own:
        seen.found[seen.found.index(each)] = replace(
            each,
            kind="straggler",
            rank=late.rank.number,
            headline=f"{headline} {each.headline}",
            saves=min(each.saves, lost),
            evidence=(fact, *each.evidence),
        )
    if own:
        return
    where, saves = heaviest_line(extra), lost * len(others) / (len(others) + 1)
    work = _running_time(seen) / max(_running_time(other), 1)
    inputs = [", ".join(map(str, each.facts.batch)) for each in (seen, other)]
    counts = [len(each.account.operators) / len(each.rank.lengths) for each in (seen, other)]
    evidence = [fact, f"It computes for {work:.1f} times as long as {other.rank.label}."]
    if len(named(late, r"c10d::(send|recv)")) and work >= _MORE_WORK:
        cause, headline = "unbalanced-pipeline", f"{headline} Its pipeline stage has the most work."
        advice = f"Balance the stages: move layers from {late.label} to the others."
    elif work < _MORE_WORK or (inputs[0] and inputs[0] == inputs[1] and _alike(*counts)):
        cause, headline = (
            "slow-rank",
            f"{headline} It does the same work on a slower or busier CPU.",
        )
        advice = (
            "Check its machine for other processes, throttling and CPU affinity, or replace it."
        )
        evidence.append(f"It waits for a core for {time_text(max(unscheduled, 0))} longer a step.")
        where, saves = None, lost
    else:
        cause, headline = "uneven-work", f"{headline} It has more work."
        advice = "Balance the work: give the ranks batches of like size and sequence length."
        if round(counts[0]) != round(counts[1]):
            evidence.append(f"It runs {counts[0]:,.0f} operators a step, against {counts[1]:,.0f}.")
        if inputs[0] != inputs[1]:
            evidence.append(f"Its batch is {inputs[0]}, against {inputs[1]}.")
    seen.found = [each for each in seen.found if each.saves > saves and each.where]
    candidate = Candidate(
        cause=cause,
        kind="straggler",
        headline=headline,
        advice=advice,
        saves=saves,
        where=where,
        rank=late.rank.number,
        evidence=tuple(evidence),
    )
    seen.add(candidate, mean_step=seen.step / 2)


def _alike(one: float, other: float) -> bool:
    return abs(one - other) <= 0.1 * max(one, other)


def _running_time(seen: Evidence) -> float:
    return seen.facts.usage.rate(seen.facts.usage.running_s) * seen.step


def _only_here(found: Candidate, seen: Evidence, other: Evidence) -> bool:
    """Whether the other rank spends much less on this finding's function, other than in layers."""

    def time(each: Evidence) -> float:
        return total(
            s
            for s in each.account.slices
            if s.state is not State.RANK
            and function_in(found.where)
            in (function_in(f.function) for f in each.places.chain(s.stack))
        )

    return 2 * time(other) <= time(seen) or time(seen) == 0


def _extra_lines(
    seen: Evidence, slices: list[Slice], other: Evidence, theirs: list[Slice], scale: float = 1.0
) -> list[tuple[Frame, float]]:
    """Lines with their time in `slices`, less that in `theirs`."""
    sides = ((seen, slices, 1.0), (other, theirs, -scale))
    return [
        (line, factor * each.weight)
        for owner, chosen, factor in sides
        for each in chosen
        if each.state is not State.RANK and (line := owner.account.line(each))
    ]


def _taking_turns(seen: Evidence, ranks: list[RankTime], excess: np.ndarray) -> None:
    common = sorted(set.intersection(*(set(rank.numbers) for rank in ranks)))
    last = {number for number, wait in zip(common, excess[0], strict=True) if wait == 0}
    slices = [each for each in seen.account.slices if each.step >= 0]
    late = [each for each in slices if seen.rank.numbers[each.step] in last]
    early = [each for each in slices if seen.rank.numbers[each.step] not in last]
    scale = len(last) / max(len(seen.rank.numbers) - len(last), 1)
    where = heaviest_line(_extra_lines(seen, late, seen, early, scale))
    lost = float(excess.max(axis=0).mean())
    headline = "The ranks take turns at being the straggler that the others wait for."
    fact = f"In the mean step, the first rank waits {time_text(lost)} for the last."
    advice = (
        "Even out each step: give the ranks batches of like size and length (bucketing), and have "
        "them log, save and collect garbage in the same steps."
    )
    same = [each for each in seen.found if function_in(each.where) == function_in(where)]
    candidate = Candidate(
        cause="rotating-straggler",
        kind="communication-bound",
        headline=" ".join([headline, *(each.headline for each in same[:1])]),
        advice=" ".join([advice, *(each.advice for each in same[:1])]),
        saves=min(lost, len(ranks) * same[0].saves) if same else float(excess.mean()),
        where=where,
        evidence=(fact,),
    )
    if seen.add(candidate):
        seen.found = [each for each in seen.found if each not in same]
