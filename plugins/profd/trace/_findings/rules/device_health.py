"""The device itself is slow, by what the daemon has read of its health."""

from __future__ import annotations

from collections.abc import Iterator

from profd._diagnosis import devices
from profd.model._text import plural
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import State, total
from profd.trace._findings.rule import Claim, Need, Tier, rule


@rule("the device's clock", Tier.MODEL, Need.IDLE_TIME)
def throttled_device(account: Account) -> Iterator[Claim]:
    """Every rank waits for the slowest device, and events cannot tell that wait from work."""
    ranks = [account.rank, *(account.peers if account.rank.by_events else ())]
    rank = min(ranks, key=lambda each: each.facts.health.get(devices.CLOCK, 1))
    health = rank.facts.health
    if not (how := devices.throttling(health)):
        return
    work = total(
        each
        for each in account.slices
        if each.state is State.BUSY or not (each.on_host or each.state is State.RANK)
    )
    advice = "Look at its clocks and limits with `nvidia-smi -q -d PERFORMANCE,CLOCK,POWER`."
    if health.get(devices.HEAT):
        advice = "Have its cooling checked, or move the job to another GPU."
    others = int(health.get(devices.OTHERS, 0))
    yield Claim(
        saves=work * (1 - health[devices.CLOCK] / devices.USUAL_CLOCK),
        cause="throttled-device",
        kind="compute-bound",
        rank=rank.rank.number if account.peers else None,
        headline=f"The GPU{f' of {rank.label}' if account.peers else ''} {how}.",
        advice=advice,
        evidence=[f"It is shared with {plural(others, 'other program')}."] if others else [],
        on_machine=True,
    )
