"""Step times, and where the host's time went."""

from __future__ import annotations

from statistics import median

import numpy as np

from profd.model.summary import Op, RankSummary, StepTime, Summary
from profd.trace._model import Kind, Trace, printable
from profd.trace._nesting import lay_out


def summarize(trace: Trace) -> Summary:
    steps: list[list[StepTime]] = [[] for _ in trace.ranks]
    for step in trace.steps:
        steps[step.rank].append(StepTime(step=step.number, duration_ms=step.duration / 1e6))
    ranks = tuple(
        RankSummary(
            rank=rank.number,
            pid=rank.pid,
            steps=tuple(own),
            median_step_ms=median(step.duration_ms for step in own) if own else None,
        )
        for rank, own in zip(trace.ranks, steps, strict=True)
    )
    return Summary(ranks=ranks, ops=_ops(trace), warnings=tuple(map(printable, trace.warnings)))


def _ops(trace: Trace) -> tuple[Op, ...]:
    events = trace.events
    rows = trace.rows(Kind.HOST, Kind.LAUNCH)
    parent = lay_out(trace, rows).parent[rows]
    name, duration = events.name[rows], events.duration[rows]
    nested = parent >= 0
    holder = parent[nested]

    # An operator that only redispatches to itself is one call, as in torch's key_averages().
    counted = np.ones(len(rows), np.bool_)
    counted[nested] = (events.name[holder] != name[nested]) | (np.bincount(holder)[holder] > 1)

    size = len(trace.names)
    calls = np.bincount(name[counted], minlength=size)
    total = np.bincount(name[counted], duration[counted], size)
    own = np.bincount(name, duration, size) - np.bincount(
        events.name[holder], duration[nested], size
    )
    category = np.zeros(size, np.int32)
    category[name] = events.category[rows]
    called = np.flatnonzero(calls)
    return tuple(
        Op(
            name=printable(trace.names[op]),
            category=printable(trace.names[category[op]]),
            calls=int(calls[op]),
            total_us=float(total[op]) / 1000,
            self_us=float(own[op]) / 1000,
        )
        for op in called[np.argsort(-own[called], kind="stable")]
    )
