"""Every rank waits for collectives. `straggler.py` covers waiting for one late rank."""

from __future__ import annotations

import re

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from profd.model.summary import Verdict
from profd.trace._analysis.device.kernels import plain_name
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.phases import MIN_STEPS
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._findings.cause import Cause, not_hidden_by_device
from profd.trace._findings.wording import (
    how_to_record,
    per_step_text,
    share_text,
    short_name,
    time_text,
)
from profd.trace._queries import distributed_info

_EXCHANGE = re.compile(r"SendRecv|all_?to_?all|dispatch|combine", re.IGNORECASE)


def _lost_time(rank: RankTime) -> Intervals:
    if rank.device and rank.device.comm:
        return rank.device.exposed & rank.device.window
    if rank.unseen_device:
        # The call of a device's collective only queues it, so only the host's own are waits.
        return rank.phases["communication_ms"] & rank.host.time(rank.host.having(Role.COLLECTIVE))
    return not_hidden_by_device(rank, rank.phases["communication_ms"])


def _explain(rank: RankTime) -> Verdict:
    if rank.device and rank.device.comm:
        device = rank.device
        calls = device.calls.take(device.calls.having(Role.COMM_KERNEL))
        calls = calls.take(device.window.within(calls.start, calls.start + calls.duration) > 0)
        exposed = share_text(rank, _lost_time(rank).total)
        evidence = [
            f"Collectives run with no compute beside them for {exposed}.",
            f"Compute overlaps {1 - device.exposed.total / device.comm.total:.0%} of their time.",
        ]
    else:
        calls = rank.host.take(rank.host.having(Role.COLLECTIVE, Role.COMM_CALL))
        waited = rank.phases["communication_ms"].total
        evidence = [f"Waiting for collectives takes {share_text(rank, waited)}."]
    name, spent = rank.longest(calls, calls.self_time)
    name = short_name(plain_name(name))
    evidence.append(f"The largest is {name}, at {per_step_text(rank, spent)}.")
    advice = _less_communication(rank, name)
    world = distributed_info(rank.rank.metadata).get("world_size")
    if len(rank.trace.ranks) < (world if isinstance(world, int) else 2):
        advice = f"{how_to_record(rank, 'ranks')} first: a straggler would look the same. {advice}"
    return Verdict(
        kind="communication-bound",
        headline="The job waits for communication.",
        evidence=tuple(evidence),
        advice=advice,
    )


def _less_communication(rank: RankTime, largest: str) -> str:
    if rank.device and _EXCHANGE.search(largest):
        return (
            "These exchange activations. Overlap them with compute, as by starting the next "
            "batch's early, balance the shards, or send 16 bits. Check the link between ranks."
        )
    if rank.device and not rank.host.having(Role.BACKWARD, Role.OPTIMIZER).any():
        return (
            "Overlap them with compute, or split the model over fewer devices. Check the link "
            "between ranks."
        )
    return (
        "Communicate less for each sample: use a larger batch, accumulate gradients under "
        "no_sync(), or compress them with a DDP communication hook. Check the link between ranks."
    )


def _revise_if_taking_turns(ranks: list[RankTime], verdict: Verdict) -> Verdict:
    """Change the verdict if the ranks mostly wait for each other, with no rank always last."""
    if not (ranks := peers(ranks)):
        return verdict
    waits, _ = wait_times(ranks)
    least, usual = float(waits.min(axis=0).mean()), float(waits.mean(axis=1).min())
    if 2 * least >= usual:
        return verdict
    return replace(
        verdict,
        headline="The ranks take turns at keeping each other waiting.",
        evidence=(*verdict.evidence, f"The last rank of each step waits only {time_text(least)}."),
        advice="Even out the steps: give ranks batches of like size, have them log and collect "
        "garbage in the same steps, and give each cores of its own.",
    )


def peers(ranks: list[RankTime]) -> list[RankTime]:
    """The ranks that wait in collectives, or none if they cannot have waited for each other."""
    ranks = [rank for rank in ranks if _lost_time(rank)]
    numbers = [rank.rank.number for rank in ranks if rank.rank.number is not None]
    # Two files of one rank are two runs, which never waited for each other.
    return ranks if len(ranks) > 1 and len(set(numbers)) == len(numbers) else []


def wait_times(ranks: list[RankTime]) -> tuple[NDArray[np.float64], bool]:
    """Time in collectives, with a row for each rank, and whether the columns are common steps.

    If the ranks have too few steps in common, there is one column: each rank's mean.
    """
    waits = [rank.per_step(_lost_time(rank)) for rank in ranks]
    common = sorted(set.intersection(*(set(rank.numbers) for rank in ranks)))
    if len(common) < min(MIN_STEPS, *(len(own) for own in waits)):
        return np.array([[own.mean()] for own in waits]), False
    by_number = [dict(zip(r.numbers, w, strict=True)) for r, w in zip(ranks, waits, strict=True)]
    return np.array([[own[number] for number in common] for own in by_number], np.float64), True


CAUSE = Cause(
    phase="communication_ms",
    min_share=0.25,
    lost_time=_lost_time,
    explain=_explain,
    # Only the time that every rank waits is the collectives' own cost.
    needs_every_rank=True,
    revise=_revise_if_taking_turns,
)
