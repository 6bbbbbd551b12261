"""The device waits for data that lies on the host, or for arithmetic that is done there."""

from __future__ import annotations

from collections.abc import Iterator

from profd.trace._analysis.account import Account
from profd.trace._analysis.device import kernels
from profd.trace._analysis.slices import State, total
from profd.trace._analysis.thresholds import MOST
from profd.trace._findings.kernel_work import in_family, largest
from profd.trace._findings.rule import Claim, Need, Tier, rule


@rule("copies", Tier.PATTERN, Need.DEVICE)
def copies(account: Account) -> Iterator[Claim]:
    moved = in_family(account, kernels.HOST_COPY, account.select(State.MEMORY))
    if not moved:
        return
    back, pageable = (
        total(in_family(account, family, moved)) > MOST * total(moved)
        for family in (kernels.TO_HOST, kernels.PAGEABLE)
    )
    if back:
        headline = "The device waits while results are copied to the host."
        advice = (
            "Keep them on the device, or copy less, or less often. Otherwise copy into a pinned "
            "buffer with non_blocking=True, on a stream of its own."
        )
    elif pageable:
        headline = "The device waits for copies from pageable memory, which block the host too."
        advice = (
            "Pin the memory, with the DataLoader's pin_memory=True, and copy with "
            "non_blocking=True. Move what does not change to the device once."
        )
    else:
        headline = "The device waits for copies from the host."
        advice = (
            "Copy the next batch on a second stream while this one computes, with "
            "non_blocking=True. Or send less, such as bytes in place of floats."
        )
    yield Claim(
        slices=[*moved, *account.select(State.COPY, test=lambda each: each.exposed_ns)],
        removes=0.65 if pageable and not back else 0.8,
        cause="pageable-copies" if pageable else "blocking-copies",
        kind="input-bound",
        what="Copies with no kernel beside them, and their calls, take",
        headline=headline,
        advice=advice,
        evidence=[largest(account, moved)],
        exact=True,
    )


@rule("operators on the CPU", Tier.PATTERN, Need.IDLE_TIME)
def cpu_operators(account: Account) -> Iterator[Claim]:
    if slices := account.select(State.ARITHMETIC, State.MEMORY, test=lambda each: each.on_host):
        yield Claim(
            slices=slices,
            cause="cpu-operators",
            kind="host-code",
            what="The device idles during them for",
            headline="The device waits for operators that run on the CPU.",
            advice="Move the tensors that this operator works on to the device, or make them "
            "there. If it prepares data, do that in the DataLoader's workers.",
            evidence=[largest(account, slices)],
            exact=True,
        )
