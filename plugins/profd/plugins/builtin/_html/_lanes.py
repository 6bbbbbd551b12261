"""Lets short-lived threads share lanes. A server may start one for every request."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import replace

import numpy as np

from profd.trace import Kind, Trace
from profd.trace._model import Ints

_MANY_THREADS = 16
_SHORT_SHARE = 0.5


def shared_lanes(trace: Trace) -> tuple[Trace, Ints]:
    """A trace in which such threads' events are on few tracks, and each old track's new one."""
    home, tracks = np.arange(len(trace.tracks)), list(trace.tracks)
    if len(tracks) <= _MANY_THREADS:
        return trace, home
    events, rows = trace.events, trace.rows(Kind.STEP, Kind.HOST, Kind.PYTHON, Kind.LAUNCH)
    seen = np.array([(s.track, s.time) for s in trace.samples], np.int64).reshape(-1, 2)
    track = np.append(events.track[rows], seen[:, 0]).astype(np.int64)
    start, end = np.full(len(tracks), np.iinfo(np.int64).max), np.zeros(len(tracks), np.int64)
    np.minimum.at(start, track, np.append(events.start[rows], seen[:, 1]))
    np.maximum.at(end, track, np.append(events.start[rows] + events.duration[rows], seen[:, 1]))
    by_process = defaultdict(list)
    is_short = (start <= end) & (end - start < _SHORT_SHARE * (end.max() - start.min()))
    for at in np.flatnonzero(is_short).tolist():
        by_process[tracks[at].rank, tracks[at].pid].append(at)
    for threads in (own for own in by_process.values() if len(own) > _MANY_THREADS):
        lanes: list[tuple[int, int]] = []  # when each is free again, and its first thread
        for at in sorted(threads, key=start.__getitem__):
            if lanes and lanes[0][0] <= start[at]:
                home[at] = heapq.heappop(lanes)[1]
            heapq.heappush(lanes, (int(end[at]), int(home[at])))
    if (home == np.arange(len(home))).all():
        return trace, home
    for at, count in enumerate(np.bincount(home).tolist()):
        if count > 1:
            tracks[at] = replace(tracks[at], name=f"{count:,} short-lived threads")
    moved = replace(events, track=home[events.track].astype(np.int32))
    return replace(trace, events=moved, tracks=tracks), home
