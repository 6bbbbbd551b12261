"""Limits what an agent sends to sizes and ranges that are safe to store, show and pass on.

Agents are not trusted, and one answer may cover many users' jobs. A bad value from one agent must
therefore be dropped here, before it can fail that answer for everyone.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from profd.agent._shared import reasons
from profd.model import Frame, Gauge, wire
from profd.model._collectives import Backlog, Collectives
from profd.model._memory_report import Holder, MemoryReport
from profd.v1 import agent_pb2, collectives_pb2

MAX_GAUGES = 32
"""The most gauges that are kept for one process."""
_MAX_TEXT = 1000
_MAX_ITEMS = 20
_MAX_FRAMES = 101
"""A working agent sends no more than this."""
_MAX_READING = 1e18
"""Below the limit of a uint64, since `memory_bytes` is also sent as one."""
_GAUGE_NAME = re.compile(r"[a-z][a-z0-9_]{0,55}_(bytes|seconds|ratio|total)")
_ARTIFACT_KIND = re.compile(r"[a-z][a-z0-9_]{0,31}")
_REASON_CODE = re.compile(r"[a-z0-9_]{0,64}")


def sanitize(value: Any) -> Any:
    """Truncate a text or a tuple, and replace a float that is out of range with zero."""
    if isinstance(value, float) and not (math.isfinite(value) and 0 <= value < 1e15):
        return 0.0
    if isinstance(value, tuple):
        return tuple(map(sanitize, value[:_MAX_ITEMS]))
    return value[:_MAX_TEXT] if type(value) is str else value


def sanitize_frames(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    return tuple(
        Frame(function=sanitize(frame.function), file=sanitize(frame.file), line=frame.line)
        for frame in frames[-_MAX_FRAMES:]
    )


def sanitize_collectives(message: collectives_pb2.Collectives) -> Collectives:
    record = wire.value(message, Collectives)
    calls = tuple(replace(call, time=sanitize(call.time)) for call in record.calls)
    if (backlog := record.backlog) is not None:
        backlog = Backlog(**{name: sanitize(value) for name, value in asdict(backlog).items()})
    time, problem = sanitize(record.time), sanitize(record.problem)
    return replace(record, time=time, calls=calls, problem=problem, backlog=backlog)


def sanitize_memory(message: agent_pb2.MemoryReport) -> MemoryReport:
    report = wire.value(message, MemoryReport)
    return replace(
        report,
        curve=replace(report.curve, age_s=tuple(map(sanitize, report.curve.age_s))),
        seconds=sanitize(report.seconds),
        holders=tuple(
            Holder(**{name: sanitize(value) for name, value in asdict(holder).items()})
            for holder in report.holders
        ),
        problem=sanitize(report.problem),
        skipped=sanitize(report.skipped),
    )


def sanitize_code(code: str) -> str:
    """Keep any well-formed reason code, including one that only a later version knows."""
    return code if _REASON_CODE.fullmatch(code) else reasons.UNKNOWN


def sanitize_gauges(gauges: Iterable[Gauge]) -> tuple[Gauge, ...]:
    """Keep the first valid reading for each name, for up to `MAX_GAUGES` names."""
    kept: dict[str, Gauge] = {}
    for gauge in gauges:
        if len(kept) < MAX_GAUGES and is_gauge_name(gauge.name) and is_reading(gauge.value):
            kept.setdefault(gauge.name, gauge)
    return tuple(kept.values())


def sanitize_kind(kind: str) -> str:
    """An artifact's kind, made safe for a file's name. Only `profd.trace` knows the real kinds."""
    return kind if _ARTIFACT_KIND.fullmatch(kind) else "malformed"


def is_gauge_name(name: str) -> bool:
    return bool(_GAUGE_NAME.fullmatch(name))


def is_reading(value: float) -> bool:
    """Whether a gauge's value is usable. NaN and the infinities are not."""
    return abs(value) < _MAX_READING
