"""Shows step histories."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec

from profd.cli._render.gauges import MEMORY, extra_gauges, gauge_cells, gauge_headings, gauge_names
from profd.cli._terminal.layout import line_width, print_paragraph
from profd.cli._terminal.output import safe, styled
from profd.cli._terminal.table import print_table
from profd.client import step_statistics
from profd.client._diagnose.rules import has_slow_step
from profd.model import Process, ProcessSteps, Step
from profd.model._text import duration, percent, plural

_BLOCKS = " ▁▂▃▄▅▆▇█"
_PLOT_HEIGHT = 5
_SLOWEST_SHOWN = 5
_LIVE_ONLY = ("data_wait_ms", "gc_ms", "memory_bytes", "data_wait_share", "gc_share")


def print_steps(histories: Sequence[ProcessSteps], with_hosts: bool) -> None:
    """Print a row for each process, and plot the process that has the longest step."""
    if not histories:
        return
    gauges = gauge_names(history.process for history in histories)
    headings = [">PID", ">Rank", ">Steps", ">p50", ">p90", ">p99", ">Max", ">Input", ">GC"]
    print_table(
        ["Host"] * with_hosts + headings + gauge_headings(gauges),
        [[h.process.host] * with_hosts + _row(h, gauges) for h in histories],
        key_columns=1 + with_hosts,
    )
    worst = max(histories, key=lambda history: max(step.duration_ms for step in history.steps))
    click.echo()
    if len(histories) > 1:
        who = worst.process.label.capitalize() + on_host(worst.process, with_hosts)
        click.echo(styled(f"{who} has the longest step", bold=True))
    for line in plot(worst.steps, line_width()):
        click.echo(line)
    click.echo()
    slowest = sorted(worst.steps, key=lambda step: -step.duration_ms)[:_SLOWEST_SHOWN]
    shown = 2 if worst.ended else 4
    rows = [(s.step, *map(duration, (s.duration_ms, s.data_wait_ms, s.gc_ms))) for s in slowest]
    print_table((">Slowest", ">Length", ">Input", ">GC")[:shown], [row[:shown] for row in rows])
    if not worst.ended:
        _print_advice(worst, with_hosts)


def steps_json(histories: Sequence[ProcessSteps], with_hosts: bool) -> dict[str, Any]:
    """Each gauge is a key under its own name: of every step, and of the process for the latest."""
    steps, processes = [], []
    for history in histories:
        process = history.process
        who: dict[str, Any] = {"pid": process.pid, "rank": process.rank}
        who.update({"host": process.host} if with_hosts else {})
        for step in history.steps:
            fixed = _known({**who, **msgspec.to_builtins(step)}, history)
            steps.append(_with_gauges(fixed, dict(_readings_at(history, step.step))))
        statistics = msgspec.to_builtins(step_statistics(history.steps))
        fixed = _known({**who, **statistics, "ended": history.ended}, history)
        processes.append(_with_gauges(fixed, extra_gauges(process)))
    return {"steps": steps, "processes": processes}


def on_host(process: Process, with_hosts: bool) -> str:
    """The words that follow a pid, or a command that takes one, in a result from many hosts."""
    return f" on {safe(process.host)}" if with_hosts else ""


def plot(steps: Sequence[Step], width: int) -> list[str]:
    """A bar chart. Each column shows the longest of its steps, so a single stall stays visible."""
    top = max(step.duration_ms for step in steps) or 1
    margin = len(duration(top))
    stride = math.ceil(len(steps) / max(width - margin - 2, 10))
    starts = range(0, len(steps), stride)
    columns = [max(step.duration_ms for step in steps[i : i + stride]) for i in starts]
    lines = bars([column or top / 1e3 for column in columns], top)
    scale = f", {plural(stride, 'step')} a column" if stride > 1 and width > 60 else ""
    return [*lines, f"{'':{margin}}  steps {steps[0].step}–{steps[-1].step}{scale}"]


def bars(columns_ms: Sequence[float], top: float) -> list[str]:
    """A chart's rows, with its axis. Only a column of zero is left empty."""
    eighths = [ms and max(round(ms / top * _PLOT_HEIGHT * 8), 1) for ms in columns_ms]
    lines = []
    for row in reversed(range(_PLOT_HEIGHT)):
        label = {_PLOT_HEIGHT - 1: duration(top), 0: "0"}.get(row, "")
        cells = "".join(_BLOCKS[int(min(max(height - 8 * row, 0), 8))] for height in eighths)
        lines.append(f"{label:>{len(duration(top))}} │{cells}".rstrip())
    return lines


def _row(history: ProcessSteps, gauges: Sequence[str]) -> list[Any]:
    process, stats = history.process, step_statistics(history.steps)
    return [
        *(process.pid, process.rank, stats.count),
        *map(duration, (stats.p50_ms, stats.p90_ms, stats.p99_ms, stats.max_ms)),
        *(None if history.ended else percent(s) for s in (stats.data_wait_share, stats.gc_share)),
        *gauge_cells(process, gauges),
    ]


def _known(fields: dict[str, Any], history: ProcessSteps) -> dict[str, Any]:
    return {k: None if history.ended and k in _LIVE_ONLY else v for k, v in fields.items()}


def _readings_at(history: ProcessSteps, step: int) -> Iterator[tuple[str, float]]:
    for series in history.series:
        if series.name != MEMORY and 0 <= step - series.first_step < len(series.values):
            yield series.name, series.values[step - series.first_step]


def _with_gauges(fixed: dict[str, Any], readings: dict[str, float]) -> dict[str, Any]:
    """A gauge never replaces a fixed key. JSON cannot hold a reading that is not finite."""
    usable = (name for name, value in readings.items() if math.isfinite(value))
    return {**fixed, **{name: readings[name] for name in usable if name not in fixed}}


def _print_advice(history: ProcessSteps, with_hosts: bool) -> None:
    process = history.process
    where = on_host(process, with_hosts)
    if process.stalled:
        click.echo()
        print_paragraph(
            f"Step {process.step} has been running for {process.since_step_s:.0f} s. "
            f"`profctl stacks --pid {process.pid}`{where} shows where it is."
        )
    elif has_slow_step(history):
        click.echo()
        print_paragraph(
            f"To have the next stall explained{where}: profctl watch --pid {process.pid}"
        )
