"""Reads a Kineto or Chrome JSON trace into columns."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from profd.trace._errors import NotATrace
from profd.trace._model import METADATA, SPAN, Events, Ints, Rank
from profd.trace._queries import distributed_info
from profd.trace._readers.builder import MAX_NS, Builder, Interner
from profd.trace._readers.kineto import dialects, exports
from profd.trace._readers.kineto.chunks import Chunks, FastEvent, SlowEvent
from profd.trace._readers.kineto.impossible import without_impossible
from profd.trace._readers.stream import Warn

_BEGIN, _END = b"BE"
_NUMBER = re.compile(r"-?[0-9]{1,18}")


def read_kineto(path: Path, builder: Builder, warn: Warn) -> tuple[Events, dict[str, Any], bool]:
    """Returns the events in Unix time, the file's top-level keys, and whether it is truncated."""
    chunks = Chunks(path, warn)
    parts = [_columns(batch, builder) for batch in chunks if batch]
    events = Events.join(parts or [builder.table([])])
    del parts
    base = base_time(chunks.metadata)
    valid = (events.phase != 0) & (np.abs(events.start) < MAX_NS - base)
    valid &= (events.duration >= 0) & (events.duration < MAX_NS - base - events.start)
    if not valid.all():
        warn(f"{np.count_nonzero(~valid)} events with an impossible time or phase were left out")
        events = events.take(valid)
    events.start[:] += base
    events = _pair_begins_with_ends(events, builder, warn)
    dialects.normalise(events, builder)
    return without_impossible(events, builder, warn), chunks.metadata, chunks.cut_short


def add_kineto(path: Path, builder: Builder) -> None:
    """Add a trace file that is not part of a capture, as a rank or as those merged in it."""
    warnings: list[str] = []
    events, metadata, _ = read_kineto(path, builder, warnings.append)
    if (events.phase == METADATA).all():
        why = f" ({warnings[-1]})" if warnings else ""
        raise NotATrace(f"{path} holds no trace events{why}. Record it again.")
    for own, keys in exports.split_ranks(exports.join_lanes(events, builder), metadata, builder):
        rank = Rank(
            number=_as_int(distributed_info(keys).get("rank"), below=2**31),
            pid=host_pid(own, builder),
            host=str(keys.get("host_name", "")),
            metadata=keys,
            scopes=dialects.scopes_among_operators(own, builder),
        )
        builder.add_rank(exports.with_exported_fields(rank, builder, warnings.append), own)
    for warning in warnings:
        builder.warn(f"{path.name}: {warning}")


def base_time(metadata: Any) -> int:
    return _as_int(metadata.get("baseTimeNanoseconds"), below=MAX_NS) or 0


def _as_int(value: Any, below: int) -> int | None:
    """`value` as an int from 0 to `below`, or None. Other tools may rewrite it as "3" or 3.0."""
    digits = isinstance(value, str) and re.fullmatch("[0-9]{1,19}", value)
    if digits or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return value if type(value) is int and 0 <= value < below else None


def host_pid(events: Events, builder: Builder) -> int | None:
    """The pid of the process that ran the operators, as that process saw it."""
    host = [builder.names[name] for name in ("cpu_op", "user_annotation", "Operator")]
    rows = np.flatnonzero(np.isin(events.category, host))
    pid = builder.tracks.keys_in_order[events.track[rows[0]]][1] if len(rows) else None
    return pid if isinstance(pid, int) and 0 <= pid < 2**32 else None


def _columns(batch: Sequence[FastEvent], builder: Builder) -> Events:
    def column(values: Iterable[Any], dtype: Any) -> NDArray[Any]:
        return np.fromiter(values, dtype, len(batch))

    names = builder.names
    combinations = Interner[tuple[Any, ...]]()
    # Few distinct combinations of these occur, so one lookup per event resolves all of them.
    combination = column(
        [combinations[e.ph, e.name, e.cat, e.pid, e.tid, e.bp, e.s] for e in batch], np.intp
    )
    phase, name, category, track, extra = np.array(
        [
            (
                ord(ph) if len(ph) == 1 and ph.isascii() and ph.isalpha() else 0,
                names[name],
                names[cat],
                builder.track(_identifier(pid), _identifier(tid)),
                names[_extra(bp, s)],
            )
            for ph, name, cat, pid, tid, bp, s in combinations.keys_in_order
        ],
        np.int32,
    ).T
    if isinstance(batch[0], SlowEvent):
        slow = cast(Sequence[SlowEvent], batch)
        start = column((event.start_ns for event in slow), np.int64)
        duration = column((event.duration_ns for event in slow), np.int64)
        extra = column((names[event.extra] for event in slow), np.int32)
    else:
        start = _nanoseconds(column([event.ts for event in batch], np.float64))
        duration = _nanoseconds(column([event.dur for event in batch], np.float64))
        extra = extra[combination]
    at, size = builder.keep_arguments([event.args for event in batch])
    return Events(
        phase=phase.astype(np.uint8)[combination],
        name=name[combination],
        category=category[combination],
        track=track[combination],
        start=start,
        duration=duration,
        link=column([event.id for event in batch], np.int64),
        extra=extra,
        args_at=at,
        args_size=size,
    )


def _nanoseconds(microseconds: NDArray[np.float64]) -> Ints:
    # Multiplying first would round away the last digits of a large timestamp.
    limit = MAX_NS // 1000 + 1
    fraction, whole = np.modf(np.clip(microseconds, -limit, limit))
    result: Ints = whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)
    return result


def _identifier(value: int | str) -> int | str:
    # The 2021 schema gives one thread as "7" in its spans and as 7 in its flows.
    return int(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


@lru_cache(maxsize=16)
def _extra(binding: str, scope: str) -> str:
    return json.dumps({key: value for key, value in (("bp", binding), ("s", scope)) if value})[1:-1]


def _pair_begins_with_ends(events: Events, builder: Builder, warn: Warn) -> Events:
    """Turn each begin event and its end event into one span."""
    rows = np.flatnonzero((events.phase == _BEGIN) | (events.phase == _END))
    if not len(rows):
        return events
    open_on: dict[int, list[int]] = defaultdict(list)
    for row in rows[np.argsort(events.start[rows], kind="stable")].tolist():
        stack = open_on[events.track[row]]
        if events.phase[row] == _BEGIN:
            stack.append(row)
        elif stack:
            begin = stack.pop()
            events.duration[begin] = events.start[row] - events.start[begin]
            if more := builder.args(events, row):
                builder.add_args(events, begin, more)
        else:
            warn("end events with no begin were left out")
    if unfinished := [row for stack in open_on.values() for row in stack]:
        warn(f"{len(unfinished)} spans never end; they are drawn to the end of the trace")
        events.duration[unfinished] = events.end.max() - events.start[unfinished]
    events.phase[events.phase == _BEGIN] = SPAN
    return events.take(events.phase != _END)
