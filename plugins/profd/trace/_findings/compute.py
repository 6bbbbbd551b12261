"""For a rank that nothing stalls: tells arithmetic from the overhead of calling operators."""

from __future__ import annotations

import numpy as np

from profd.model.summary import Verdict
from profd.trace._analysis import call_sites
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.operators import LARGE_OPERATOR_NS, is_compiled, usually_slow
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._findings.wording import (
    count_text,
    how_to_record,
    per_step_text,
    share_text,
    short_name,
    time_text,
)

_DOMINANT_SHARE = 0.5
_MIN_CALLER_SAMPLES = 5


def _less_arithmetic(rank: RankTime) -> str:
    if rank.is_etdump:
        return (
            "To go faster, quantize the model, or lower more of it to a delegate that suits the "
            "hardware."
        )
    ways = ["lower precision with torch.autocast"] * (not rank.facts.low_precision)
    ways += ["torch.compile"] * (not is_compiled(rank))
    listed = ", ".join([*ways, "or faster hardware"] if ways else ["use faster hardware"])
    return f"To go faster, do less arithmetic or do it faster: {listed}."


def fewer_calls(rank: RankTime) -> str:
    if rank.is_etdump:
        return "Lower more of the model to a delegate, which runs many operators in one call"
    ways = ["use a larger batch", "replace Python loops with tensor operations"]
    optimizers = rank.facts.optimizers
    if not optimizers or any(each.can_fuse and not each.fused for each in optimizers):
        ways.append("give the optimizer fused=True")
    ways += ["use torch.compile"] * (not is_compiled(rank))
    return f"Do more in each operator: {', '.join(ways[:-1])}, or {ways[-1]}"


def on_host(rank: RankTime) -> Verdict:
    """The verdict for a rank that has no device."""
    calls = rank.host.take(
        rank.host.having(Role.OPERATOR, Role.BACKWARD) & rank.on_training_threads
    )
    calls = calls.take(Intervals.of(*rank.steps).find(calls.start) >= 0)
    if not len(calls):
        return Verdict(
            headline="No operators were recorded, so most of the step is unexplained.",
            evidence=(f"{share_text(rank, rank.phases['other_ms'].total)} is unaccounted for.",),
            advice=f"{how_to_record(rank, 'operators')}.",
        )
    slow = calls.self_time >= LARGE_OPERATOR_NS
    large = calls.take(usually_slow(rank, calls, slow))
    arithmetic = int(large.self_time.sum())
    working = rank.training_time
    overhead: float = max((working - rank.random_gaps).total - int(calls.self_time[slow].sum()), 0)
    if rank.normal_step is not None:
        # Recording adds overhead to each call, but does not slow the arithmetic.
        overhead = min(overhead, max(rank.normal_step * len(rank.lengths) - arithmetic, 0))
    if 2 * max(working.total, arithmetic) < rank.total - rank.profiler_cost(
        rank.phases["other_ms"]
    ):
        wanted = "lighter" if len(rank.python_rows) else "longer"
        return Verdict(
            headline="No single cause stands out.",
            evidence=(
                f"Forward, backward and the optimizer take {share_text(rank, working.total)}.",
            ),
            advice=f"{how_to_record(rank, wanted)} to settle it.",
        )
    if arithmetic >= overhead:
        name, spent = rank.longest(large, large.self_time)
        dominant = spent >= _DOMINANT_SHARE * rank.total
        advice = _less_arithmetic(rank)
        if rank.rank.options and not (rank.rank.options.flops or rank.rank.options.shapes):
            advice += f" {how_to_record(rank, 'flops')} to see the rates."
        threads = len(np.unique(large.track))
        added_up = f", added up over {threads:,} threads" if threads > 1 else ""
        return Verdict(
            kind="compute-bound",
            where=_caller(rank, large, large.time(large.self_time > 0)) if dominant else None,
            headline="Nothing holds the job up: its time goes to arithmetic.",
            evidence=(
                f"Large operators take {share_text(rank, arithmetic)}{added_up}.",
                f"The largest is {short_name(name)}, at {per_step_text(rank, spent)}.",
            ),
            advice=advice,
        )
    return Verdict(
        kind="overhead-bound",
        where=_caller(rank, calls, working),
        headline="The operators are so small that calling them costs more than their arithmetic.",
        evidence=(
            f"{count_text(rank, len(calls), 'operators')}, with a median of "
            f"{time_text(float(np.median(calls.duration)))}.",
            f"Those of {time_text(LARGE_OPERATOR_NS)} or more take only "
            f"{share_text(rank, arithmetic)}.",
        ),
        advice=f"{fewer_calls(rank)}.",
    )


def _caller(rank: RankTime, calls: Calls, during: Intervals) -> str | None:
    """The function of the forward pass that holds most of the samples in this time, if any."""
    samples = rank.samples_at_work(calls)
    times = call_sites.sample_times(samples)
    inside = np.flatnonzero(during.find(times) >= 0)
    forward = inside[rank.phases["forward_ms"].find(times[inside]) >= 0]
    sites = call_sites.by_count([samples[at] for at in forward])
    if sites and sites[0].total >= max(_DOMINANT_SHARE * len(inside), _MIN_CALLER_SAMPLES):
        return str(sites[0])
    return None
