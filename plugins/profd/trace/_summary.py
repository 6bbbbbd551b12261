"""Builds the `Summary` of a trace: its figures and its verdict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from profd.model.summary import Hotspot, Memory, Op, Phases, RankSummary, Shape, StepTime, Summary
from profd.trace._analysis.account import Account
from profd.trace._analysis.calls import Callee, Calls, read_calls
from profd.trace._analysis.device.summary import device_summary
from profd.trace._analysis.device.unknown import describe, unknown_spans
from profd.trace._analysis.layers import layers
from profd.trace._analysis.lines import host_code, with_stacks
from profd.trace._analysis.memory import peak_memory
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.ranks import active_ranks, rank_times, unfinished_steps
from profd.trace._analysis.rates.collectives import collectives
from profd.trace._analysis.rates.peaks import Peak, given_peak
from profd.trace._analysis.rates.shapes import Shapes
from profd.trace._analysis.roles import OP_KINDS, Role
from profd.trace._findings import caveats
from profd.trace._findings.answer import Accounts, answer
from profd.trace._findings.failures import UNJUDGED, Failures
from profd.trace._model import Trace, loaded, printable

_MAX_HOTSPOTS = 200
_MAX_HOTSPOT_RANKS = 16


def summarize(
    trace: Trace, *, peak_flops_per_s: float | None = None, peak_bytes_per_s: float | None = None
) -> Summary:
    """Why the job is slow, and where its time goes. Given peaks replace the published ones."""
    return analyse(loaded(trace), given_peak(peak_flops_per_s, peak_bytes_per_s))[0]


def analyse(
    trace: Trace, peak: Peak | None = None, failures: Failures | None = None
) -> tuple[Summary, list[RankTime]]:
    """The summary, and the measurements behind it."""
    failures, peak = failures or Failures(), peak or given_peak(None, None)
    bare = Summary(verdict=UNJUDGED, warnings=tuple(map(printable, trace.warnings)))
    unmeasured: tuple[Summary, list[RankTime]] = bare, []
    summary, ranks = failures.attempt(
        "the summary", lambda: _measure(trace, peak, failures), unmeasured
    )
    # Whoever stores it would fail on a value that JSON cannot carry, such as a NaN.
    summary = failures.attempt("the summary", lambda: _storable(summary), bare)
    return replace(summary, warnings=(*summary.warnings, *failures.warnings)), ranks


def _storable(summary: Summary) -> Summary:
    """numpy's numbers become Python's."""
    return msgspec.json.decode(msgspec.json.encode(summary, enc_hook=np.generic.item), type=Summary)


def _measure(trace: Trace, peak: Peak, failures: Failures) -> tuple[Summary, list[RankTime]]:
    callees, calls, by_rank = read_calls(trace)
    judged = ranks = rank_times(trace, callees, by_rank)
    attempt = failures.attempt
    warnings = list(trace.warnings)
    attempt("the warnings", lambda: warnings.extend(_warnings(trace, ranks)), None)
    if unfinished := unfinished_steps(trace):  # it lasts until the death was noticed
        judged = rank_times(trace, callees, by_rank, unfinished)
        calls = calls.take(np.isin(calls.row, np.concatenate([each.calls.row for each in judged])))
        warnings.append(
            f"the process died in step {unfinished[0].number}, so the figures are of the steps "
            "before that. `profctl postmortem` says why it died"
        )
    unrated = _Rates([None] * len(ranks), {})
    rates = attempt("the rates", lambda: _rates(judged, peak, warnings), unrated)
    no_memory: list[tuple[Memory, ...]] = [()] * len(ranks)
    memory = attempt("the peak of memory", lambda: list(peak_memory(trace, ranks)), no_memory)
    accounts: Accounts = {}
    summary = Summary(
        **answer(judged, failures, accounts)._asdict(),
        ranks=attempt(
            "the steps",
            lambda: tuple(map(_rank_summary, ranks, judged, memory, rates.utilization)),
            (),
        ),
        ops=attempt("the operators", lambda: _ops(callees, calls, rates.products, judged), ()),
        shapes=rates.shapes,
        collectives=attempt("the collectives", lambda: collectives(judged), ()),
        layers=attempt("the layers", lambda: layers(judged), ()),
        hotspots=attempt("the hotspots", lambda: _hotspots(_busiest(judged, accounts)), ()),
        warnings=tuple(map(printable, warnings)),
    )
    return summary, ranks


def _warnings(trace: Trace, ranks: list[RankTime]) -> list[str]:
    warnings = list(caveats.warnings(ranks))
    if len(unknown := unknown_spans(trace)):
        warnings.append(f"{describe(trace, unknown)} are left out of the figures")
    return warnings


class _Rates(NamedTuple):
    utilization: Sequence[float | None]
    products: dict[int, tuple[float, float]]
    shapes: tuple[Shape, ...] = ()


def _rates(ranks: list[RankTime], peak: Peak, warnings: list[str]) -> _Rates:
    shapes = Shapes(ranks, peak)
    if shapes.unreadable:
        warnings.append(
            f"the shapes of {shapes.unreadable:,} calls cannot be read, and give no rate"
        )
    return _Rates(shapes.utilization, shapes.product_totals(), shapes.largest())


def _step_times(rank: RankTime, finished: int) -> tuple[StepTime, ...]:
    phases = {name: (times / 1e6).tolist() for name, times in rank.phase_times.items()}
    return tuple(
        StepTime(
            step=number,
            duration_ms=int(rank.lengths[at]) / 1e6,
            phases=Phases(**{name: times[at] for name, times in phases.items()}),
            operators=bool(rank.has_operators[at]),
            finished=at < finished,
        )
        for at, number in enumerate(rank.numbers)
    )


def _rank_summary(
    whole: RankTime, rank: RankTime, memory: tuple[Memory, ...], utilization: float | None
) -> RankSummary:
    """`rank` is `whole` without the step in which its process died."""
    steps = _step_times(whole, len(rank.numbers))
    mean = Phases(**{name: time / 1e6 for name, time in rank.mean_phases().items()})
    normal = rank.before[0] if rank.before else rank.normal_step
    delegates = rank.calls.having(Role.DELEGATE)
    return RankSummary(
        rank=rank.rank.number,
        pid=rank.rank.pid,
        label=rank.label,
        steps=steps,
        median_step_ms=float(np.median(rank.lengths)) / 1e6 if steps else None,
        normal_step_ms=normal / 1e6 if normal else rank.rank.normal_step_ms,
        slowdown=rank.slowdown,
        profiler_ms=rank.profiler_cost / len(rank.lengths) / 1e6 if rank.before else None,
        phases=mean if rank.has_host else None,
        device=device_summary(rank, rank.device) if rank.device else None,
        delegate_us=rank.calls.time(delegates).total / 1e3 if delegates.any() else None,
        memory=memory,
        samples=len(rank.samples) if rank.only_sampled else None,
        utilization=utilization,
    )


def _ops(
    callees: list[Callee],
    calls: Calls,
    flops: dict[int, tuple[float, float]],
    ranks: list[RankTime],
) -> tuple[Op, ...]:
    size, counted = len(callees), calls.callee[calls.counted]
    number = np.bincount(counted, minlength=size)
    total = np.bincount(counted, calls.duration[calls.counted], size)
    own = np.bincount(calls.callee, calls.self_time, size)
    launched = np.zeros(size)
    for device in filter(None, (rank.device for rank in ranks)):
        known = device.operator >= 0
        launchers = device.operators.callee[device.operator[known]]
        np.add.at(launched, launchers, device.calls.duration[known])
    return tuple(
        Op(
            name=callees[at].name,
            category=callees[at].category,
            kind=OP_KINDS[callees[at].role],
            calls=int(number[at]),
            total_us=float(total[at]) / 1e3,
            self_us=float(own[at]) / 1e3,
            flops=flops[at][0] if at in flops else None,
            flops_per_s=flops[at][0] / flops[at][1] * 1e9 if at in flops else None,
            device_us=float(launched[at]) / 1e3 or None,
        )
        for at in np.argsort(-own, kind="stable").tolist()
    )


def _busiest(ranks: list[RankTime], made: Accounts) -> Iterable[Account]:
    """An account is too costly to make for each of hundreds of ranks."""
    ranks = sorted(active_ranks(ranks), key=lambda rank: -rank.mean_phases()["other_ms"])
    return with_stacks(dict.fromkeys([*made, *ranks[:_MAX_HOTSPOT_RANKS]]), made)


def _hotspots(accounts: Iterable[Account]) -> tuple[Hotspot, ...]:
    found = [
        Hotspot(**line._asdict(), step_ms=sum(each.ns for each in slices) / 1e6)
        for account in accounts
        for line, slices in host_code(account).items()
    ]
    longest: dict[tuple[str, str], Hotspot] = {}
    for spot in sorted(found, key=lambda spot: -spot.step_ms):
        longest.setdefault((spot.function, spot.file), spot)
    return tuple(longest.values())[:_MAX_HOTSPOTS]
