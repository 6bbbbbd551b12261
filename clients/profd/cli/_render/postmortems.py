"""Shows why a job ended, on one screen."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import Any

import click
import msgspec

from profd._diagnosis.deaths.order import describe_end, lost_its_peers, one_line, signal_name
from profd._diagnosis.hangs.frames import abridged
from profd.cli._render.gauges import MEMORY, format_gauge
from profd.cli._render.stacks import print_frames, print_waits
from profd.cli._terminal.layout import line_width, print_paragraph, shortened
from profd.cli._terminal.output import safe, styled
from profd.cli._terminal.table import print_table
from profd.client import DeathDiagnosis
from profd.model import Death, Postmortem
from profd.model._postmortems import CLEAN, LAUNCHER, MemoryReading
from profd.model._text import clock_time, duration, plural, size, without_folders

_FRAMES = 6
_THREADS = 2
_ROWS = 6
_OPERATORS = 6
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 24


def diagnosis_json(diagnosis: DeathDiagnosis) -> dict[str, Any]:
    document: dict[str, Any] = msgspec.to_builtins(diagnosis)
    for process in document["processes"]:
        del process["collectives"], process["last_call"]  # `waits` has what they show
        process["pid"] = process["pid"] or None
    return document


def print_list(diagnoses: Sequence[DeathDiagnosis]) -> None:
    rows = (
        (
            each.id,
            clock_time(min(death.time for death in each.processes)),
            _name(each.processes),
            each.processes[0].restart,
            len(each.processes),
            each.finding.partition(". ")[0].rstrip("."),
        )
        for each in diagnoses
    )
    print_table(("ID", "Time", "Job", ">Restart", ">Ended", "What happened"), rows)


def print_diagnosis(
    diagnosis: DeathDiagnosis, earlier: Sequence[Postmortem] = (), whole_stacks: bool = False
) -> None:
    first, is_stored = diagnosis.processes[0], bool(diagnosis.id)
    if is_stored:
        about = (clock_time(first.time), _name(diagnosis.processes), first.host)
        restart = f", restart {first.restart}" if first.restart else ""
        title = f"Post-mortem {diagnosis.id}: {', '.join(about)}{restart}"
        click.echo(styled(safe(title), bold=True))
    print_paragraph(diagnosis.finding)
    if is_stored:
        for death in diagnosis.processes if whole_stacks else [first]:
            _print_death(death, whole_stacks)
    if is_stored and diagnosis.processes[1:]:
        _print_processes(diagnosis.processes)
    elif not is_stored:
        print_waits(diagnosis.waits, diagnosis.culprits)
    if diagnosis.notes or diagnosis.capture_id or earlier:
        click.echo()
    for text in diagnosis.notes:
        print_paragraph(text, "Note: ")
    if diagnosis.capture_id:
        owner = next(d for d in diagnosis.processes if d.capture_id == diagnosis.capture_id)
        host = f" (on {safe(owner.host)})" * (len({d.host for d in diagnosis.processes}) > 1)
        shown = safe(diagnosis.capture_id)
        click.echo(
            f"Its last steps: profctl show {shown}, or profctl open {shown} for the report{host}"
        )
    if earlier:
        ids = ", ".join(each.id for each in earlier[-5:]) + ", …" * (len(earlier) > 5)
        print_paragraph(f"It has {plural(len(earlier), 'earlier post-mortem')}: {ids}.")


def _name(deaths: Sequence[Death]) -> str:
    """A spawned process's own command line says nothing."""
    commands = (death.command for death in deaths if "multiprocessing.spawn" not in death.command)
    return deaths[0].job or shortened(next(commands, deaths[0].command))


def _print_death(death: Death, whole_stacks: bool) -> None:
    if death.cause == CLEAN:
        return
    click.echo()
    click.echo(
        styled(safe(f"{death.label[:1].upper()}{death.label[1:]}: {_end(death)}"), bold=True)
    )
    if death.steps:
        times = [step.duration_ms for step in death.steps]
        numbers = f"{death.steps[0].step}-{death.steps[-1].step}"
        text = f"{numbers} took {duration(median(times))}, the last {duration(times[-1])}"
        print_paragraph(f"{_curve(times)}  {text}", "  Steps:  ")
    if death.memory:
        limit = death.memory_limit_bytes
        text = _memory(death.memory) + (f", with a limit of {size(limit)}" if limit else "")
        print_paragraph(text, "  Memory: ")
    if death.device_memory:
        print_paragraph(_memory(death.device_memory), "  Device: ")
    if gauges := [g for g in death.gauges if g.name != MEMORY and g.value]:
        print_paragraph(
            ", ".join(f"{g.name} {format_gauge(g.name, g.value)}" for g in gauges), " " * 10
        )
    if names := [shortened(name) for name in death.operators]:
        shown = names if len(names) <= _OPERATORS else [*names[:2], "…", *names[-3:]]
        print_paragraph(" > ".join(shown), "  Open:   ")
    if death.frames:
        age = death.where_age_s
        title = "Traceback" if death.exception else "Stack at the end"
        click.echo(
            f"  {title}:" if age is None else f"  Last seen, {duration(age * 1e3)} before the end:"
        )
        print_frames(death.frames if whole_stacks else abridged(death.frames, _FRAMES), "    ")
    if lost_its_peers(death) and death.exception:  # the finding quotes any other
        print_paragraph(one_line(death.exception), "  Raised: ")
    others = [sample for sample in death.threads if not sample.thread.training]
    for sample in others if whole_stacks else others[:_THREADS]:
        name = shortened(sample.thread.name) or f"thread {sample.thread.tid}"
        click.echo(f"  {safe(name)}, {duration(sample.age_s * 1e3)} before the end:")
        print_frames(sample.thread.frames if whole_stacks else sample.thread.frames[-1:], "    ")
    if not whole_stacks and (len(others) > _THREADS or len(death.frames) > _FRAMES):
        click.echo("  --stacks shows every thread and frame.")
    for text in death.notes:
        print_paragraph(text, "  Note:   ")


def _print_processes(deaths: Sequence[Death]) -> None:
    began, several_hosts = min(d.time for d in deaths), len({d.host for d in deaths}) > 1
    rows = [
        (
            "launcher" if death.role == LAUNCHER else death.rank,
            f"{death.host} {death.pid}" if several_hosts else death.pid,
            f"+{death.time - began:.2f} s",
            death.step or None,
            "lost its peers" if lost_its_peers(death) else describe_end(death).removeprefix("was "),
            ("* " if _is_sampled(death) else "") + without_folders(death.where),
        )
        for death in deaths[:_ROWS]
    ]
    click.echo()
    print_table((">Rank", ">Pid", ">Time", ">Step", "End", "Where"), rows, max_width=line_width())
    if any(map(_is_sampled, deaths[:_ROWS])):
        click.echo("* It was last seen there, and may have gone on before it ended.")
    if deaths[_ROWS:]:
        click.echo(f"And {len(deaths) - _ROWS:,} more: --json lists all.")


def _is_sampled(death: Death) -> bool:
    return bool(death.where) and death.where_age_s is not None


def _end(death: Death) -> str:
    if death.signal is not None:
        return signal_name(death.signal)
    return "status unknown" if death.exit_status is None else f"exit status {death.exit_status}"


def _memory(readings: Sequence[MemoryReading]) -> str:
    """Older readings lie further apart, so the curve is drawn from even times."""
    span = readings[0].age_s - readings[-1].age_s
    ages = (readings[0].age_s - span * at / (_CURVE_WIDTH - 1) for at in range(_CURVE_WIDTH))
    values = [min(readings, key=lambda reading: abs(reading.age_s - age)).bytes for age in ages]
    growth = f"{size(readings[0].bytes)} to {size(readings[-1].bytes)} over {span:,.0f} s"
    return f"{_curve(values)}  {growth}"


def _curve(values: Sequence[float]) -> str:
    """It starts from zero, so that noise does not look like growth."""
    top = max(values) or 1
    return "".join(_BARS[round(max(value, 0) / top * (len(_BARS) - 1))] for value in values)
