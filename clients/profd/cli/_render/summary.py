"""Prints what the analysis found: the verdict, and then the figures behind it."""

from __future__ import annotations

import sys
from math import isclose
from statistics import fmean

import click

from profd.cli._render.findings import print_explanation, print_lines, print_other_findings
from profd.cli._render.layers import print_layers
from profd.cli._render.operators import print_ops
from profd.cli._render.rates import print_collectives, print_shapes
from profd.cli._terminal.layout import line_width
from profd.cli._terminal.output import styled
from profd.cli._terminal.table import print_columns, print_table
from profd.model._text import duration, size
from profd.model.summary import PHASE_TITLES, Device, Memory, RankSummary, Summary

ROWS = 5
_RANKS_SHOWN = 16
_BAR_WIDTH = 30
_COLOURS = {"compute-bound": "green", "unclear": "yellow"}
_SHORT_TITLES = {
    "input_ms": "input",
    "communication_ms": "comm",
    "gc_ms": "GC",
    "other_ms": "other",
}

_PEAK_LINES = 5


def print_summary(summary: Summary, rows: int = ROWS, sort_by: str = "self") -> None:
    """`rows` limits each table of operators, and `sort_by` is "self" or "total" time."""
    _print_verdict(summary)
    print_other_findings(summary)
    ranks = _ranks_to_show(summary)
    _print_steps(ranks)
    (_print_phases if len(summary.ranks) == 1 else _print_phases_by_rank)(ranks)
    _print_devices(ranks)
    print_lines(summary, rows)
    if len(ranks) < len(summary.ranks):
        click.echo(f"\nThese are {len(ranks)} of {len(summary.ranks)} ranks. --json has them all.")
    print_layers(summary, rows)
    print_ops(summary, rows, sort_by)
    print_shapes(summary, rows)
    print_collectives(summary, rows)
    click.echo()


def _print_verdict(summary: Summary) -> None:
    verdict = summary.verdict
    kind = verdict.kind if verdict.rank is None else f"{verdict.kind} (rank {verdict.rank})"
    click.echo(f"\nVerdict: {styled(kind, fg=_COLOURS.get(verdict.kind, 'red'), bold=True)}")
    print_explanation(summary.findings[0] if summary.findings else verdict)


def _ranks_to_show(summary: Summary) -> list[RankSummary]:
    """The first few ranks, and the one that the verdict blames."""
    blamed = summary.verdict.rank
    return [
        rank
        for at, rank in enumerate(summary.ranks)
        if at < _RANKS_SHOWN or (blamed is not None and rank.rank == blamed)
    ]


def _print_columns(
    ranks: list[RankSummary], columns: dict[str, list[str | None]], caption: str = ""
) -> None:
    """Print a table with a row for each rank."""
    labels: list[str | None] = [rank.label.removeprefix("rank ") for rank in ranks]
    keys = {"Rank": labels} if len(ranks) > 1 else {}
    if any(map(any, columns.values())):
        numeric = {f">{title}": cells for title, cells in {**keys, **columns}.items()}
        print_columns(numeric, caption, key_columns=len(keys), max_width=line_width())


def _print_steps(ranks: list[RankSummary]) -> None:
    times = [[step.duration_ms for step in rank.steps if step.finished] for rank in ranks]
    if any(rank.samples for rank in ranks):
        click.echo("\nThere are no steps or operators: times are estimates from stack samples.")
    elif ranks and not any(times):
        click.echo("\nThe trace has no steps, so times are of all of it.")
    columns: dict[str, list[str | None]] = {"Steps": [f"{len(t):,}" if t else None for t in times]}
    if any(len(own) > 1 for own in times):
        columns["Median"] = [duration(rank.median_step_ms) for rank in ranks]
        columns["Fastest"] = [duration(min(own, default=None)) for own in times]
        columns["Slowest"] = [duration(max(own, default=None)) for own in times]
    else:
        columns["Length"] = [duration(own[0]) if own else None for own in times]
    before = [duration(r.normal_step_ms) if r.slowdown else None for r in ranks]
    by_means = [_compares_means(rank) for rank in ranks]
    if any(by_means):
        means = zip(times, by_means, strict=True)
        columns["Mean"] = [duration(fmean(own)) if chosen else None for own, chosen in means]
    columns["Mean before" if all(by_means) else "Before capture"] = before
    columns["Slowdown"] = [f"{r.slowdown:.2f}×" if r.slowdown else None for r in ranks]
    columns["Profiler"] = [f"~{duration(r.profiler_ms)}" if r.profiler_ms else None for r in ranks]
    columns["Of peak FLOP/s"] = [f"{r.utilization:.1%}" if r.utilization else None for r in ranks]
    columns["Delegates"] = [_per_step(rank, rank.delegate_us) for rank in ranks]
    for device in sorted({memory.device for rank in ranks for memory in rank.memory}):
        peaks = [{memory.device: size(memory.peak_bytes) for memory in r.memory} for r in ranks]
        columns[f"Peak {device}"] = [own.get(device) for own in peaks]
    _print_columns(ranks, columns)
    _print_peak([memory for rank in ranks for memory in rank.memory])


def _compares_means(rank: RankSummary) -> bool:
    """Whether its slowdown is that of the mean step, and not of the median."""
    if not (rank.slowdown and rank.normal_step_ms and rank.median_step_ms):
        return False
    return not isclose(rank.slowdown * rank.normal_step_ms, rank.median_step_ms)


def _print_peak(found: list[Memory]) -> None:
    """The highest, by line."""
    top = max(found, key=lambda memory: memory.peak_bytes, default=None)
    if top is not None and any(site.where for site in top.sites):
        rows = (
            (s.where or "(unknown)", size(s.bytes), f"{s.blocks:,}")
            for s in top.sites[:_PEAK_LINES]
        )
        click.echo()
        print_table(
            (f"At the peak on {top.device}", ">In use", ">Blocks"), rows, max_width=line_width()
        )


def _per_step(rank: RankSummary, microseconds: float | None) -> str | None:
    if microseconds is None:
        return None
    return duration(microseconds / 1e3 / (len(rank.steps) or 1)) + ("/step" if rank.steps else "")


def _print_phases(ranks: list[RankSummary]) -> None:
    [rank] = ranks
    times = {title: getattr(rank.phases, name, 0) for name, title in PHASE_TITLES.items()}
    if not (whole := sum(times.values())):
        return
    if rank.device:
        _print_phases_with_device(rank, rank.device)
        return
    bar = min(_BAR_WIDTH, line_width() - 40) if "utf" in (sys.stdout.encoding or "").lower() else 0
    rows = [
        (title, duration(time), f"{time / whole:.0%}", "█" * round(bar * time / whole))
        for title, time in times.items()
        if time
    ]
    click.echo()
    headings = ("Mean step" if rank.steps else "Whole trace", f">{duration(whole)}", ">100%", "")
    print_table(headings, rows)


def _print_phases_with_device(rank: RankSummary, device: Device) -> None:
    columns = (rank.phases, device.busy_phases, device.idle_phases)
    rows = [(title, [getattr(c, name) for c in columns]) for name, title in PHASE_TITLES.items()]
    rows.append(("in all", [sum(times[at] for _, times in rows) for at in range(len(columns))]))
    click.echo()
    print_table(
        ("Mean step" if rank.steps else "Whole trace", ">Host", ">Work launched", ">Device idle"),
        [
            (title, *(duration(t) if t else None for t in times))
            for title, times in rows
            if any(times)
        ],
    )


def _print_phases_by_rank(ranks: list[RankSummary]) -> None:
    columns: dict[str, list[str | None]] = {}
    for name, title in PHASE_TITLES.items():
        times = [getattr(rank.phases, name, 0) for rank in ranks]
        heading = _SHORT_TITLES.get(name, title)
        columns[heading[0].upper() + heading[1:]] = [duration(t) if t else None for t in times]
    _print_columns(ranks, columns, "The host's mean step:" * any(rank.device for rank in ranks))


def _print_devices(ranks: list[RankSummary]) -> None:
    titles = ("Device span", "Busy", "Idle", "Compute", "Comm", "Overlapped")
    rows: list[list[str | None]] = []
    for device in (rank.device for rank in ranks):
        if device is None:
            rows.append([None] * len(titles))
            continue
        times = device.span_us, device.busy_us, device.idle_us, device.compute_us, device.comm_us
        overlap = f"{device.overlap_us / device.comm_us:.1%}" if device.comm_us else None
        rows.append([*(duration(time / 1e3) if time else None for time in times), overlap])
    columns = {title: [row[at] for row in rows] for at, title in enumerate(titles)}
    _print_columns(ranks, columns, "The whole trace, in which work that it lacks counts as idle:")
