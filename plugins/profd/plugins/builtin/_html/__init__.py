"""Writes the HTML report of a trace."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import msgspec

from profd._diagnosis.frames import line_label, parse_place
from profd.model.summary import PHASE_TITLES, Finding, Summary, Verdict
from profd.plugins.builtin._chrome import write_merged
from profd.plugins.builtin._html import _job
from profd.plugins.builtin._html._flames import flames
from profd.plugins.builtin._html._lanes import shared_lanes
from profd.plugins.builtin._html._moments import Moments
from profd.plugins.builtin._html._page import render
from profd.plugins.builtin._html._samples import sampled_threads
from profd.plugins.builtin._html._timeline import Drawn, timeline
from profd.plugins.builtin._source import excerpt
from profd.trace import Frame, Trace
from profd.trace._queries import event_counts
from profd.trace._summary import analyse

_SCRIPTS = (
    *("charts", "steps", "curves", "findings", "postmortem", "flame", "tables", "perfetto"),
    *("timeline", "painting", "gestures", "search", "details"),
)
# This many events make a page of about 20 MB. A larger trace is better exported on its own.
_MAX_EMBEDDED_EVENTS = 1_000_000
_MAX_LINKED_HOTSPOTS = 200


def write(trace: Trace, destination: Path, full_trace: bool, source: bool) -> None:
    report = {**_report(trace, source), "name": destination.stem}
    embed = full_trace and len(trace.events) <= _MAX_EMBEDDED_EVENTS
    embedded = _as_chrome(trace, destination.parent) if embed else b""
    destination.write_text(render("report", _SCRIPTS, report, embedded), "utf-8")


def _report(trace: Trace, source: bool) -> dict[str, Any]:
    summary, ranks = analyse(trace)
    trace, home = shared_lanes(trace)
    drawn, sampled = Drawn(trace), sampled_threads(trace, home)
    moments, started = Moments(trace, ranks, drawn, sampled), _job.job_start(trace, drawn.origin)

    def place(found: Finding | Verdict) -> dict[str, Any]:
        frame = parse_place(found.where) if found.where and source else None
        return {"moment": moments.of_finding(found), "source": frame and excerpt(frame, started)}

    postmortem = _job.postmortem(trace)
    for process in postmortem["processes"] if postmortem else ():
        process["moment"] = moments.last(process["pid"])

    return {
        "summary": msgspec.to_builtins(summary),
        "places": [place(each) for each in summary.findings or [summary.verdict]],
        "moments": [(where, moments.of_line(where)) for where in _lines_in_tables(summary)],
        "longest": {
            "shapes": [moments.of_span(each.longest) for each in summary.shapes],
            "collectives": [moments.of_span(each.longest) for each in summary.collectives],
        },
        "phases": PHASE_TITLES,
        "timeline": timeline(trace, ranks, drawn, sampled),
        "flames": list(flames(trace, drawn, sampled)),
        "histories": _job.histories(trace, drawn.origin),
        "postmortem": postmortem,
        "command": _job.command(trace),
        "time": _job.unix_time(drawn.origin),
        "events": int(event_counts(trace).sum()),
    }


def _lines_in_tables(summary: Summary) -> list[str]:
    spots = summary.hotspots[:_MAX_LINKED_HOTSPOTS]
    lines = [line_label(Frame(spot.function, spot.file, spot.line)) for spot in spots]
    return list(dict.fromkeys([*lines, *(line.where for line in summary.lines if line.where)]))


def _as_chrome(trace: Trace, folder: Path) -> bytes:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        [file] = write_merged(trace, Path(scratch, "trace.json.gz"))
        return file.read_bytes()
