"""Works out how much of a side's step went to waiting for cores that other processes had.

The kernel counts the training thread's wait exactly, but not what that cost the step. So there is
a likely figure, and bounds on it.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from profd.trace._analysis.facts import Usage
from profd.trace._analysis.pace import Pace
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._analysis.thresholds import LARGE_OPERATOR_NS
from profd.trace._diff.means import Floats

_TICK_S = 0.01
"""The kernel counts idle time in hundredths of a second."""
_AGENTS_CORES = 0.05
"""What profd's own threads use in a capture."""
_MIN_COVERED = 0.7
_MOST = 0.98
"""Some of any step is the job's."""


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
    doubt: float = 0.0
    """What `likely` may be off by, for reasons that need not hold on the other side."""
    foreign: float = 0.0
    """No share, but how many of the job's cores other processes kept busy."""

    @property
    def running(self) -> float:
        """Of the job's own part of the step, the share that depends on the speed of its cores."""
        return max(min(self.awake, self.exposed) - self.likely, 0) / (1 - self.likely)


def measure(chosen: Sequence[RankTime], every: Sequence[RankTime], first: int) -> Load | None:
    """Of the steps from `first` on. None unless the job's agent has noted what it got."""
    loads = {rank: _of_rank(rank, every, first) for rank in every if _is_noted(rank.facts.usage)}
    if not (own := [loads[rank] for rank in chosen if rank in loads]):
        return None
    load = Load(*map(fmean, zip(*own, strict=True)))
    # All wait for a rank that has no core.
    worst = max(each.most for each in loads.values())
    return load._replace(most=max(load.most, min(worst, load.likely + load.slack)))


def unknown(ranks: Sequence[RankTime]) -> Load:
    return Load(exposed=1 - fmean(map(_device_share, ranks)))


def own_shares(rank: RankTime, load: Load, lengths_ms: Floats, first: int) -> Floats:
    """The job's share of each of these steps, which end with the rank's own.

    The waits went where the thread was off its core. `load` is of the steps from `first` on.
    """
    off = _off_core(rank, lengths_ms * 1e6)
    if off is None:
        return np.ones(len(lengths_ms))
    usual = max(float(np.average(off[first:], weights=lengths_ms[first:] + 1e-9)), 1e-9)
    return np.maximum(1 - off * min(load.likely, load.exposed) / usual, 1 - _MOST)


def _is_noted(usage: Usage) -> bool:
    return usage.seconds >= _TICK_S and usage.running_s > 0 and usage.cores > 0


def _of_rank(rank: RankTime, every: Sequence[RankTime], first: int) -> Load:
    usage, busy = rank.facts.usage, _device_share(rank)
    running, used = usage.rate(usage.running_s), _used_by_job(rank, every)
    idle = usage.rate(usage.idle_s)
    occupied = max(usage.cores - idle, used, 1e-9)
    foreign = occupied - used
    # A hypervisor takes its time from whichever thread is running.
    stolen = running * min(usage.rate(usage.stolen_s) / occupied, 1)
    queued = usage.rate(usage.runnable_s) + stolen
    helpers = max(used - running, 0) * max(queued / max(running, 1e-9), 1)
    threads = max(running + queued, 1)  # those of a pool add up to more
    running, queued = running / threads, queued / threads
    # A quota is used up by the job itself.
    waiting = max(queued - usage.rate(usage.throttled_s) / usage.cores, 0)
    # With the others gone the job would have their time, and no more. It owes the rest to itself.
    likely = min(waiting, foreign / occupied, _MOST)
    spinning = running * _spinning_share(rank)  # any other wait for a helper is off the core
    stalled = 1 - running + spinning
    # Nor can the job have done its work in less time than all its cores need for it.
    needed = 0 if spinning else used / usage.cores
    helpers = max(helpers, spinning) * max(1 - idle, 0)  # none waits while a core is idle
    most = max(
        min(waiting + helpers, foreign + _TICK_S / usage.seconds, stalled, 1 - needed, _MOST),
        likely,
    )

    # The counters cover more time than the steps, in which the load may have been another.
    doubt, shift = _other_span(rank, likely), 0.0
    if (off := _off_core(rank, rank.lengths.astype(np.float64))) is not None:
        machines = min(likely / max(1 - running, 1e-9), 1)
        lengths = rank.lengths[first:] if first < len(off) else rank.lengths
        in_steps = float(np.average(off[-len(lengths) :], weights=lengths + 1))
        shift = min(machines * in_steps, _MOST) - likely
        doubt = (doubt - shift) * (1 - machines)
    # Chance decides how the scheduler shares the cores out among the job's threads and others'.
    doubt = max(doubt, min(most - likely, spinning + (waiting - likely) / 2), key=abs)
    awake = running + queued
    slack = 1 if rank.is_blind else max(1 - awake, busy)
    likely += shift
    most, doubt = min(most + shift, _MOST), min(max(doubt, -likely), _MOST - likely)
    return Load(max(awake, likely), 1 - busy, slack, likely, most, doubt, foreign)


def _device_share(rank: RankTime) -> float:
    if rank.by_events:  # they may not cover all the steps
        return rank.by_events.busy.total / max(sum(each.total for each in rank.by_events), 1)
    return min(int(rank.per_step(rank.device_busy).sum()) / rank.total, 1)


def _spinning_share(rank: RankTime) -> float:
    """The most of its running time in which it can have spun for one of OpenMP's threads.

    That takes an operator large enough to be shared, and other threads that ran about as much.
    """
    usage = rank.facts.usage
    others = usage.rate(usage.user_s + usage.system_s - usage.running_s) - _AGENTS_CORES
    if rank.facts.threads == 1 or others <= 0:
        return 0
    in_use = min(4 * others / max(usage.rate(usage.running_s), 1e-9), 1)
    if not rank.has_operators.any():
        return in_use
    calls = rank.host
    large = calls.time(calls.having(Role.OPERATOR) & (calls.self_time >= LARGE_OPERATOR_NS))
    return in_use * (large & rank.recorded).total / max(rank.recorded.total, 1)


def _off_core(rank: RankTime, lengths: Floats) -> Floats | None:
    """The share of each of these steps in which the training thread did not run."""
    curve = rank.facts.cpu_curve
    if rank.has_pool or not (rank.numbers and 1 < len(curve.at_us) == len(curve.ran_us)):
        return None
    # Small numbers, since a float cannot hold a Unix time in nanoseconds.
    at = (np.array(curve.at_us) - int(rank.paced_steps.end[-1]) // 1000) * 1e3
    if (np.diff(at) <= 0).any() or (np.diff(curve.ran_us) < 0).any():
        return None
    edges = np.clip(np.append(0, np.cumsum(lengths)) - lengths.sum(), at[0], at[-1])
    covered, ran = np.diff(edges), np.diff(np.interp(edges, at, np.array(curve.ran_us) * 1e3))
    if covered.sum() < _MIN_COVERED * rank.total:
        return None
    usual = ran.sum() / covered.sum()
    running: Floats = (ran + usual * (lengths - covered)) / np.maximum(lengths, 1)
    return np.clip(1 - running, 0, 1)


def _other_span(rank: RankTime, likely: float) -> float:
    """If the steps were slower than the others in the counters' time, the load may be why."""
    span = rank.facts.usage.seconds * 1e9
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
