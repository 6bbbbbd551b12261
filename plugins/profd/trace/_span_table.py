"""The spans as one flat table, for Parquet and pandas. docs/exporting.md lists its columns."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from profd.model._tables import import_pandas
from profd.trace._model import Ints, Kind, Trace, printable
from profd.trace._nesting import lay_out
from profd.trace._queries import rows_by


class Column(NamedTuple):
    """It has a value for every event of the trace."""

    values: np.ndarray
    texts: Sequence[str] | None = None
    """If given, the values are indices into these."""
    optional: bool = False
    """Whether a negative value stands for none."""


def span_columns(trace: Trace) -> dict[str, Column]:
    events, tracks = trace.events, trace.tracks
    parent = lay_out(trace).parent
    self_time = events.duration.copy()
    np.subtract.at(self_time, parent[parent >= 0], events.duration[parent >= 0])
    names = [printable(name) for name in trace.names]
    numbers = (trace.ranks[track.rank].number for track in tracks)
    ranks = np.array([-1 if number is None else number for number in numbers], np.int32)

    def of_track(field: str) -> Column:
        return Column(events.track, [printable(str(getattr(track, field))) for track in tracks])

    return {
        "id": Column(np.arange(len(events))),
        "parent": Column(parent, optional=True),
        "name": Column(events.name, names),
        "category": Column(events.category, names),
        "kind": Column(trace.kinds, [kind.name.lower() for kind in Kind]),
        "rank": Column(ranks[events.track], optional=True),
        "pid": of_track("pid"),
        "tid": of_track("tid"),
        "process": of_track("process_name"),
        "thread": of_track("name"),
        "step": Column(_step_numbers(trace), optional=True),
        "start_ns": Column(events.start),
        "duration_ns": Column(events.duration),
        "self_ns": Column(self_time),
    }


def span_frame(trace: Trace, rows: Ints) -> Any:
    pandas, rows = import_pandas(), sorted_by_time(trace, rows)

    def series(column: Column) -> Any:
        values = column.values[rows]
        if column.texts is not None:
            return np.array(column.texts, object)[values]
        return pandas.arrays.IntegerArray(values, values < 0) if column.optional else values

    columns = {name: series(column) for name, column in span_columns(trace).items()}
    return pandas.DataFrame({**columns, "args": [trace.args(row) for row in rows.tolist()]})


def sorted_by_time(trace: Trace, rows: Ints) -> Ints:
    """Sort rows by start, with outer spans before those inside them."""
    events = trace.events
    return rows[
        np.lexsort((trace.kinds[rows] != Kind.STEP, -events.duration[rows], events.start[rows]))
    ]


def _step_numbers(trace: Trace) -> Ints:
    """For each event, the number of its rank's step in which it starts, or -1."""
    numbers = np.full(len(trace.events), -1, np.int64)
    by_rank = rows_by(trace.event_ranks)
    for rank, steps in groupby(trace.steps, lambda step: step.rank):
        number, start, duration = np.array([step[1:] for step in steps], np.int64).T
        rows = by_rank[rank]
        time = trace.events.start[rows]
        at = np.searchsorted(start, time, "right") - 1
        numbers[rows] = np.where((at >= 0) & (time < (start + duration)[at]), number[at], -1)
    return numbers
