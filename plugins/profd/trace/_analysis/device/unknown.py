"""Finds spans that are not the host's, and of no device that profd knows."""

from __future__ import annotations

import numpy as np

from profd.trace._analysis.roles import HOST_CATEGORIES
from profd.trace._model import Ints, Kind, Trace
from profd.trace._queries import rows_by

_CATEGORIES_NAMED = 3


def unknown_spans(trace: Trace) -> Ints:
    """The rows with an unknown category that name a stream, or lie outside the host's processes.

    A trace with no span of torch's at all is some other program's, and all of it is the host's.
    """
    events, on_host = trace.events, np.isin(trace.kinds, (Kind.HOST, Kind.STEP))
    used = np.flatnonzero(np.bincount(events.category[on_host])).tolist()
    strange = [at for at in used if trace.names[at] not in HOST_CATEGORIES]
    if len(strange) in (0, len(used)):
        return np.empty(0, np.int64)
    is_strange = np.isin(events.category, strange) & (trace.kinds == Kind.HOST)
    processes = [(track.rank, track.pid) for track in trace.tracks]
    hosts = {processes[at] for at in np.unique(events.track[on_host & ~is_strange]).tolist()}
    ranks = {rank for rank, _ in hosts if trace.ranks[rank].options is None}
    found = [
        rows
        for track, rows in rows_by(events.track, is_strange).items()
        if processes[track][0] in ranks
        and (processes[track] not in hosts or "stream" in trace.args(rows[0]))
    ]
    return np.concatenate(found) if found else np.empty(0, np.int64)


def describe(trace: Trace, rows: Ints) -> str:
    """As in "12 spans of a kind that profd does not know (tpu_op)"."""
    categories, first = np.unique(trace.events.category[rows], return_index=True)
    tracks = [trace.tracks[track] for track in trace.events.track[rows[first]]]
    names = [
        trace.names[category] or track.process_name or f"pid {track.pid}"
        for category, track in zip(categories, tracks, strict=True)
    ]
    listed = ", ".join(name[:40] for name in names[:_CATEGORIES_NAMED])
    return f"{len(rows):,} spans of a kind that profd does not know ({listed})"
