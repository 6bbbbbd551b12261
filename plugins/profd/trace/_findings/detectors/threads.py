"""Another thread of the process holds the job up, or blocks its event loop."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from profd.trace._analysis import places
from profd.trace._analysis.account import Slice, State, calls_on, total
from profd.trace._analysis.operators import LAYERS
from profd.trace._analysis.places import Places, Stack
from profd.trace._findings.evidence import (
    Candidate,
    Evidence,
    function_in,
    heaviest_line,
    name_in,
    totals,
)
from profd.trace._findings.wording import short_name, time_text
from profd.trace._model import Sample

EVENT_LOOP = re.compile(r"/asyncio/(events|runners)\.py$")
_QUEUE = re.compile(r"/queues?\.py$")
_MIN_BLOCK_NS = 50_000_000


class _Other(NamedTuple):
    """What another thread was doing while the training thread waited."""

    where: str | None
    name: str
    track: int
    share: float
    blocked: bool


def _others(seen: Evidence) -> list[tuple[Sample, str]]:
    rank = seen.rank
    pairs = zip(rank.all_samples, rank.sample_states, strict=True)
    return [
        (sample, state)
        for sample, state in pairs
        if sample.track != rank.thread and not rank.in_other_process[sample.track] and sample.stack
    ]


def _busiest_other(seen: Evidence, waits: list[Slice], holding_gil: bool = False) -> _Other | None:
    times, lines = {each.time for each in waits}, Places()
    busy = [
        (sample, state)
        for sample, state in _others(seen)
        if sample.time in times
        and (state == "python" if holding_gil else not places.is_waiting(sample.stack))
    ]
    if not busy:
        return None
    # A thread that only sleeps, as a monitor does, must not outvote one that works.
    weighted = [(sample, 1.0 if state else 0.5) for sample, state in busy]
    where = heaviest_line([(line, w) for s, w in weighted if (line := lines.line(s.stack))])
    there = [
        (sample, state)
        for sample, state in busy
        if (line := lines.line(sample.stack)) and function_in(line.function) == function_in(where)
    ]
    track = next(iter(totals((sample.track, 1) for sample, _ in there)))
    share = len({sample.time for sample, _ in there}) / len(times)
    blocked = 2 * sum(not state for _, state in there) > len(there)
    return _Other(where, seen.rank.trace.tracks[track].name, track, share, blocked)


def gil(seen: Evidence) -> None:
    waits = seen.select(State.GIL)
    holder = _busiest_other(seen, waits, holding_gil=True)
    if holder is None:
        return
    seen.report(
        waits,
        1.0,
        cause="gil",
        kind="host-code",
        what="Waiting for the GIL takes",
        headline="Another thread hogs the GIL, so each torch call ends in a wait for it.",
        advice=f"Move {name_in(holder.where)} to another process, or have it wait on an event or "
        "sleep instead of running Python all the time.",
        where=holder.where,
        evidence=[f'Thread "{holder.name}" holds it in {holder.share:.0%} of that time.'],
    )


def other_thread(seen: Evidence) -> None:
    by_line = defaultdict(list)
    for each in seen.select(State.THREAD):
        by_line[seen.account.line(each)].append(each)
    for waits in by_line.values():
        if other := _busiest_other(seen, waits):
            _report_wait(seen, waits, other)


def _report_wait(seen: Evidence, waits: list[Slice], other: _Other) -> None:
    function = name_in(other.where)
    evidence = [
        f"It waits at {seen.where(waits)}.",
        f'In {other.share:.0%} of that time, thread "{other.name}" is in {function}'
        f"{', asleep or waiting for I/O' * other.blocked}.",
    ]
    calls = calls_on(seen.rank, other.track)
    operator, _ = seen.rank.longest(calls, calls.self_time)
    running = calls.time(calls.duration > 0).find(np.array([s.time for s in waits], np.int64)) >= 0
    if running.mean() >= 0.3 and LAYERS.match(operator):
        seen.report(
            waits,
            0.5,
            cause="heavy-operator",
            kind="compute-bound",
            what="Waiting for that thread takes",
            headline=f"The time goes to {short_name(operator)}, on another thread.",
            advice=f"Do less arithmetic in {function}, or let the step go on while it runs.",
            where=other.where,
            evidence=evidence,
        )
    elif 2 * total(s for s in waits if _gets_from_queue(s.stack)) > total(waits):
        more = (
            "Run several of these threads" if other.blocked else "Use DataLoader worker processes"
        )
        seen.report(
            waits,
            0.9,
            cause="slow-prefetch",
            kind="input-bound",
            what="Waiting on an empty queue takes",
            headline="A producer thread cannot keep its queue filled.",
            advice=f"{more} to prefetch in parallel, or make {function} faster.",
            where=other.where,
            evidence=evidence,
        )
    else:
        seen.report(
            waits,
            0.9,
            cause="waits-for-thread",
            kind="host-code",
            what="Waiting for another thread takes",
            headline=f"The training thread waits for another thread, which runs {function}.",
            advice=f"Do not wait for {function} in every step: collect its result later, hold a "
            "shared lock only briefly, or make it faster.",
            where=other.where,
            evidence=evidence,
        )


def _gets_from_queue(stack: Stack) -> bool:
    return any(frame.function.endswith("get") and _QUEUE.search(frame.file) for frame in stack)


def event_loop(seen: Evidence) -> None:
    """For a loop on another thread than the model's. `host` covers one on the same thread."""
    lines, runs = Places(), []
    by_track = defaultdict(list)
    for sample, _ in _others(seen):
        by_track[sample.track].append(sample)
    for samples in by_track.values():
        began = None
        for sample, following in pairwise(samples):
            line = lines.line(sample.stack) if _runs_callback(sample.stack) else None
            after = lines.line(following.stack) if _runs_callback(following.stack) else None
            began = (began or sample.time) if line else None
            if line and began and (after is None or after.function != line.function):
                runs.append((line, float(following.time - began)))
                began = None
    blocks = [(line, time) for line, time in runs if time >= _MIN_BLOCK_NS]
    if where := heaviest_line(blocks):
        times = [time for line, time in blocks if function_in(line.function) == function_in(where)]
        seen.add(
            Candidate(
                cause="event-loop",
                kind="host-code",
                headline=f"{name_in(where)} blocks the event loop, and every request waits for it.",
                advice=blocked_loop_advice(where),
                saves=sum(times) / len(seen.rank.lengths),
                where=where,
                evidence=(
                    f"It blocked the loop {len(times)} times, for up to {time_text(max(times))}."
                    if len(times) > 1
                    else f"It blocked the loop once, for {time_text(times[0])}.",
                ),
            ),
            mean_step=seen.step / 3,  # what matters in a server is the tail
        )


def _runs_callback(stack: Stack) -> bool:
    loops = [at for at in range(len(stack)) if places.has_file(stack[at : at + 1], EVENT_LOOP)]
    return bool(loops) and any(map(places.is_own, stack[loops[-1] :]))


def blocked_loop_advice(where: str | None) -> str:
    return (
        f"Run {name_in(where)} off the event loop: with asyncio.to_thread or run_in_executor if it "
        "waits, or in another process if it computes."
    )
