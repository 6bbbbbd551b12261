"""Shows runs, and one job's pace over time."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

import click

from profd._diagnosis.history.buckets import join
from profd._diagnosis.history.changes import in_force
from profd._diagnosis.history.jobs import telling_ranks
from profd._diagnosis.history.wording import headline
from profd.cli._render.gauges import MEMORY, format_gauge, heading_of
from profd.cli._render.steps import bars
from profd.cli._terminal.layout import line_width, print_paragraph, shortened
from profd.cli._terminal.output import note, safe, styled
from profd.cli._terminal.table import print_table
from profd.model import PaceChange, Run
from profd.model._command import program
from profd.model._text import clock_time, duration, percent, time_span, without_folders

_SHOWN_CHANGES = 9
_HEADROOM = 2.0
_NOTABLE = 0.05
_VARIED = 1.25


def print_runs(runs: Sequence[Run], with_hosts: bool) -> None:
    columns: dict[str, Sequence[object]] = {
        "Run": [run.id for run in runs],
        "Host": [run.host * with_hosts for run in runs],
        ">PID": [run.pid for run in runs],
        ">Rank": [None if run.rank is None else str(run.rank) for run in runs],
        ">Attempt": [run.attempt for run in runs],
        "Started": [clock_time(run.started) for run in runs],
        "Ended": [clock_time(run.ended) if run.ended else "live" for run in runs],
        ">Steps": [f"{run.steps:,}" for run in runs],
        ">Mean": [duration(run.step_ms) for run in runs],
        "Change": [_briefly(run) for run in runs],
        "Command": [shortened(program(run.command)) for run in runs],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    print_table(list(columns), zip(*columns.values(), strict=True))


def print_job(runs: Sequence[Run], with_hosts: bool) -> None:
    """One run, or the ranks and attempts of one job. The chart has one rank of each attempt."""
    charted = telling_ranks(runs)
    last = charted[-1]
    changes = [change for run in charted for change in run.changes]
    if len(runs) > 1:
        print_runs(runs, with_hosts)
    else:
        state = f"ended at {clock_time(last.ended)}" if last.ended else "live"
        host = f" on {last.host}" * with_hosts
        title = f"{last.id}: {last.label}{host}, {last.steps:,} steps, {state}"
        click.echo(styled(safe(title), bold=True))
        click.echo(safe(shortened(last.command)))
    click.echo()
    if len(runs) > len(charted):
        click.echo(styled(f"{last.label.capitalize()}'s mean step", bold=True))
    for line in _chart(charted, changes[-_SHOWN_CHANGES:], line_width()):
        click.echo(line)
    _print_gauges(last)
    click.echo()
    for run in charted:
        _print_gaps(run, is_alone=len(charted) == 1)
    if len(changes) > _SHOWN_CHANGES:
        click.echo(f"These are the last {_SHOWN_CHANGES} of its changes. --json and -o have all.")
    for number, change in enumerate(changes[-_SHOWN_CHANGES:], 1):
        _print_change(change, f"{number}. ", max(run.rank or 0 for run in runs) > 0)
    if not changes:
        print_paragraph(_steady(last))
    for text in dict.fromkeys(run.note for run in runs if run.note):
        note(text)


def _briefly(run: Run) -> str | None:
    if (change := in_force(run.changes)) is None:
        return "recovered" if any(each.is_slower for each in run.changes) else None
    return f"{change.after_ms / (change.before_ms or 1) - 1:+.0%} since {clock_time(change.at)}"


def _chart(runs: Sequence[Run], changes: Sequence[PaceChange], width: int) -> list[str]:
    """A column is the mean step of its time. One far above the others is cut off."""
    if not (buckets := [bucket for run in runs for bucket in run.buckets]):
        return []
    start, end = min(b.start for b in buckets), max(b.end for b in buckets)
    count = max(width - 12, 10)
    stride = (end - start) / count
    seconds, steps = [0.0] * count, [0.0] * count

    def column(moment: float) -> int:
        return min(max(int((moment - start) / stride), 0), count - 1)

    for bucket in buckets:
        for at in range(column(bucket.start), column(bucket.end) + 1):
            part = min(bucket.end, start + (at + 1) * stride) - max(
                bucket.start, start + at * stride
            )
            seconds[at] += max(part, 0)
            steps[at] += max(part, 0) / bucket.seconds * bucket.steps
    means = [1e3 * time / n if n else 0 for time, n in zip(seconds, steps, strict=True)]
    levels = [ms for change in changes for ms in (change.before_ms, change.after_ms)]
    top = min(max(means), _HEADROOM * max([median(b.step_ms for b in buckets), *levels]))
    lines, margin = bars(means, top), len(duration(top)) + 2
    marks = [" "] * count
    for number, change in enumerate(changes, 1):
        marks[column(change.at)] = str(number)
    first, last = clock_time(start), clock_time(end)
    lines += [" " * margin + "".join(marks).rstrip()] * bool(changes)
    return [*lines, f"{'':{margin}}{first} {last:>{max(count - len(first) - 1, 0)}}"]


def _print_gauges(run: Run) -> None:
    """In its first and its latest fifth."""
    if not run.buckets:
        return
    fifth = max(len(run.buckets) // 5, 1)
    ends = join(run.buckets[:fifth]), join(run.buckets[-fifth:])
    rows = [["Mean step", *(duration(each.step_ms) for each in ends)]]
    for name, times in (
        ("Wait for input", [each.input_s for each in ends]),
        ("Wait for a core", [each.core_wait_s for each in ends]),
    ):
        shares = [t and t / each.seconds for t, each in zip(times, ends, strict=True)]
        rows += [[name, *map(percent, shares)]] * any((share or 0) > _NOTABLE for share in shares)
    readings = [{gauge.name: gauge.value for gauge in each.gauges} for each in ends]
    for name in sorted(readings[0] | readings[1], key=lambda name: name != MEMORY):
        if any(each.get(name) for each in readings):
            cells = (format_gauge(name, each[name]) if name in each else "-" for each in readings)
            rows.append([heading_of(name), *cells])
    click.echo()
    print_table(("", ">At first", ">At last"), rows)


def _print_gaps(run: Run, is_alone: bool) -> None:
    if run.lost_s is not None:
        others = f" `profctl history --job {run.job}` shows all attempts." * is_alone
        print_paragraph(
            f"Attempt {run.attempt} took its first step at {clock_time(run.first_step_at)}, "
            f"{time_span(run.lost_s)} after the last step of the one before.{others}",
            "Restart: ",
        )
    for gap in run.gaps:
        print_paragraph(f"{clock_time(gap.start)} to {clock_time(gap.end)}. {gap.reason}", "Gap: ")
    idle = (run.ended or run.seen) - run.last_step_at
    if idle > max(60, 10 * (run.step_ms or 0) / 1e3):
        now = "" if run.ended else f" `profctl stacks --pid {run.pid}` shows where it is."
        print_paragraph(f"No step ended in its last {time_span(idle)}.{now}")


def _print_change(change: PaceChange, prefix: str, has_ranks: bool) -> None:
    indent = " " * len(prefix)
    print_paragraph(headline(change), styled(prefix, bold=True))
    behind = has_ranks and change.rank is not None and change.is_slower
    print_paragraph(f"Rank {change.rank} fell behind. " * behind + change.finding, indent)
    if change.where:
        print_paragraph(change.where, f"{indent}Where: ")
    for line in change.lines:
        times = f"{duration(line.before_ms)} → {duration(line.after_ms)}"
        print_paragraph(
            f"{times}  {without_folders(line.where)} ({line.state})", f"{indent}Line:  "
        )
    if change.advice:
        print_paragraph(change.advice, f"{indent}Try:   ")


def _steady(run: Run) -> str:
    paces = sorted(bucket.step_ms for bucket in run.buckets)
    text = "No lasting change in the job's pace was found."
    if run.last_step_at - run.first_step_at < 30:
        return f"{text} Finding one takes at least 30 s of steps."
    if len(paces) >= 10 and (high := paces[-len(paces) // 5]) > _VARIED * paces[len(paces) // 5]:
        text += (
            f" Its steps have varied, mostly between {duration(paces[len(paces) // 5])} and "
            f"{duration(high)}, but no line stood out for long. A busy machine or work that "
            "recurs looks like that."
        )
    return text
