"""Cuts a trace into ranks, each with its steps and its samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, pairwise, repeat, starmap

import numpy as np

from profd.trace._analysis.calls import Callee, Calls
from profd.trace._analysis.device.unseen import unseen_devices
from profd.trace._analysis.facts import Facts, read_facts
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK, Role
from profd.trace._analysis.sampled import activity
from profd.trace._model import (
    STEP_ENDED,
    STEP_OPERATORS,
    STEP_THREAD,
    Frame,
    Kind,
    Sample,
    Step,
    Trace,
)

# A last step under this share of the shortest other one may be torch.profiler's empty step.
_EMPTY_STEP_SHARE = 0.05


def rank_times(
    trace: Trace, callees: list[Callee], calls: list[Calls], without: Collection[Step] = ()
) -> list[RankTime]:
    """The steps in `without` are left out, with their calls."""
    steps, samples = defaultdict(list), defaultdict(list)
    for step in trace.steps:
        if step not in without:
            steps[step.rank].append(step)
    for sample, state in zip(trace.samples, chain(trace.sample_states, repeat("")), strict=False):
        samples[trace.tracks[sample.track].rank].append((sample, state))
    facts = [read_facts(rank.metadata) for rank in trace.ranks]
    for index in {step.rank for step in trace.steps}:
        if borrowed := list(_borrowed(trace, index, facts[index])):
            samples[index] = sorted([*samples[index], *borrowed], key=lambda pair: pair[0].time)
    unseen, (marked, threads) = unseen_devices(trace), step_details(trace)
    # Ranks are compared with each other, so a step's operators count only if all have them.
    lacking = {rank: [s for s in steps[rank] if s.start in own] for rank, own in marked.items()}
    bare = {step.number for own in lacking.values() for step in own}
    none_recorded = any(own and own == steps[rank] for rank, own in lacking.items())
    found = []
    for index, own in enumerate(calls):
        if trace.ranks[index].options is None:
            steps[index] = _without_empty_last_step(steps[index], own)
        recorded = [not (none_recorded or step.number in bare) for step in steps[index]]
        if without:
            own = own.take(_during(own, steps[index]))
        if not all(recorded):
            kept = [step for step, has in zip(steps[index], recorded, strict=True) if has]
            own = own.take(_during(own, kept) | ~own.having(*WORK))
        rest = samples[index], unseen[index], threads.get(index, ()), facts[index]
        found.append(RankTime(trace, index, callees, own, steps[index], recorded, *rest))
    return found


def _borrowed(trace: Trace, index: int, facts: Facts) -> Iterator[tuple[Sample, str]]:
    rank, borrowed = trace.ranks[index], facts.borrowed
    origin = min(step.start for step in trace.steps if step.rank == index)
    stacks = {key: tuple(starmap(Frame, frames)) for key, frames in borrowed.stacks}
    tracks = {
        t.tid: at for at, t in enumerate(trace.tracks) if (t.rank, t.pid) == (index, rank.pid)
    }
    for tid, offset, stack, state in borrowed.samples:
        if tid in tracks and stack in stacks:
            yield Sample(tracks[tid], origin + offset, stacks[stack]), state


def active_ranks(ranks: Sequence[RankTime]) -> list[RankTime]:
    """Of sampled processes, leave out a parent that only waits, and a pool's idle ones."""
    for level in range(2):
        busy = [
            rank
            for rank in ranks
            if not rank.only_sampled
            or rank.rank.number is not None
            or activity(rank.samples)[level]
        ]
        if busy:
            return busy
    return list(ranks)


def unfinished_steps(trace: Trace) -> list[Step]:
    """Those in which a process died, unless that was its only one."""
    rows = trace.rows(Kind.STEP)
    rows = rows[trace.events.args_size[rows] > len("{}")]
    starts = {int(trace.events.start[r]) for r in rows if trace.args(r).get(STEP_ENDED) is False}
    pairs = pairwise(trace.steps)
    return [step for before, step in pairs if step.start in starts and step.rank == before.rank]


def step_details(trace: Trace) -> tuple[dict[int, set[int]], dict[int, set[object]]]:
    """By rank: the starts of the steps that lack operators, and other threads that ended steps."""
    bare: dict[int, set[int]] = {}
    threads: dict[int, set[object]] = {}
    rows = trace.rows(Kind.STEP)
    for row in rows[trace.events.args_size[rows] > len("{}")].tolist():
        args, index = trace.args(row), int(trace.event_ranks[row])
        if args.get(STEP_OPERATORS) is False:
            bare.setdefault(index, set()).add(int(trace.events.start[row]))
        if isinstance(tid := args.get(STEP_THREAD), int):
            threads.setdefault(index, set()).add(tid)
    return bare, threads


def _during(calls: Calls, steps: list[Step]) -> np.ndarray:
    start, length = np.array([step[2:] for step in steps], np.int64).reshape(-1, 2).T
    time = Intervals.of(start, start + length)
    return (time.find(calls.start) >= 0) | (
        time.within(calls.start, calls.start + calls.duration) > 0
    )


def _without_empty_last_step(steps: list[Step], calls: Calls) -> list[Step]:
    """torch.profiler opens one more step as the loop ends, and closes it with nothing in it."""
    if len(steps) < 2 or steps[-1].duration > _EMPTY_STEP_SHARE * min(
        s.duration for s in steps[:-1]
    ):
        return steps
    used = (calls.start[calls.role == Role.OPERATOR] >= steps[-1].start).any()
    return steps if used else steps[:-1]
