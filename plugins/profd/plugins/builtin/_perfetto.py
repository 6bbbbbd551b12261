"""Writes Perfetto's native format: track events with interned names, in compressed packets."""

from __future__ import annotations

import json
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from profd.plugins.builtin._protobuf import double, fixed64, nested, number, text
from profd.plugins.builtin._timeline import Rows, Thread, batches, edges, in_order, threads_of
from profd.trace import Layout, Trace, lay_out

# Field numbers, from the messages of the same names in Perfetto's protos/perfetto/trace.
_TRACE_PACKET = 1
_PACKET_TIMESTAMP, _PACKET_SEQUENCE, _PACKET_EVENT, _PACKET_INTERNED, _PACKET_FLAGS = (
    8,
    10,
    11,
    12,
    13,
)
_PACKET_COMPRESSED, _PACKET_TRACK = 50, 60
_TRACK_UUID, _TRACK_NAME, _TRACK_PROCESS, _TRACK_THREAD, _TRACK_PARENT, _TRACK_COUNTER = (
    1,
    2,
    3,
    4,
    5,
    8,
)
_PID, _TID, _THREAD_NAME, _PROCESS_NAME = 1, 2, 5, 6
_EVENT_CATEGORY, _EVENT_ANNOTATION, _EVENT_TYPE, _EVENT_NAME, _EVENT_TRACK = 3, 4, 9, 10, 11
_EVENT_COUNTER_VALUE, _EVENT_FLOW, _EVENT_FLOW_END = 44, 47, 48
_INTERNED_CATEGORIES, _INTERNED_NAMES = 1, 2
_ANNOTATION_BOOL, _ANNOTATION_INT, _ANNOTATION_DOUBLE, _ANNOTATION_TEXT, _ANNOTATION_NAME = (
    2,
    4,
    5,
    6,
    10,
)

_BEGIN, _END, _INSTANT, _COUNTER = (number(_EVENT_TYPE, value) for value in (1, 2, 3, 4))
_FIRST_OF_SEQUENCE = number(_PACKET_SEQUENCE, 1) + number(_PACKET_FLAGS, 1)
_IN_SEQUENCE = number(_PACKET_SEQUENCE, 1) + number(_PACKET_FLAGS, 2)
# Perfetto asks that a packet stay under 512 KB.
_PACKET_BYTES = 400_000


def write(trace: Trace, destination: Path) -> None:
    unknown = np.count_nonzero(~np.isin(trace.events.phase, tuple(b"XMiICstf")))
    if unknown:
        warnings.warn(
            f"{unknown} async or object events are left out; chrome keeps them", stacklevel=1
        )
    with destination.open("wb") as file:
        pending = bytearray()
        for packet in _Packets(trace):
            pending += nested(_TRACE_PACKET, packet)
            if len(pending) > _PACKET_BYTES:
                file.write(_compressed(pending))
                pending.clear()
        file.write(_compressed(pending))


def _compressed(packets: bytearray) -> bytes:
    return nested(_TRACE_PACKET, nested(_PACKET_COMPRESSED, zlib.compress(packets)))


class _Packets:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._layout = lay_out(trace)
        ranks = range(len(trace.ranks))
        self._threads, self._thread = threads_of(trace, self._layout, ranks, numeric=True)
        self._on_thread = [number(_EVENT_TRACK, at + 1) for at in range(len(self._threads))]
        # Timestamps are unsigned.
        self._origin = int(trace.events.start.min(initial=0))

    def __iter__(self) -> Iterator[bytes]:
        yield _FIRST_OF_SEQUENCE
        yield from self._interned()
        yield from _tracks(self._threads)
        yield from self._spans()
        trace = self._trace
        for row in np.flatnonzero(np.isin(trace.events.phase, tuple(b"iI"))).tolist():
            event = _INSTANT + self._on_thread[self._thread[row]] + self._details(row)
            yield self._packet(int(trace.events.start[row]), event)
        yield from self._counters()

    def _interned(self) -> Iterator[bytes]:
        events = self._trace.events
        for field, column in (
            (_INTERNED_CATEGORIES, events.category),
            (_INTERNED_NAMES, events.name),
        ):
            for name in np.unique(column).tolist():
                entry = number(1, name + 1) + text(2, self._trace.names[name])
                yield _IN_SEQUENCE + nested(_PACKET_INTERNED, nested(field, entry))

    def _spans(self) -> Iterator[bytes]:
        trace = self._trace
        flows = _flows(trace, self._layout, self._thread)
        rows, opens, times = edges(trace, trace.rows())
        for batch in batches(len(rows)):
            for row, thread, opening, time in zip(
                rows[batch].tolist(),
                self._thread[rows[batch]].tolist(),
                opens[batch].tolist(),
                times[batch].tolist(),
                strict=True,
            ):
                event = _BEGIN + self._details(row) + flows.get(row, b"") if opening else _END
                yield self._packet(time, event + self._on_thread[thread])

    def _counters(self) -> Iterator[bytes]:
        trace = self._trace
        uuids: dict[tuple[int, str], int] = {}
        for row in np.flatnonzero(trace.events.phase == ord("C")).tolist():
            pid = int(self._threads[self._thread[row]].pid)
            for series, value in trace.args(row).items():
                if not isinstance(value, int | float) or not abs(value) < 1e308:
                    continue
                key = pid, f"{trace.names[trace.events.name[row]]} {series}"
                if key not in uuids:
                    uuids[key] = (2 << 32) + len(uuids)
                    parent = number(_TRACK_PARENT, _process_uuid(pid))
                    yield _track(
                        uuids[key], text(_TRACK_NAME, key[1]) + parent + nested(_TRACK_COUNTER, b"")
                    )
                event = (
                    _COUNTER
                    + number(_EVENT_TRACK, uuids[key])
                    + double(_EVENT_COUNTER_VALUE, value)
                )
                yield self._packet(int(trace.events.start[row]), event)

    def _details(self, row: int) -> bytes:
        events = self._trace.events
        parts = [_named(int(events.name[row]), int(events.category[row]))]
        for key, value in self._trace.args(row).items():
            parts.append(nested(_EVENT_ANNOTATION, _annotation_name(key) + _value(value)))
        return b"".join(parts)

    def _packet(self, time: int, event: bytes) -> bytes:
        stamp = number(_PACKET_TIMESTAMP, time - self._origin)
        return stamp + _IN_SEQUENCE + nested(_PACKET_EVENT, event)


@lru_cache(maxsize=4096)
def _named(name: int, category: int) -> bytes:
    return number(_EVENT_NAME, name + 1) + number(_EVENT_CATEGORY, category + 1)


@lru_cache(maxsize=4096)
def _annotation_name(key: str) -> bytes:
    return text(_ANNOTATION_NAME, key)


def _value(value: Any) -> bytes:
    if isinstance(value, bool):
        return number(_ANNOTATION_BOOL, value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return number(_ANNOTATION_INT, value)
    if isinstance(value, float):
        return double(_ANNOTATION_DOUBLE, value)
    return text(_ANNOTATION_TEXT, value if isinstance(value, str) else json.dumps(value))


def _process_uuid(pid: int) -> int:
    return (1 << 32) + pid


def _track(uuid: int, description: bytes) -> bytes:
    return _IN_SEQUENCE + nested(_PACKET_TRACK, number(_TRACK_UUID, uuid) + description)


def _tracks(threads: list[Thread]) -> Iterator[bytes]:
    for pid, name in {int(thread.pid): thread.process_name for thread in threads}.items():
        process = number(_PID, pid) + text(_PROCESS_NAME, name)
        yield _track(_process_uuid(pid), nested(_TRACK_PROCESS, process))
    for at, thread in enumerate(threads):
        ids = number(_PID, int(thread.pid)) + number(_TID, int(thread.tid))
        yield _track(at + 1, nested(_TRACK_THREAD, ids + text(_THREAD_NAME, thread.name)))


def _flows(trace: Trace, layout: Layout, thread: Rows) -> dict[int, bytes]:
    """Here a flow is a field of the spans that it joins, so each end needs the span around it."""
    events, end = trace.events, trace.events.end
    points = np.flatnonzero(np.isin(events.phase, tuple(b"stf")) & (events.link >= 0))
    spans = in_order(trace, trace.rows())
    ids: dict[tuple[int, int, int], int] = {}
    fields: dict[int, bytes] = defaultdict(bytes)
    for on in np.unique(thread[points]):
        here, own = points[thread[points] == on], spans[thread[spans] == on]
        latest = np.searchsorted(events.start[own], events.start[here], "right") - 1
        for point, at in zip(here.tolist(), latest.tolist(), strict=True):
            span = int(own[at]) if at >= 0 else -1
            while span >= 0 and end[span] < events.start[point]:
                span = int(layout.parent[span])
            key = (
                int(trace.event_ranks[point]),
                int(events.category[point]),
                int(events.link[point]),
            )
            field = _EVENT_FLOW_END if events.phase[point] == ord("f") else _EVENT_FLOW
            if span >= 0:
                fields[span] += fixed64(field, ids.setdefault(key, len(ids) + 1))
    return fields
