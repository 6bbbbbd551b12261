"""Memory that has been growing. It costs no time until it ends the job, so it ranks last."""

from __future__ import annotations

from collections.abc import Iterator

from profd._diagnosis.memory.growth import evident_growth
from profd.model._text import size
from profd.trace._analysis.account import Account
from profd.trace._findings.rule import Claim, Need, Tier, rule

_SUBJECTS = {
    "own_bytes": "The job's memory",
    "workers_bytes": "The loader workers' memory",
    "shared_bytes": "The job's shared memory",
    "device_bytes": "The job's device memory",
}


@rule("the growth of memory", Tier.JOB, Need.FACTS)
def memory_growth(account: Account) -> Iterator[Claim]:
    found = []
    for rank in (account.rank, *account.peers):
        curve = rank.facts.memory_curve
        for column, subject in _SUBJECTS.items():
            if growth := evident_growth(curve.age_s, curve.step, getattr(curve, column)):
                found.append((growth, subject, rank.rank))
    if not found:
        return
    growth, subject, whose = max(found, key=lambda each: each[0])
    each = (
        f", or {size(growth.bytes_per_s / growth.steps_per_s)} a step" if growth.steps_per_s else ""
    )
    yield Claim(
        cause="memory-growth",
        kind="unclear",
        headline=f"{subject} keeps growing.",
        advice=f"`profctl memory --pid {whose.pid or 'N'}` names what holds it, and when it will "
        "meet its limit.",
        saves=0,
        urgent=True,
        on_machine=True,
        rank=whose.number if account.peers else None,
        evidence=(
            f"It has gained {size(growth.bytes_per_s)} a second{each}, for the last "
            f"{growth.seconds:,.0f} s.",
            "That is a leak, unless a cache or a buffer is still filling.",
        ),
    )
