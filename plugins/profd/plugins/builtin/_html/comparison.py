"""Writes the page that compares two runs, for `profctl diff` and `profctl compare`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from profd._diagnosis.frames import parse_place
from profd.model._text import duration, size
from profd.model.diff import FindingChange, LineChange, MemoryChange
from profd.plugins.builtin._html._series import Series, loss_chart, step_chart
from profd.plugins.builtin._saving import save_page
from profd.plugins.builtin._source import excerpt

_SCRIPTS = ("charts", "curves", "findings", "changes", "sides")
_MAX_LINES = 50


class Comparison(Struct, frozen=True, kw_only=True):
    """All that the page shows. Each pair has A's and then B's. Writing it masks its secrets."""

    title: str
    sentences: Sequence[str]
    """The answer. The first is the headline."""
    names: tuple[str, str]
    steps: tuple[Series, Series]
    """Each step's number and milliseconds. The page's means are those of all these."""
    losses: tuple[Series, Series] | None = None
    lines: Sequence[LineChange] = ()
    """Largest change first."""
    findings: Sequence[FindingChange] = ()
    memory: Sequence[MemoryChange] = ()
    warnings: Sequence[str] = ()
    started: tuple[float | None, float | None] = (None, None)
    """When each side read its code, in Unix time. Source that has changed since is marked."""
    commands: Sequence[str] = ()
    """If the names are not."""
    versions: Sequence[str] = ()


def write_comparison(comparison: Comparison, path: Path) -> None:
    """If it fails, it raises `Invalid` and changes no file."""
    save_page("comparison", _SCRIPTS, _data(comparison), path)


def _data(comparison: Comparison) -> dict[str, Any]:
    started = comparison.started
    return {
        "title": comparison.title,
        "sentences": list(comparison.sentences),
        "names": comparison.names,
        "warnings": list(comparison.warnings),
        "steps": step_chart(comparison.steps),
        "losses": comparison.losses and loss_chart(comparison.losses),
        "lines": [_line(line, started) for line in comparison.lines[:_MAX_LINES]],
        "lines_left_out": len(comparison.lines[_MAX_LINES:]),
        "findings": [_finding(change, started) for change in comparison.findings],
        "memory": [_memory(change) for change in comparison.memory],
    }


def _line(line: LineChange, started: Sequence[float | None]) -> dict[str, Any]:
    side = 1 if line.b_ms else 0
    return {
        "where": line.where,
        "values": (line.a_ms, line.b_ms),
        "figures": (duration(line.a_ms), duration(line.b_ms)),
        "change": ("-" if line.change_ms < 0 else "+") + duration(abs(line.change_ms)),
        "is_better": line.change_ms < 0,
        "noise": None if line.noise_ms is None else duration(line.noise_ms),
        "source": _source(line.where, started[side]),
    }


def _finding(change: FindingChange, started: Sequence[float | None]) -> dict[str, Any]:
    sides = [side for side in (change.a, change.b) if side]
    finding, gains = sides[-1], [side.saves_ms for side in sides]
    return {
        "status": change.status,
        "cause": finding.cause,
        "rank": finding.rank,
        "headline": finding.headline,
        "evidence": finding.evidence,
        "advice": finding.advice if change.b else "",
        "cost": " → ".join(map(duration, gains)) if any(gains) else None,
        "where": finding.where,
        "source": _source(finding.where, started[1 if change.b else 0]),
    }


def _memory(change: MemoryChange) -> dict[str, Any]:
    a, b = change.a_bytes, change.b_bytes
    return {
        "name": change.name,
        "values": (a, b),
        "figures": [None if side is None else size(side) for side in (a, b)],
        "change": None if a is None or b is None else ("-" if b < a else "+") + size(abs(b - a)),
        "significance": change.significance,
    }


def _source(where: str | None, started: float | None) -> dict[str, Any]:
    frame = parse_place(where) if where else None
    return excerpt(frame, started) if frame else {}
