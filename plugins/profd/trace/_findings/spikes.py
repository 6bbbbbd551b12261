"""Names what ran in a slow step among usual ones, or held a server up. It needs only samples."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from profd.agent._process.paths import GO_BETWEEN
from profd.model.summary import Verdict
from profd.trace._analysis import call_sites, places
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.places import Places, function_of
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK
from profd.trace._analysis.serving import Serving
from profd.trace._findings.detectors.threads import EVENT_LOOP, blocked_loop_advice
from profd.trace._findings.evidence import (
    Candidate,
    Evidence,
    function_in,
    heaviest_line,
    name_in,
    totals,
)
from profd.trace._findings.wording import time_text
from profd.trace._model import Frame, Sample
from profd.trace._queries import rows_by

_MIN_NS = 100_000_000
_SLOW_FACTOR = 3
_MIN_SAMPLES = 2
_MAX_GAP_ROUNDS = 3
_USUAL_SHARE = 0.1


class _Spike(NamedTuple):
    start: float
    length: float
    lines: list[Frame]
    """One for each of its samples."""
    in_event_loop: bool = False


def with_spike(
    verdict: Verdict, found: list[Candidate], ranks: list[RankTime]
) -> tuple[Verdict, list[Candidate]]:
    """Past steps are asked for because of a slow one, which the phases would average out."""
    if len(ranks) > 1:  # one rank's slow step is a wait in the others, which `judge` tells apart
        return verdict, found
    [rank] = ranks
    if (stall := _costliest(rank)) is None:
        idle = rank.serving.idle_share if rank.serving and not found else 0
        return (idle_verdict(f"{idle:.0%} of the stack samples") if idle >= 0.5 else verdict), found
    if function_in(stall.where) == function_in(verdict.where):
        return (stall.verdict(), [stall]) if rank.serving else (verdict, found)
    if not found and verdict.kind == "unclear" and verdict.where:
        return verdict, found
    if found and (found[0].saves > stall.saves or verdict.kind != "host-code"):
        besides = (*found[0].evidence, f"Besides, {stall.headline}")
        first = replace(found[0], evidence=besides)
        return first.verdict(), [first]
    if stall.period or rank.serving:
        return stall.verdict(), [stall]
    return replace(stall, kind="unclear").verdict(), []


def add_servers_spike(seen: Evidence) -> None:
    """In a server the tail matters, so a spike counts however little it adds to the mean."""
    if not (stall := _costliest(seen.rank) if seen.rank.serving else None):
        return
    name = function_in(stall.where)
    if not any(function_in(each.where) == name for each in seen.found):
        seen.once = [each for each in seen.once if function_in(each.where) != name]
        seen.found.append(stall)


def idle_verdict(how_long: str) -> Verdict:
    return Verdict(
        headline="The job mostly waits to be given work.",
        evidence=(f"Its threads are idle for {how_long}.",),
        advice="Capture it under load, or catch a slow moment with `profctl watch`.",
    )


def _costliest(rank: RankTime) -> Candidate | None:
    """The place that has cost the most in spikes. `period` is None if it did so only once."""
    if rank.device or rank.unseen_device:  # the host's long waits may be for the device's backlog
        return None
    by_function = defaultdict(list)
    for each in _in_requests(rank, rank.serving) if rank.serving else _in_steps(rank):
        by_function[function_of(each.lines[0])].append(each)
    spikes = max(by_function.values(), key=lambda own: sum(s.length for s in own), default=None)
    if spikes is None:
        return None
    where = heaviest_line([(line, 1.0) for each in spikes for line in each.lines])
    name, lengths = name_in(where), [each.length for each in spikes]
    steps = len(_steps(rank))
    how_often = (
        f"{len(spikes):,} times, for up to {time_text(max(lengths))}"
        if spikes[1:]
        else f"once, for {time_text(lengths[0])}"
    )
    advice = f"Run {name} less often, make it cheaper, or move it to another thread or process."
    cause, victim = "periodic", "a request" if rank.serving else "the job"
    if spikes[0].in_event_loop:
        cause, victim, advice = "event-loop", "the event loop", blocked_loop_advice(where)
    samples = sum(len(each.lines) for each in spikes)
    return Candidate(
        cause=cause,
        kind="host-code",
        headline=f"{name} stalled {victim} {how_often}.",
        advice=advice,
        saves=sum(lengths) / steps,
        where=where,
        evidence=(f"{samples:,} stack samples in that time are in {name}.", _context(rank)),
        period=steps / len(spikes) if spikes[1:] else None,
    )


def _context(rank: RankTime) -> str:
    if rank.serving:
        return f"The job was idle for about {rank.serving.idle_share:.0%} of the capture."
    steps = _steps(rank)
    number, _, longest = max(steps, key=lambda step: step[2])
    return f"Step {number} took {time_text(longest)}, against a usual {time_text(_usual(steps))}."


def _steps(rank: RankTime) -> list[tuple[int, int, int]]:
    """The number, start and length of each, with or without operators."""
    return [
        (number, int(start), int(end - start))
        for part in {rank, rank.without_operators or rank}
        for number, start, end in zip(part.numbers or [0], *part.steps, strict=False)
    ]


def _usual(steps: list[tuple[int, int, int]]) -> int:
    return sorted(length for _, _, length in steps)[(len(steps) - 1) // 2]


def _in_steps(rank: RankTime) -> Iterator[_Spike]:
    """Of each slow step: a function that holds most of it, and is rare in the other steps."""
    steps = _steps(rank)
    usual = _usual(steps)
    slow = [step for step in steps if step[2] >= max(_SLOW_FACTOR * usual, usual + _MIN_NS)]
    if not slow or rank.by_clock:
        return
    samples = [sample for sample in rank.samples if sample.stack]
    chain = Places([sample.stack for sample in samples]).chain
    start, length = np.array(sorted(step[1:] for step in slow), np.int64).T
    at = np.searchsorted(start, times := call_sites.sample_times(samples), "right") - 1
    by_step = defaultdict(list)
    for sample, step in zip(samples, np.where(times < (start + length)[at], at, -1), strict=True):
        by_step[int(step)].append(chain(sample.stack))
    others = by_step.pop(-1, [])
    elsewhere = Counter(name for frames in others for name in set(map(function_of, frames)))
    for step, chains in by_step.items():
        counts = Counter(name for frames in chains for name in set(map(function_of, frames)))
        telling = {
            name
            for name, count in counts.items()
            if count >= max(len(chains) / 2, _MIN_SAMPLES)
            and elsewhere[name] <= _USUAL_SHARE * len(others)
        }
        held = ([frame for frame in frames if function_of(frame) in telling] for frames in chains)
        lines = [_most_telling(frames) for frames in held if frames]
        if commonest := next(iter(totals((function_of(line), 1) for line in lines)), None):
            lines = [line for line in lines if function_of(line) == commonest]
            yield _Spike(start[step], length[step] - usual, lines)


def _most_telling(frames: list[Frame]) -> Frame:
    """The innermost of the job's own, or else the outermost public one of its framework's."""
    own = (frame for frame in reversed(frames) if places.is_own(frame))
    public = (frame for frame in frames if not re.search(GO_BETWEEN, frame.function))
    return next(own, None) or next(public, frames[-1])


def _in_requests(rank: RankTime, serving: Serving) -> Iterator[_Spike]:
    """Of stalls at the same time only the longest counts: the other requests queue behind it."""
    taken: list[_Spike] = []
    for each in sorted(_stalls(rank, serving), key=lambda each: (-each.length, each.start)):
        middle = each.start + each.length / 2
        if not any(other.start <= middle <= other.start + other.length for other in taken):
            taken.append(each)
            yield each


def _stalls(rank: RankTime, serving: Serving) -> Iterator[_Spike]:
    """Stretches in which a thread stayed in one function, and ran no operator."""
    line, work = Places().line, rank.host.take(rank.host.having(*WORK))
    by_track: dict[int, list[Sample]] = defaultdict(list)
    for sample, _ in serving.working:
        by_track[sample.track].append(sample)
    idle = call_sites.sample_times([sample for sample, _ in serving.idle])
    calls = rows_by(work.track)
    for track, samples in by_track.items():
        if samples[-1].time - samples[0].time < _MIN_NS:
            continue
        times = call_sites.sample_times(samples)
        own = work.take(calls.get(track, slice(0)))
        running = own.time(own.duration > 0)
        apart = (np.diff(times) > _MAX_GAP_ROUNDS * serving.spacing) | (
            np.diff(np.searchsorted(idle, times)) > 0
        )
        stretch = np.append(0, np.cumsum(apart | (running.within(times[:-1], times[1:]) > 0)))
        lines = [line(sample.stack) or sample.stack[-1] for sample in samples]
        keys = ((stretch[at], function_of(lines[at])) for at in range(len(samples)))
        for _, group in groupby(enumerate(keys), lambda pair: pair[1]):
            run = [at for at, _ in group]
            seen, stack = int(times[run[-1]] - times[run[0]]), samples[run[0]].stack
            # Where operators were not recorded, samples in the model may be of many requests.
            if seen >= _MIN_NS and len(run) > _MIN_SAMPLES and not places.calls_module(stack):
                length = min(seen + serving.spacing, _gap_around(running, times[run[0]]))
                in_loop = places.has_file(stack, EVENT_LOOP)
                yield _Spike(times[run[0]], length, [lines[at] for at in run], in_loop)


def _gap_around(running: Intervals, time: int) -> float:
    at = int(np.searchsorted(running.start, time))
    return float(running.start[at] - running.end[at - 1]) if 0 < at < len(running) else np.inf
