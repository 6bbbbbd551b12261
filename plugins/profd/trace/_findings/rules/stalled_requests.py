"""A function holds up a server or an event loop. There the tail matters, and not the mean."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from profd._diagnosis import places
from profd._diagnosis.places import Places, function_of, heaviest_line
from profd.trace._analysis.account import Account
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK
from profd.trace._analysis.serving import Stated
from profd.trace._analysis.thresholds import MIN_SAMPLES, STALL_NS
from profd.trace._findings.function_groups import blocked_loop_advice
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import name_of, time_text
from profd.trace._model import Frame
from profd.trace._queries import rows_by, sample_times

_MAX_GAP_ROUNDS = 3


class _Stall(NamedTuple):
    start: float
    length: float
    lines: list[Frame]
    """One for each of its samples."""
    in_event_loop: bool


@rule("stalled requests", Tier.JOB, Need.STACKS)
def stalled_requests(account: Account) -> Iterator[Claim]:
    rank, by_function = account.rank, defaultdict(list)
    if rank.device or rank.unseen_device:  # the host's long waits may be for the device's backlog
        return
    # Of stalls at the same time only the longest counts: the other requests queue behind it.
    taken: list[_Stall] = []
    for each in sorted(_stalls(rank), key=lambda each: (-each.length, each.start)):
        middle = each.start + each.length / 2
        if not any(other.start <= middle <= other.start + other.length for other in taken):
            taken.append(each)
            by_function[function_of(each.lines[0])].append(each)
    if not taken:
        return
    stalls = max(by_function.values(), key=lambda own: sum(each.length for each in own))
    lines = [(line, 1.0) for each in stalls for line in each.lines]
    place, lengths = heaviest_line(lines), [each.length for each in stalls]
    name, longest = name_of(place), time_text(max(lengths))
    how_often = (
        f"{len(stalls):,} times, for up to {longest}" if stalls[1:] else f"once, for {longest}"
    )
    cause, victim = "periodic", "a request"
    advice = f"Run {name} less often, make it cheaper, or move it to another thread or process."
    if stalls[0].in_event_loop:
        cause, victim, advice = "event-loop", "the event loop", blocked_loop_advice(name)
    claim = Claim(
        cause=cause,
        kind="host-code",
        headline=f"{name} stalled {victim} {how_often}.",
        advice=advice,
        saves=min(sum(lengths) / len(rank.lengths), account.step),
        place=place,
        evidence=[f"{len(lines):,} stack samples in that time are in {name}."],
        urgent=True,
    )
    yield replace(claim, refine=lambda other: claim if name_of(other.place) == name else None)


def _stalls(rank: RankTime) -> Iterator[_Stall]:
    """Stretches in which a thread stayed in one function, and ran no operator."""
    line, work = Places().line, rank.host.take(rank.host.having(*WORK))
    serving = set(rank.serving.working) if rank.serving else set()
    by_track: dict[int, list[Stated]] = defaultdict(list)
    for each in zip(rank.all_samples, rank.sample_states, strict=True):
        track = each[0].track
        if each[0].stack and not rank.in_other_process[track] and (serving or track != rank.thread):
            by_track[track].append(each)
    calls = rows_by(work.track)
    for track, own in by_track.items():
        times = sample_times([sample for sample, _ in own])
        if times[-1] - times[0] < STALL_NS:
            continue
        running, spacing = work.take(calls.get(track, slice(0))).time(), np.median(np.diff(times))
        apart = np.diff(times) > _MAX_GAP_ROUNDS * spacing
        stretch = np.append(0, np.cumsum(apart | (running.within(times[:-1], times[1:]) > 0)))
        busy = (each in serving or places.runs_callback(each[0].stack) for each in own)
        lines = [
            line(each[0].stack) if counts else None for each, counts in zip(own, busy, strict=True)
        ]
        keys = [(stretch[at], found and function_of(found)) for at, found in enumerate(lines)]
        for (_, function), group in groupby(range(len(keys)), keys.__getitem__):
            run = list(group)
            seen, stack = int(times[run[-1]] - times[run[0]]), own[run[0]][0].stack
            # Where operators were not recorded, samples in the model may be of many requests.
            if (
                function
                and seen >= STALL_NS
                and len(run) >= MIN_SAMPLES
                and not places.calls_module(stack)
            ):
                length = min(seen + float(spacing), _gap_around(running, times[run[0]]))
                found = list(filter(None, (lines[at] for at in run)))
                yield _Stall(times[run[0]], length, found, places.runs_callback(stack))


def _gap_around(running: Intervals, time: int) -> float:
    at = int(np.searchsorted(running.start, time))
    return float(running.start[at] - running.end[at - 1]) if 0 < at < len(running) else np.inf
