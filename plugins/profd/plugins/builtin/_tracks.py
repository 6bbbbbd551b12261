"""What the exporters share: a viewer's thread for each lane of a track, and ordering of spans."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from profd.trace import Kind, Layout, Trace
from profd.trace._model import Ints
from profd.trace._span_table import sorted_by_time

BATCH_ROWS = 1 << 15
# Made-up pids and tids start here: above Linux's ids, and above those of delegates' tracks.
_FIRST_SPARE_ID = 1 << 23


class ViewerThread(NamedTuple):
    """One lane of a track, as a viewer shows it. `track` is an index into `Trace.tracks`."""

    track: int
    lane: int
    pid: int | str
    tid: int | str
    process_name: str
    name: str


def viewer_threads(
    trace: Trace, layout: Layout, *, numeric: bool = False, separate_files: bool = False
) -> tuple[list[ViewerThread], Ints]:
    """The threads to show, and each event's index among them.

    A pid that two ranks share is renumbered, unless the ranks go to `separate_files`. With
    `numeric`, every id is also a positive int32, and no two threads share one.
    """
    pairs, index = np.unique(
        trace.events.track.astype(np.int64) << 32 | layout.lane, return_inverse=True
    )
    frames = np.bincount(index[trace.kinds == Kind.PYTHON], minlength=len(pairs))
    taken = {value for track in trace.tracks for value in (track.pid, track.tid)}
    spare = (number for number in count(_FIRST_SPARE_ID) if number not in taken)

    def fits(value: int | str) -> bool:
        return not numeric or (isinstance(value, int) and 0 < value < 2**31)

    pids: dict[tuple[int, int | str], int | str] = {}
    used_pids: set[int | str] = set()
    used_tids: set[int | str] = set()
    threads: list[ViewerThread] = []
    for at, pair in enumerate(pairs.tolist()):
        number, lane = divmod(pair, 1 << 32)
        track = trace.tracks[number]
        if (track.rank, track.pid) not in pids:
            free = fits(track.pid) and (separate_files or track.pid not in used_pids)
            pids[track.rank, track.pid] = track.pid if free else next(spare)
            used_pids.add(track.pid)
        process, name = track.process_name or str(track.pid), track.name or str(track.tid)
        if len(trace.ranks) > 1 and not separate_files:
            process = f"{trace.rank_label(track.rank)}: {process}"
        if lane:
            name += f" ({'Python frames' if frames[at] else 'overlapping'}, lane {lane})"
        free = not lane and fits(track.tid) and not (numeric and track.tid in used_tids)
        tid = track.tid if free else next(spare)
        used_tids.add(tid)
        threads.append(ViewerThread(number, lane, pids[track.rank, track.pid], tid, process, name))
    return threads, index


def job_spans(trace: Trace) -> Ints:
    """The rows of every span, except those in which the profiler describes itself."""
    return trace.rows(*(kind for kind in Kind if kind not in (Kind.OTHER, Kind.PROFILER)))


def group_rows(rows: Ints, keys: NDArray[np.integer[Any]], count: int) -> list[Ints]:
    """Split `rows` by their `keys`, into one array for each key from 0 to `count` - 1."""
    ends = np.cumsum(np.bincount(keys, minlength=count))
    return np.split(rows[np.argsort(keys, kind="stable")], ends)[:count]


def open_and_close_events(trace: Trace, spans: Ints) -> tuple[Ints, NDArray[np.bool_], Ints]:
    """Two entries for each span, in stack order: the row, whether it opens, and the time."""
    spans = sorted_by_time(trace, spans)
    start, duration = trace.events.start[spans], trace.events.duration[spans]
    order = np.arange(len(spans))
    time = np.concatenate((start, start + duration))
    # At equal times, spans close (innermost first) before others open. An empty span opens and then
    # closes at once.
    tie = np.concatenate((2 * order, np.where(duration > 0, -1 - order, 2 * order + 1)))
    sequence = np.lexsort((tie, time))
    return np.concatenate((spans, spans))[sequence], sequence < len(spans), time[sequence]


def batches(size: int) -> Iterator[slice]:
    return (slice(at, at + BATCH_ROWS) for at in range(0, size, BATCH_ROWS))
