"""The host waits for the device, which then idles until the host has caught up."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress

import numpy as np

from profd._diagnosis import libraries
from profd.trace._analysis.account import Account
from profd.trace._analysis.device.launches import calls_around
from profd.trace._analysis.intervals import EMPTY, Intervals
from profd.trace._analysis.slices import ON_CORE, Slice, State, times_of
from profd.trace._findings import known_costs
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import count_text, time_text
from profd.trace._model import Ints

_CALLED_AS = {
    "aten::_local_scalar_dense": ".item()",
    "aten::copy_": "a copy, as by .cpu() or .to()",
}
_HIDEABLE = (*ON_CORE, State.GAP, State.INPUT)
_PROFILER_SHARE = 1 / 3
"""Of the time of small operators under Kineto. Behind a busy device it cannot be measured."""


@rule("synchronisations", Tier.FUNCTION, Need.IDLE_TIME)
def synchronisation(account: Account) -> Iterator[Claim]:
    rank = account.rank
    calls = account.syncs.take(rank.steps.holding(account.syncs.start) >= 0)
    waits = account.select(State.DEVICE, test=lambda each: each.stack)
    waits = list(compress(waits, calls.time().find(times_of(waits)) >= 0))
    blocked, callers, wraps = calls.time(), calls.callee, bool(rank.numbers)
    if rank.by_events:
        waits, blocked = _sampled_waits(account, waits, blocked)
    elif rank.device and len(calls):
        operators = rank.device.operators
        inside = calls_around(operators, calls.track, calls.start)
        # A bare wait that only ends the trace is the profiler's own, or a benchmark's.
        wraps &= inside[-1] >= 0 or len(calls) > 1 < len(rank.numbers)
        callers = np.where(inside >= 0, np.append(operators.callee, 0)[inside], calls.callee)
    if not blocked:
        return
    name, evidence = "synchronize()", []
    if len(calls):
        name = rank.callees[np.bincount(callers, calls.duration).argmax()].name
        waited = time_text(account.per_step(calls.time().total))
        evidence.append(f"{count_text(account, len(calls), 'waits')} for the device, of {waited}.")
    idle = [each for each in account.select(State.DEVICE) if each.exposed_ns]
    yield Claim(
        slices=[*idle, *_exposed_in(account, _idle_after(account, blocked, wraps))],
        removes=0.97,
        cause="synchronisation",
        kind="overhead-bound",
        what="Without those waits, the device need not idle for",
        headline=f"The host waits for the device in {_CALLED_AS.get(name, name)}, and the device "
        "then idles until the host has caught up.",
        advice=known_costs.KEEP_ON_DEVICE,
        place=account.places.heaviest((each.stack, each.ns) for each in waits),
        evidence=evidence,
        exact=True,
    )


def _sampled_waits(
    account: Account, waits: list[Slice], blocked: Intervals
) -> tuple[list[Slice], Intervals]:
    """Most past steps lack operators, and synchronize() is none. Their samples show the waits."""
    stacks, busy = {each.sampled_stack for each in waits}, account.rank.device_busy
    sampled = account.select(
        test=lambda s: (
            not s.exposed_ns
            and (
                s.sampled_stack in stacks
                or libraries.shows(s.sampled_stack, libraries.SYNCHRONIZES)
            )
        )
    )
    holding = np.isin(np.arange(len(busy)), busy.find(times_of(sampled)))
    return [*{*waits, *sampled}], blocked | busy.take(holding)


@rule("allocations", Tier.MECHANISM, Need.DEVICE)
def allocator(account: Account) -> Iterator[Claim]:
    """cudaFree waits for the device, so it also costs the idle time that follows it."""
    if account.runtime is None or not len(calls := account.runtime.allocations):
        return
    own = account.select(State.ALLOCATOR)
    after = _exposed_in(account, _idle_after(account, calls.time(), False))
    after = [each for each in after if each.state is State.CALLS]
    name, spent = account.rank.longest(calls, calls.duration)
    yield Claim(
        slices=[*own, *after],
        cause="allocator",
        kind="overhead-bound",
        what="The device idles in or just after such calls for",
        headline="The job keeps asking the driver for memory, and the device idles meanwhile.",
        advice="Take any empty_cache() out of the loop. If there is none, memory is nearly full or "
        "shapes vary: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, pad to a few sizes, or "
        "use a smaller batch. Allocate pinned buffers once.",
        place=account.places.heaviest((each.stack, each.ns) for each in own),
        evidence=[
            f"{count_text(account, len(calls), 'of them')}.",
            f"{name} takes {time_text(spent / len(account.rank.lengths))}.",
        ],
        exact=True,
    )


def _idle_after(account: Account, blocked: Intervals, wraps: bool) -> Intervals:
    """Without a wait, the host would be ahead by its length. That would hide as much idle time."""
    rank, window = account.rank, account.rank.paced_steps
    idle = rank.starved - account.parts.get(State.DEVICE, EMPTY) - blocked
    if not (blocked and idle):
        return EMPTY
    lead = rank.device_busy.within(blocked.start, blocked.end)
    if rank.device:  # the host would have come to each wait sooner without the profiler
        calls = account.parts.get(State.CALLS, EMPTY) & rank.device_busy
        since = np.append(min(window.start[0], blocked.start[0]), blocked.end[:-1])
        lead += (calls.within(since, blocked.start) * _PROFILER_SHARE).astype(np.int64)
    start, end = blocked.end, np.append(blocked.start[1:], max(window.end[-1], blocked.end[-1]))
    hidden = idle.within(start, end)
    if wraps:  # steps repeat, so the window's start follows its last wait
        unused = max(_carried(lead, hidden)[-1] - hidden[-1], 0)
        lead, end = np.append(unused, lead), np.append(blocked.start[0], end)
        start = np.append(min(window.start[0], blocked.start[0]), start)
        hidden = idle.within(start, end)
    return Intervals.of(start, np.minimum(idle.reach(start, _carried(lead, hidden)), end))


def _exposed_in(account: Account, time: Intervals) -> list[Slice]:
    slices = account.select(*_HIDEABLE, test=lambda each: each.on_host and each.exposed_ns)
    own, alike = (time.find(at) >= 0 for at in (times_of(slices), account.as_recorded(slices)))
    return list(compress(slices, own | alike))


def _carried(lead: Ints, idle: Ints) -> Ints:
    """The host's lead after each wait, with what the idle time since has left of earlier leads."""
    balance = np.append(0, np.cumsum(lead - idle)[:-1])
    carried: Ints = lead + balance - np.minimum.accumulate(balance)
    return carried
