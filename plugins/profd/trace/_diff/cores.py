"""Works out how much of a side's step went to waiting for cores that other processes had.

The kernel counts the training thread's wait exactly, but not what that cost the step. So there is
a likely figure, and bounds on it.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from profd.trace._analysis.facts import Usage
from profd.trace._analysis.pace import Pace
from profd.trace._analysis.rank import RankTime

_MIN_SECONDS = 0.05
"""The kernel counts idle time in hundredths of a second."""
_MOST = 0.98


class Load(NamedTuple):
    """Shares of the step. The defaults are for a trace that does not say."""

    awake: float = 1.0
    """The training thread ran, or waited for a core."""
    exposed: float = 1.0
    """The device was idle, or there is none. The host can have cost no more than this."""
    slack: float = 0.0
    """The thread waited for something else, and might only have done so for longer."""
    likely: float = 0.0
    """Other processes kept it from a core."""
    most: float = 0.0
    """The same, or they kept a thread, a worker or a rank that it waits for."""
    other_span: float = 0.0
    """What `likely` may be off by, since the counters cover more time than the steps."""
    is_known: bool = False


def measure(chosen: Sequence[RankTime], every: Sequence[RankTime]) -> Load:
    loads = {rank: _of_rank(rank, every) for rank in every}
    own = [loads[rank] for rank in chosen if loads[rank].is_known] or [loads[r] for r in chosen]
    *shares, is_known = zip(*own, strict=True)
    load = Load(*map(fmean, shares), is_known=all(is_known))  # type: ignore[arg-type,misc]
    # All wait for a rank that has no core.
    worst = max(each.most for each in loads.values())
    return load._replace(most=max(load.most, min(worst, load.likely + load.slack)))


def _of_rank(rank: RankTime, every: Sequence[RankTime]) -> Load:
    usage = rank.facts.usage
    busy = min(int(rank.per_step(rank.device_busy).sum()) / rank.total, 1)
    if rank.by_events:  # they may not cover all the steps
        busy = rank.by_events.busy.total / max(sum(each.total for each in rank.by_events), 1)
    if usage.seconds < _MIN_SECONDS or usage.running_s <= 0 or not usage.cores:
        return Load(exposed=1 - busy)
    running, used = usage.rate(usage.running_s), _used_by_job(rank, every)
    occupied = max(usage.cores - usage.rate(usage.idle_s), used, 1e-9)
    # A hypervisor takes its time from whichever thread is running.
    stolen = running * min(usage.rate(usage.stolen_s) / occupied, 1)
    wanted = max(running + usage.rate(usage.runnable_s) + stolen, 1e-9)
    awake = min(wanted, 1)  # a pool's threads add up to more
    # A quota is used up by the job itself.
    waiting = max(wanted - running - usage.rate(usage.throttled_s) / usage.cores, 0) * awake / wanted
    foreign = occupied - used
    # With the others gone the job would have their time, and no more. It owes the rest to itself.
    likely = min(waiting, foreign / occupied, _MOST)
    helpers = max(used - running, 0) * max(wanted / max(running, 1e-9) - 1, 1)
    crowded = max(1 - usage.rate(usage.idle_s), 0)
    # OpenMP's threads spin while one of them has no core. Any other wait is off the core.
    stalled = _MOST if rank.facts.threads != 1 else max(1 - running * awake / wanted, 0)
    most = max(min(waiting + helpers * crowded, foreign, stalled, _MOST), likely)
    slack = 1 if rank.is_blind else max(1 - awake, busy)
    return Load(awake, 1 - busy, slack, likely, most, _other_span(rank, usage, likely), True)


def _other_span(rank: RankTime, usage: Usage, likely: float) -> float:
    """If the steps were slower than the others in that time, the load may have been theirs."""
    span = usage.seconds * 1e9
    if span <= rank.total:
        return 0
    own = (1 - likely) * Pace(rank).mean_step(span) * len(rank.lengths) / rank.total
    lost, outside = likely * span / rank.total, span / rank.total - 1
    return min(max(1 - own, lost - outside, 0), lost, _MOST) - likely


def _used_by_job(rank: RankTime, every: Sequence[RankTime]) -> float:
    """How many of this rank's cores its own threads, its workers and the other ranks keep busy."""
    on_host = [each for each in every if each.rank.host == rank.rank.host]
    sharing = [each for each in on_host if _cores(each) == _cores(rank)]
    # Ranks that were not captured are taken to be like those that were.
    missing = max(rank.facts.local_ranks / len(on_host), 1)
    used = sum(map(_used_by_rank, sharing))
    usage = rank.facts.usage
    fits = used * missing <= usage.cores - usage.rate(usage.idle_s) + used / 2
    return used * missing if fits else used


def _cores(rank: RankTime) -> tuple[float, float]:
    return rank.facts.usage.first_core, rank.facts.usage.cores


def _used_by_rank(rank: RankTime) -> float:
    usage = rank.facts.usage
    if usage.children_s is None:
        children = rank.busy_workers * (1 - usage.unscheduled_share)
    else:
        children = usage.rate(usage.children_s)
    return usage.rate(usage.user_s + usage.system_s) + children
