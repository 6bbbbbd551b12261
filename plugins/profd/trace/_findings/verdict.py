"""Weighs the possible causes, and gives the verdict. docs/slow.md states the rules."""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace

from profd.model.summary import PHASE_TITLES, Verdict
from profd.trace._analysis.phases import MIN_STEPS
from profd.trace._analysis.rank import RankTime
from profd.trace._findings import communication, garbage_collection, host_code, input_wait
from profd.trace._findings.cause import Cause
from profd.trace._findings.compute import on_host
from profd.trace._findings.straggler import straggler
from profd.trace._findings.unrecorded_steps import judge_with_unrecorded_steps
from profd.trace._findings.unseen_device import verdict_without_device, with_caveat
from profd.trace._findings.wording import how_to_record, per_step_text, share_text, time_text

CAUSES = (input_wait.CAUSE, garbage_collection.CAUSE, host_code.CAUSE, communication.CAUSE)
"""Of those that reach their `min_share`, the largest is blamed. The first wins a tie."""

# A device shows which of the host's time is lost, so a smaller loss is sure enough.
_MIN_SHARE_WITH_DEVICE = 0.1
# A stall counts as long only above this, which is more than a thread loses waiting for a core.
_MIN_LONG_STALL_NS = 25_000_000


def judge(ranks: list[RankTime]) -> Verdict:
    """A straggler comes first, then the largest stall, and then what the computing time goes to."""
    return with_caveat(judge_with_unrecorded_steps(ranks, _judge), ranks)


def _judge(ranks: list[RankTime]) -> Verdict:
    ranks = [rank for rank in ranks if rank.has_host or rank.device]
    if not ranks:
        return Verdict(
            headline="The trace holds no operator, scope or kernel.",
            advice="Record it again, while the job is taking steps.",
        )
    if verdict := straggler(ranks, CAUSES):
        return verdict
    if found := stalls(ranks):
        return found[0]
    # The rank that waits least for collectives is the one that sets the pace. One whose device is
    # not shown has unknown waits, so it is chosen only if all the others do wait.
    cause = communication.CAUSE
    rank = min(ranks, key=lambda r: cause.min_share if r.unseen_device else _share(r, cause))
    if rank.device:
        return Verdict()  # the device's own findings say more
    verdict = verdict_without_device(rank) if rank.unseen_device else on_host(rank)
    return _with_notes(verdict, rank, ranks)


def stalls(ranks: list[RankTime], scale: float = 1.0) -> list[Verdict]:
    """A verdict for each cause that is to blame, the largest first.

    `scale` is the share of the steps' time that counts, as start-up does not.
    """
    found = []
    for cause in CAUSES:
        shares = np.array([_share(rank, cause) for rank in ranks]) / scale
        index = shares.argmin() if cause.needs_every_rank else shares.argmax()
        if shares[index] < _min_share(rank := ranks[index], cause):
            continue
        if _recurs(rank, cause):
            verdict = cause.explain(rank)
            if cause.revise:
                verdict = cause.revise(ranks, verdict)
        else:
            verdict = _single_stall_verdict(rank, cause)
        # Name the rank only if it stands out from the others.
        if 2 * shares.min() <= shares[index]:
            verdict = replace(verdict, rank=rank.rank.number)
        found.append((shares[index], _with_notes(verdict, rank, ranks)))
    return [verdict for _, verdict in sorted(found, key=lambda pair: -pair[0])]


def _with_notes(verdict: Verdict, rank: RankTime, ranks: list[RankTime]) -> Verdict:
    evidence = list(verdict.evidence)
    if 4 * (cost := rank.profiler_cost()) >= rank.total:
        evidence.append(
            f"About {per_step_text(rank, cost)} is the profiler's own, and is not blamed."
        )
    if len(ranks) > 1:
        evidence.append(f"These figures are of {rank.label}.")
    return replace(verdict, evidence=tuple(evidence))


def _min_share(rank: RankTime, cause: Cause) -> float:
    return _MIN_SHARE_WITH_DEVICE if rank.device else cause.min_share


def _share(rank: RankTime, cause: Cause) -> float:
    """The share of the window that the rank lost to this cause, without the profiler's cost."""
    lost = cause.lost_time(rank)
    if not lost or not (_recurs(rank, cause) or _count_long_stalls(rank, cause)):
        return 0.0
    return max(lost.total - rank.profiler_cost(lost), 0) / max(rank.total - rank.profiler_cost(), 1)


def _recurs(rank: RankTime, cause: Cause) -> bool:
    """Whether the cause recurs. On a busy machine, a few steps lose a little time in any phase."""
    if len(rank.lengths) < (2 if rank.device else MIN_STEPS) or (
        cause.one_long_stall_counts and _count_long_stalls(rank, cause)
    ):
        return True
    share = _min_share(rank, cause)
    affected = int((rank.per_step(cause.lost_time(rank)) >= share * rank.lengths).sum())
    return affected >= max(len(rank.lengths) / 3, 2) or _count_long_stalls(rank, cause) > 1


def _count_long_stalls(rank: RankTime, cause: Cause) -> int:
    """The number of steps in which this cause took at least as long as the rest of a usual step."""
    times = rank.per_step(cause.lost_time(rank))
    return int((times >= max(float(np.median(rank.lengths - times)), _MIN_LONG_STALL_NS)).sum())


def _single_stall_verdict(rank: RankTime, cause: Cause) -> Verdict:
    """One slow step settles nothing: it may be a checkpoint that comes once an hour."""
    times = rank.per_step(cause.lost_time(rank))
    worst, title = int(times.argmax()), PHASE_TITLES[cause.phase]
    return Verdict(
        where=cause.explain(rank).where,
        headline=f"One step stalled in {title}, and the window is too short to say how often.",
        evidence=(
            f"Step {rank.numbers[worst]} lost {time_text(times[worst])} there.",
            f"Spread over the window, that is {share_text(rank, times[worst])}.",
        ),
        advice=f"{how_to_record(rank, 'longer')} to see whether it recurs.",
    )
