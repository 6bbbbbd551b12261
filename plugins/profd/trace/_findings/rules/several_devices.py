"""One process uses several devices, and they take turns. The account has when any of them works."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profd.trace._analysis.account import Account
from profd.trace._analysis.thresholds import MOST
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import share_text


@rule("balance between devices", Tier.JOB, Need.DEVICE)
def devices_take_turns(account: Account) -> Iterator[Claim]:
    rank, device = account.rank, account.rank.device
    if device is None:
        return
    # Kineto makes a process of each device.
    owners = np.array([str(track.pid) for track in rank.trace.tracks])[device.calls.track]
    whole = (device.busy & device.window).total
    busy = [(device.calls.time(owners == each) & device.window).total for each in np.unique(owners)]
    busy = [time for time in busy if time >= account.significant * whole > 0]
    if len(busy) < 2 or sum(busy) > (1 + MOST * (len(busy) - 1)) * whole:
        return
    steps, mean = len(rank.lengths), sum(busy) / len(busy)
    yield Claim(
        cause="devices-take-turns",
        kind="compute-bound",
        headline=f"The process uses {len(busy)} devices, and they mostly take turns.",
        advice="If the model fits on one device, run one process for each, with DDP. If not, split "
        "each batch into micro-batches, as torch.distributed.pipelining does, or use FSDP.",
        slices=[each for each in account.slices if not each.on_host],
        saves=0.7 * (whole - mean) / steps,
        evidence=[
            f"One or more of them work for {share_text(account, whole / steps)}, and each for only "
            f"{share_text(account, mean / steps)} on average."
        ],
    )
