"""Prepares the data for the timeline: each thread's spans, in rows where none overlap."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from profd.plugins.builtin._html._arguments import distinct_arguments
from profd.plugins.builtin._html._samples import SampledThread, is_own_call
from profd.plugins.builtin._tracks import job_spans
from profd.trace import Kind, Trace, lay_out, printable
from profd.trace._analysis.origins import Origins
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._model import Ints
from profd.trace._queries import rows_by

_MAX_SPANS = 250_000
_MAX_DEPTH = 40
_STREAM_USES = {Role.KERNEL: "compute", Role.COMM_KERNEL: "collectives", Role.COPY: "copies"}
_STREAM_ORDER = (*_STREAM_USES.values(), "")


class Drawn:
    """The spans that the page has room for: over `_MAX_SPANS`, the longest."""

    def __init__(self, trace: Trace) -> None:
        events, rows = trace.events, job_spans(trace)
        total = len(rows)
        if total > _MAX_SPANS:
            rows = rows[np.argpartition(-events.duration[rows], _MAX_SPANS)[:_MAX_SPANS]]
        # Python's calls and a device's scopes go below the operators and kernels that they hold.
        below = np.isin(trace.kinds[rows], (Kind.PYTHON, Kind.DEVICE_SCOPE))
        lane, parent = np.zeros(len(rows), np.int64), np.full(len(events), -1, np.int64)
        for part in (below, ~below):
            layout = lay_out(trace, rows[part])
            lane[part], parent[rows[part]] = layout.lane[rows[part]], layout.parent[rows[part]]
        depth = _depths(parent, rows)
        line = ((below * (lane.max(initial=0) + 1)) + lane) * _MAX_DEPTH + depth
        order = np.lexsort((events.start[rows], line, events.track[rows]))
        order = order[depth[order] < _MAX_DEPTH]
        self.rows: Ints = rows[order]
        """By track, then by row of the timeline, then by time."""
        self.line: Ints = line[order]
        self.depth: Ints = depth[order]
        self.parent: Ints = parent[self.rows]
        """The row of the span around each one, or -1."""
        self.left_out = total - len(self.rows)
        starts = (events.start[self.rows], [sample.time for sample in trace.samples])
        self.origin = min((int(np.min(each)) for each in starts if len(each)), default=0)
        """The page's times are microseconds from this one."""


def timeline(
    trace: Trace, ranks: Sequence[RankTime], drawn: Drawn, sampled: dict[int, SampledThread]
) -> dict[str, Any]:
    events, rows = trace.events, drawn.rows
    pairs = events.name[rows].astype(np.int64) << 32 | events.category[rows]
    _, first, label = np.unique(pairs, return_index=True, return_inverse=True)
    labels = [
        _label(trace.names[events.name[row]], trace.names[events.category[row]], trace.kinds[row])
        for row in rows[first]
    ]
    own_functions = set[str]().union(*(thread.own_functions for thread in sampled.values()))
    for each in (each for each in labels if each["kind"] == Kind.PYTHON.name):
        each["library"] = not (each["name"] in own_functions or is_own_call(each["name"]))
    origins, (arguments, args) = Origins(trace, ranks, rows), distinct_arguments(trace, rows)
    launchers, launcher = np.unique(
        np.where(origins.launcher < 0, -1, events.name[origins.launcher]), return_inverse=True
    )
    columns = {
        "start": (events.start[rows] - drawn.origin) / 1e3,
        "length": events.duration[rows] / 1e3,
        "label": label,
    }
    details = {"args": args, "line": origins.line, "away": -(-origins.away // 1000)}
    details["launcher"] = launcher

    by_track, uses, threads = rows_by(events.track[rows]), _stream_uses(ranks), []
    bar_labels: dict[str, int] = {}
    for track in sorted({*by_track, *sampled}):
        own = by_track.get(track, rows[:0])
        kinds, lines = set(trace.kinds[rows[own]].tolist()), []
        for part in np.split(own, np.flatnonzero(np.diff(drawn.line[own])) + 1) if kinds else ():
            kept = {key: column for key, column in details.items() if column[part].any()}
            lines.append({key: each[part].tolist() for key, each in (columns | kept).items()})
        if track in sampled and not sampled[track].are_spans:
            names, start, length = zip(*sampled[track].bars(drawn.origin), strict=True)
            numbers = [len(labels) + bar_labels.setdefault(name, len(bar_labels)) for name in names]
            lines.insert(Kind.STEP in kinds, {"start": start, "length": length, "label": numbers})
        is_stream = bool(kinds & {Kind.DEVICE, Kind.DEVICE_SCOPE})
        threads.append(
            {
                "rank": trace.tracks[track].rank,
                "track": track,
                "stream": uses.get(track, "") if is_stream else None,
                "steps": Kind.STEP in kinds,
                "rows": lines,
            }
        )
    labels += [_label(name, "stack samples, first to last", Kind.PYTHON) for name in bar_labels]
    _add_titles(trace, threads)
    return {
        "threads": sorted(threads, key=lambda thread: _place(trace, thread)),
        "labels": labels,
        "args": arguments,
        "lines": list(origins.lines),
        "launchers": [printable(trace.names[at]) if at >= 0 else None for at in launchers],
        "steps": [
            [step.rank, step.number, (step.start - drawn.origin) / 1e3, step.duration / 1e3]
            for step in trace.steps
        ],
        "left_out": drawn.left_out,
    }


def _label(name: str, category: str, kind: int) -> dict[str, Any]:
    return {"name": printable(name), "category": printable(category), "kind": Kind(kind).name}


def _stream_uses(ranks: Sequence[RankTime]) -> dict[int, str]:
    """What each stream spends most of its time on. Their numbers differ from rank to rank."""
    uses = {}
    for calls in (rank.device.calls for rank in ranks if rank.device):
        for track, own in rows_by(calls.track).items():
            role = Role(int(np.bincount(calls.role[own], calls.duration[own] + 1).argmax()))
            uses[track] = _STREAM_USES.get(role, "")
    return uses


def _place(trace: Trace, thread: dict[str, Any]) -> tuple[object, ...]:
    """Streams come first, as they are the shallowest. Every rank has them in the same order."""
    if thread["stream"] is None:
        return thread["rank"], len(_STREAM_ORDER), not thread["steps"]
    track = trace.tracks[thread["track"]]
    ids = (str(each).zfill(20) for each in (track.pid, track.tid))
    return thread["rank"], _STREAM_ORDER.index(thread["stream"]), *ids


def _add_titles(trace: Trace, threads: list[dict[str, Any]]) -> None:
    tracks = [trace.tracks[thread["track"]] for thread in threads]
    processes = {
        (track.rank, thread["stream"] is None, track.pid)
        for thread, track in zip(threads, tracks, strict=True)
    }
    counts = Counter(process[:2] for process in processes)
    for thread, track in zip(threads, tracks, strict=True):
        is_host = thread["stream"] is None
        several = counts[track.rank, is_host] > 1
        if not is_host:
            stream = str(track.tid).removeprefix("stream").strip()
            device = f"GPU {track.pid}" if several else "GPU"
            parts = [f"{device} {thread['stream']}".strip(), f"stream {stream}"]
        else:
            name = track.name.strip() or str(track.tid)
            parts = [f"thread {name}" if name.lstrip("-").isdecimal() else name]
            if several and track.pid != trace.ranks[track.rank].pid:
                parts.insert(0, track.process_name or f"pid {track.pid}")
        thread["title"] = printable(" · ".join(parts))


def _depths(parent: Ints, rows: Ints) -> Ints:
    depth, above = np.zeros(len(rows), np.int64), parent[rows]
    for _ in range(_MAX_DEPTH):
        depth += above >= 0
        above = np.where(above >= 0, parent[above], -1)
    return depth
