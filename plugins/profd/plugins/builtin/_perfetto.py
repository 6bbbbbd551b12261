"""Writes Perfetto's native format: track events with interned names, in compressed packets."""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Iterator
from itertools import chain, compress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from profd.plugins.builtin._protobuf import Column, double, nested, number, text
from profd.plugins.builtin._tracks import (
    ViewerThread,
    batches,
    open_and_close_events,
    viewer_threads,
)
from profd.trace import Layout, Trace, lay_out
from profd.trace._model import COUNTER, FLOWS, Ints
from profd.trace._span_table import sorted_by_time

# Field numbers, from the messages of the same names in Perfetto's protos/perfetto/trace.
_TRACE_PACKET = 1
_PACKET_TIMESTAMP, _PACKET_SEQUENCE, _PACKET_EVENT, _PACKET_INTERNED = 8, 10, 11, 12
_PACKET_FLAGS, _PACKET_COMPRESSED, _PACKET_TRACK = 13, 50, 60
_TRACK_UUID, _TRACK_NAME, _TRACK_PROCESS, _TRACK_THREAD = 1, 2, 3, 4
_TRACK_PARENT, _TRACK_COUNTER = 5, 8
_PID, _TID, _THREAD_NAME, _PROCESS_NAME = 1, 2, 5, 6
_EVENT_CATEGORY, _EVENT_ANNOTATION, _EVENT_TYPE, _EVENT_NAME, _EVENT_TRACK = 3, 4, 9, 10, 11
_EVENT_COUNTER_VALUE, _EVENT_FLOW, _EVENT_FLOW_END = 44, 47, 48
_INTERNED_CATEGORIES, _INTERNED_NAMES, _INTERNED_ANNOTATIONS = 1, 2, 3
_ANNOTATION_NAME, _ANNOTATION_BOOL, _ANNOTATION_INT = 1, 2, 4
_ANNOTATION_DOUBLE, _ANNOTATION_TEXT = 5, 6

_TYPE_BEGIN, _TYPE_END, _TYPE_INSTANT, _TYPE_COUNTER = 1, 2, 3, 4
_FIRST_OF_SEQUENCE = number(_PACKET_SEQUENCE, 1) + number(_PACKET_FLAGS, 1)
_IN_SEQUENCE = number(_PACKET_SEQUENCE, 1) + number(_PACKET_FLAGS, 2)
# Perfetto asks that a packet stay under 512 KB.
_PACKET_BYTES = 400_000
_ARGUMENTS = msgspec.json.Decoder(list[dict[str, Any]])


def write(trace: Trace, destination: Path) -> None:
    unknown = np.count_nonzero(~np.isin(trace.events.phase, tuple(b"XMiICstf")))
    if unknown:
        warnings.warn(
            f"{unknown} async or object events are left out; chrome keeps them", stacklevel=1
        )
    with destination.open("wb") as file:
        for packets in _Packets(trace):
            file.writelines(_compressed(packets.nested(_TRACE_PACKET)))


def _compressed(packets: Column) -> Iterator[bytes]:
    starts = np.cumsum(packets.sizes) - packets.sizes
    cuts = starts[np.flatnonzero(np.diff(starts // _PACKET_BYTES)) + 1]
    for part in np.split(packets.data, cuts) if len(starts) else ():
        yield nested(_TRACE_PACKET, nested(_PACKET_COMPRESSED, zlib.compress(part.data, 3)))


class _Packets:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        layout = lay_out(trace)
        self._threads, self._thread = viewer_threads(trace, layout, numeric=True)
        self._flow_spans, self._flow_fields, self._flow_ids = _flows(trace, layout, self._thread)
        # Perfetto's timestamps are unsigned, so a trace with negative times is shifted to start at
        # 0.
        self._origin = int(trace.events.start.min(initial=0))
        self._keys: dict[str, int] = {}

    def __iter__(self) -> Iterator[Column]:
        trace = self._trace
        yield Column.of([_FIRST_OF_SEQUENCE, *self._names(), *_tracks(self._threads)])
        rows, opens, times = open_and_close_events(trace, trace.rows())
        for batch in batches(len(rows)):
            yield from self._events(
                rows[batch], np.where(opens[batch], _TYPE_BEGIN, _TYPE_END), times[batch]
            )
        instants = np.flatnonzero(np.isin(trace.events.phase, tuple(b"iI")))
        for rows in (instants[batch] for batch in batches(len(instants))):
            yield from self._events(
                rows, np.full(len(rows), _TYPE_INSTANT), trace.events.start[rows]
            )
        yield Column.of(list(self._counters()))

    def _names(self) -> Iterator[bytes]:
        events = self._trace.events
        for field, column in (
            (_INTERNED_CATEGORIES, events.category),
            (_INTERNED_NAMES, events.name),
        ):
            for name in np.flatnonzero(np.bincount(column)).tolist():
                yield _interned(field, name + 1, self._trace.names[name])

    def _events(self, rows: Ints, types: Ints, times: Ints) -> Iterator[Column]:
        not_ends = np.flatnonzero(types != _TYPE_END)
        own, events = rows[not_ends], self._trace.events
        args = _arguments(self._trace, own)
        new = [key for key in dict.fromkeys(chain.from_iterable(args)) if key not in self._keys]
        self._keys.update((key, at) for at, key in enumerate(new, len(self._keys) + 1))
        yield Column.of([_interned(_INTERNED_ANNOTATIONS, self._keys[key], key) for key in new])
        details = (
            Column.numbers(_EVENT_NAME, events.name[own] + 1),
            Column.numbers(_EVENT_CATEGORY, events.category[own] + 1),
            self._annotations(args),
            self._flow_ends(own),
        )
        event = Column.join(
            Column.numbers(_EVENT_TYPE, types),
            Column.numbers(_EVENT_TRACK, self._thread[rows] + 1),
            *(detail.scatter(not_ends, len(rows)) for detail in details),
        )
        stamp = Column.numbers(_PACKET_TIMESTAMP, times - self._origin, before=_IN_SEQUENCE)
        yield Column.join(stamp, event.nested(_PACKET_EVENT))

    def _annotations(self, args: list[dict[str, Any]]) -> Column:
        keys = np.fromiter(map(self._keys.__getitem__, chain.from_iterable(args)), np.int64)
        values = list(chain.from_iterable(map(dict.values, args)))
        is_int = [type(value) is int and -(2**63) <= value < 2**63 for value in values]
        ints = np.fromiter(compress(values, is_int), np.int64)
        mask = np.array(is_int, np.bool_)
        # The other values are mostly shapes and types, which repeat, so each is encoded once.
        others = list(compress(values, (~mask).tolist()))
        reprs = list(map(repr, others))
        encoded = {key: _value(v) for key, v in dict(zip(reprs, others, strict=True)).items()}
        annotations = Column.join(
            Column.numbers(_ANNOTATION_NAME, keys),
            Column.numbers(_ANNOTATION_INT, ints).scatter(np.flatnonzero(mask), len(keys)),
            Column.of([encoded[key] for key in reprs]).scatter(np.flatnonzero(~mask), len(keys)),
        )
        owners = np.repeat(np.arange(len(args)), np.fromiter(map(len, args), np.int64))
        return annotations.nested(_EVENT_ANNOTATION).scatter(owners, len(args))

    def _flow_ends(self, rows: Ints) -> Column:
        first = np.searchsorted(self._flow_spans, rows, "left")
        counts = np.searchsorted(self._flow_spans, rows, "right") - first
        owners = np.repeat(np.arange(len(rows)), counts)
        at = np.arange(len(owners)) + (first - np.cumsum(counts) + counts)[owners]
        return Column.fixed64(self._flow_fields[at], self._flow_ids[at]).scatter(owners, len(rows))

    def _counters(self) -> Iterator[bytes]:
        trace = self._trace
        uuids: dict[tuple[int, str], int] = {}
        for row in np.flatnonzero(trace.events.phase == COUNTER).tolist():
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
                    number(_EVENT_TYPE, _TYPE_COUNTER)
                    + number(_EVENT_TRACK, uuids[key])
                    + double(_EVENT_COUNTER_VALUE, value)
                )
                stamp = number(_PACKET_TIMESTAMP, int(trace.events.start[row]) - self._origin)
                yield _IN_SEQUENCE + stamp + nested(_PACKET_EVENT, event)


def _arguments(trace: Trace, rows: Ints) -> list[dict[str, Any]]:
    start, text = trace.events.args_at[rows], trace.arguments
    places = zip(start.tolist(), (start + trace.events.args_size[rows]).tolist(), strict=True)
    try:
        return _ARGUMENTS.decode(b"[%b]" % b",".join([text[a:b] or b"{}" for a, b in places]))
    except (ValueError, msgspec.DecodeError, RecursionError):  # such as a lone surrogate
        return [trace.args(row) for row in rows.tolist()]


def _interned(field: int, identifier: int, name: str) -> bytes:
    entry = number(1, identifier) + text(2, name)
    return _IN_SEQUENCE + nested(_PACKET_INTERNED, nested(field, entry))


def _value(value: Any) -> bytes:
    if isinstance(value, bool):
        return number(_ANNOTATION_BOOL, value)
    if isinstance(value, float):
        return double(_ANNOTATION_DOUBLE, value)
    return text(_ANNOTATION_TEXT, value if isinstance(value, str) else json.dumps(value))


def _process_uuid(pid: int) -> int:
    return (1 << 32) + pid


def _track(uuid: int, description: bytes) -> bytes:
    return _IN_SEQUENCE + nested(_PACKET_TRACK, number(_TRACK_UUID, uuid) + description)


def _tracks(threads: list[ViewerThread]) -> Iterator[bytes]:
    for pid, name in {int(thread.pid): thread.process_name for thread in threads}.items():
        process = number(_PID, pid) + text(_PROCESS_NAME, name)
        yield _track(_process_uuid(pid), nested(_TRACK_PROCESS, process))
    for at, thread in enumerate(threads):
        ids = number(_PID, int(thread.pid)) + number(_TID, int(thread.tid))
        yield _track(at + 1, nested(_TRACK_THREAD, ids + text(_THREAD_NAME, thread.name)))


def _flows(trace: Trace, layout: Layout, thread: Ints) -> tuple[Ints, Ints, Ints]:
    """Attach each end of a flow to the span around it: in Perfetto, a flow is a span's field.

    Returns those spans' rows in rising order, and for each the field's number and the flow's id.
    """
    events = trace.events
    points = np.flatnonzero(np.isin(events.phase, FLOWS) & (events.link >= 0))
    if not len(points):
        return points, points, points
    rows = np.concatenate((sorted_by_time(trace, trace.rows()), points))
    order = np.lexsort((events.start[rows], thread[rows]))
    rows, is_point = rows[order], order >= len(rows) - len(points)
    latest = np.maximum.accumulate(np.where(is_point, -1, np.arange(len(rows))))[is_point]
    points, spans = rows[is_point], rows[latest]
    spans[(latest < 0) | (thread[spans] != thread[points])] = -1
    end, outside = events.end, np.flatnonzero(spans >= 0)
    while len(outside := outside[end[spans[outside]] < events.start[points[outside]]]):
        spans[outside] = layout.parent[spans[outside]]
        outside = outside[spans[outside] >= 0]

    keys = np.stack((events.link[points], events.category[points], trace.event_ranks[points]))
    order = np.lexsort(keys)
    ids = np.empty(len(points), np.int64)
    ids[order] = np.cumsum(np.append(True, np.diff(keys[:, order]).any(axis=0)))
    fields = np.where(events.phase[points] == ord("f"), _EVENT_FLOW_END, _EVENT_FLOW)
    order = np.argsort(spans, kind="stable")
    return spans[order], fields[order], ids[order]
