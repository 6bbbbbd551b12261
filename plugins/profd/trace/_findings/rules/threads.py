"""Another thread of the process holds the job up."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from profd._diagnosis import places
from profd._diagnosis.frames import line_label
from profd._diagnosis.places import Places, function_of, heaviest_line
from profd.trace._analysis.account import Account
from profd.trace._analysis.host_slices import calls_on
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.operators import LAYERS
from profd.trace._analysis.slices import Slice, Stack, State, heaviest, times_of, total
from profd.trace._analysis.thresholds import MOST
from profd.trace._findings.rule import Claim, Need, Tier, Wording, rule
from profd.trace._findings.wording import name_of
from profd.trace._model import Frame
from profd.trace._queries import sample_times

_QUEUE = re.compile(r"/queues?\.py$")
_SAME_ROUND_NS = 2_000_000


class _Other(NamedTuple):
    """What another thread was doing while the training thread waited."""

    place: Frame
    name: str
    track: int
    share: float
    blocked: bool


@rule("other threads and the GIL", Tier.MECHANISM, Need.STATES)
def gil(account: Account) -> Iterator[Claim]:
    waits = account.select(State.GIL)
    if holder := _busiest_other(account, waits, holding_gil=True):
        yield Claim(
            slices=waits,
            removes=1.0,
            cause="gil",
            kind="host-code",
            what="Waiting for the GIL takes",
            headline="Another thread hogs the GIL, so each torch call ends in a wait for it.",
            advice=f"Move {name_of(holder.place)} to another process, or have it wait on an event "
            "or sleep instead of running Python all the time.",
            place=holder.place,
            evidence=[f'Thread "{holder.name}" holds it in {holder.share:.0%} of that time.'],
        )


@rule("other threads and the GIL", Tier.MECHANISM, Need.STACKS)
def other_thread(account: Account) -> Iterator[Claim]:
    by_line = defaultdict(list)
    for each in account.select(State.THREAD):
        by_line[account.places.line(each.stack)].append(each)
    for line, waits in by_line.items():
        if line and (other := _busiest_other(account, waits)):
            function = name_of(other.place)
            asleep = ", asleep or waiting for I/O" if other.blocked else ""
            evidence = [
                f"It waits at {line_label(line)}.",
                f'In {other.share:.0%} of that time, thread "{other.name}" is in '
                f"{function}{asleep}.",
            ]
            wording = _wording(account, waits, other)
            what = "Waiting for another thread takes"
            yield wording.claim(
                function, slices=waits, what=what, place=other.place, evidence=evidence
            )


def _wording(account: Account, waits: list[Slice], other: _Other) -> Wording:
    calls = calls_on(account.rank, other.track)
    operator, _ = account.rank.longest(calls, calls.self_time)
    if (calls.time().find(times_of(waits)) >= 0).mean() >= 0.3 and LAYERS.match(operator):
        return Wording(
            "heavy-operator",
            "compute-bound",
            0.5,
            "The time goes to the arithmetic of {}, on another thread.",
            "Do less arithmetic in {}, or let the step go on while it runs.",
        )
    if total(each for each in waits if _gets_from_queue(each.stack)) > MOST * total(waits):
        more = (
            "Run several of these threads" if other.blocked else "Use DataLoader worker processes"
        )
        return Wording(
            "slow-prefetch",
            "input-bound",
            0.9,
            "A producer thread cannot keep its queue filled.",
            more + " to prefetch in parallel, or make {} faster.",
        )
    return Wording(
        "waits-for-thread",
        "host-code",
        0.9,
        "The training thread waits for another thread, which runs {}.",
        "Do not wait for {} in every step: collect its result later, hold a shared lock only "
        "briefly, or make it faster.",
    )


def _gets_from_queue(stack: Stack) -> bool:
    return any(frame.function.endswith("get") and _QUEUE.search(frame.file) for frame in stack)


def _busiest_other(
    account: Account, waits: list[Slice], holding_gil: bool = False
) -> _Other | None:
    if account.share(waits) < account.significant:
        return None
    rank, lines, times = account.rank, Places(), times_of(waits)
    rounds = Intervals.of(times - _SAME_ROUND_NS, times + _SAME_ROUND_NS)
    meanwhile = rounds.find(sample_times(rank.all_samples)).tolist()
    busy = [
        (line, state, sample.track, at)
        for sample, state, at in zip(rank.all_samples, rank.sample_states, meanwhile, strict=True)
        if at >= 0 and sample.track != rank.thread and not rank.in_other_process[sample.track]
        if (state == "python" if holding_gil else not places.is_waiting(sample.stack))
        if (line := lines.line(sample.stack))
    ]
    # A thread that only sleeps, as a monitor does, must not outvote one that works.
    place = heaviest_line([(line, 1.0 if state else 0.5) for line, state, _, _ in busy])
    there = [each for each in busy if place and function_of(each[0]) == function_of(place)]
    if place is None or (track := heaviest((each[2], 1) for each in there)) is None:
        return None
    share = len({each[3] for each in there}) / len(rounds)
    blocked = sum(not each[1] for each in there) > MOST * len(there)
    return _Other(place, rank.trace.tracks[track].name, track, share, blocked)
