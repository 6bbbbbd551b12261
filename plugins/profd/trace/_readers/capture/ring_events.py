"""Takes from a target's ring artifacts the events that its capture asked for."""

from __future__ import annotations

import re
from typing import Any

import msgspec
import numpy as np

from profd.agent._recorders.ring import layout
from profd.agent._spans.scopes import matches
from profd.model import Options
from profd.model._records import is_past
from profd.trace._errors import TraceError
from profd.trace._model import Events, Mask
from profd.trace._readers import limits
from profd.trace._readers.capture.recording import Recording
from profd.trace._readers.capture.spans import RingLine, StepLine
from profd.trace._readers.capture.window import Window
from profd.trace._readers.ring.events import Label, to_events, track_metadata, with_engine_sequences
from profd.trace._readers.ring.records import UNFINISHED, Spans, read_spans

_FIRST_ID_BESIDE_KINETO = 1 << 30
_STEP_NAME = re.compile(r"ProfilerStep#[0-9]+")
"""The job's own profiler makes these, and they would pass for the capture's steps."""
_TOKEN = re.compile(r"profd#[0-9]+")
"""A Kineto capture made these, for spans that the ring has under their own names."""
_SCOPE_OF_KIND = {layout.FUNCTION: "function", layout.BACKWARD: "backward", layout.USER: "user"}
_SCOPE_OF_CATEGORY = {"user_annotation": "user", "cpu_op": "function"}
_AGENT_LABEL = msgspec.json.Decoder(tuple[str, str, dict[str, Any] | None])


def ring_events(
    recording: Recording, pid: int, options: Options, known_tids: set[int] | None
) -> tuple[Events, Mask]:
    """The events, and which are spans that have ended. Also marks the steps that lack some.

    `known_tids` are the threads that Kineto has recorded, or None if it did not run.
    """
    own, builder = recording.spans[pid], recording.builder
    if own.ring is None or not own.steps:
        return builder.table([]), np.zeros(0, np.bool_)
    names: list[str] = []
    spans, lost = _read(recording, own.ring, names)
    window = Window.of(own.steps)
    if damaged := _steps_during(own.steps, lost):
        if known_tids is None:
            recording.overwritten = True
            for step in damaged:
                step.operators = False
        else:
            recording.warn("the ring lost some events of threads that Kineto does not record")
    unfinished = spans.end >= UNFINISHED
    spans.end[unfinished] = np.maximum(max(s.end for s in own.steps), spans.start[unfinished])
    keep = window.overlaps(spans.start, spans.end)
    keep &= ~np.isin(spans.tid, list(known_tids or ()))

    as_kind = spans.name[keep] * 8 + spans.kind[keep]
    is_used = np.bincount(as_kind) > 0
    uses, label = np.flatnonzero(is_used), np.cumsum(is_used)[as_kind] - 1
    past = own.ring.past or is_past(options)
    labels = [_label(names[use // 8], use % 8, options, past) for use in uses.tolist()]
    spans.name[keep] = label
    keep[keep] = np.array([each is not None for each in labels], np.bool_)[label]
    spans, unfinished = spans.take(keep), unfinished[keep]
    _check_arguments(spans, uses.tolist(), labels, names)
    recording.function_scopes = {
        each.name
        for use, each in zip(uses.tolist(), labels, strict=True)
        if each and each.category == "cpu_op" and use % 8 == layout.AGENT_SCOPE
    }

    first_id = 1 if known_tids is None else _FIRST_ID_BESIDE_KINETO
    shown = [each or Label("", "") for each in labels]
    events = to_events(spans, shown, unfinished, pid, first_id, builder)
    events = Events.join([events, track_metadata(events, known_tids is None, builder)])
    return events, np.append(~unfinished, np.zeros(len(events) - len(spans), np.bool_))


def _read(recording: Recording, line: RingLine, names: list[str]) -> tuple[Spans, Window]:
    """Both rings' spans, and when records were lost, in Unix time."""
    parts, lost = [], []
    for ring, first, stop in zip(layout.RINGS, line.first_chunks, line.next_chunks, strict=True):
        records, missing = recording.chunks.take(ring.id, first, stop)
        spans = read_spans(records, names)
        # A span across lost records may have been given another's end.
        parts.append(
            spans.take(~_window(missing).overlaps(spans.start, spans.end)) if missing else spans
        )
        lost += missing
    spans = with_engine_sequences(Spans.join(parts), names)
    spans.start[:] += line.clock_offset
    spans.end[spans.end < UNFINISHED] += line.clock_offset
    return spans, _window(lost, line.clock_offset)


def _window(ranges: list[tuple[int, int]], offset: int = 0) -> Window:
    times = np.array(ranges, np.int64).reshape(-1, 2) + offset
    return Window(times[:, 0], times[:, 1])


def _steps_during(steps: list[StepLine], lost: Window) -> list[StepLine]:
    start, end = np.array([(step.start, step.end) for step in steps], np.int64).T
    return [step for step, hit in zip(steps, lost.overlaps(start, end), strict=True) if hit]


def _label(text: str, kind: int, options: Options, past: bool) -> Label | None:
    """None for what the capture leaves out."""
    if kind != layout.AGENT_SCOPE:
        label = Label(text, "user_annotation" if kind == layout.USER else "cpu_op")
        scope = _SCOPE_OF_KIND[kind]
        if _STEP_NAME.fullmatch(text) or (past and _TOKEN.fullmatch(text)):
            return None
    elif not past:
        return None  # a window has the agent's scopes in its spans artifact
    else:
        try:
            label = Label(*_AGENT_LABEL.decode(text))
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None
        if label.category == "data":
            return label
        scope = _SCOPE_OF_CATEGORY.get(label.category, "")
        globs = options.scope_filters
        if not scope or (globs and not any(matches(label.name, glob) for glob in globs)):
            return None
    return label if scope in (options.scopes or (scope,)) else None


def _check_arguments(
    spans: Spans, uses: list[int], labels: list[Label | None], names: list[str]
) -> None:
    sizes = [len(names[u // 8]) if k and k.args else 0 for u, k in zip(uses, labels, strict=True)]
    if np.array(sizes, np.int64)[spans.name].sum() > limits.SCOPE_ARGUMENT_BYTES:
        raise TraceError(limits.TOO_MANY_SCOPE_ARGUMENTS)
