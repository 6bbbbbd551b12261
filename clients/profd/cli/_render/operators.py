"""The summary's tables of host functions, operators, scopes, modules and kernels."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

import click

from profd.cli._terminal.layout import shortened
from profd.cli._terminal.table import print_table
from profd.model._text import duration
from profd.model.summary import Summary

_TABLES = {
    "Operator": ("operator", "runtime"),
    "Scope": ("scope", "data", "gc"),
    "Module": ("module",),
    "Kernel": ("kernel",),
    "Delegate event": ("delegate",),
}
_MIN_SHARE = 0.01


def print_ops(summary: Summary, rows: int, sort_by: str) -> None:
    longest = max((rank.median_step_ms or 0 for rank in summary.ranks), default=0)
    sampled = any(rank.samples for rank in summary.ranks)
    hotspots = [spot for spot in summary.hotspots if spot.step_ms >= _MIN_SHARE * longest]
    _table(
        ("Hottest lines" if sampled else "Host code", ">A step" if longest else ">Time"),
        [
            (
                f"{spot.function} ({spot.file.rpartition('/')[2]}:{spot.line})",
                duration(spot.step_ms),
            )
            for spot in hotspots[:rows]
        ],
    )
    for title, kinds in _TABLES.items():
        ops = [op for op in summary.ops if op.kind in kinds]
        if title == "Module" and summary.layers:
            continue
        ops.sort(key=attrgetter(f"{sort_by}_us"), reverse=True)
        _table(
            (title, ">Calls", ">Self", ">Total"),
            [
                (op.name, f"{op.calls:,}", duration(op.self_us / 1e3), duration(op.total_us / 1e3))
                for op in ops[:rows]
            ],
        )
    launchers = sorted((op for op in summary.ops if op.device_us), key=attrgetter("device_us"))
    _table(
        ("Launched by", ">Calls", ">On the device"),
        [
            (op.name, f"{op.calls:,}", duration((op.device_us or 0) / 1e3))
            for op in launchers[::-1][:rows]
        ],
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        click.echo()
        print_table(headings, [(shortened(name), *cells) for name, *cells in rows])
