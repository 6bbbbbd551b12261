"""Shows a job's stacks, printing each distinct stack once."""

from __future__ import annotations

from collections.abc import Sequence

import click

from profd._diagnosis.hangs.explanation import Waiting
from profd._diagnosis.hangs.frames import stack_key
from profd.agent._shared.paths import is_library
from profd.cli._terminal.layout import line_width, print_paragraph
from profd.cli._terminal.output import safe, styled
from profd.cli._terminal.table import print_table
from profd.client import HangDiagnosis, ProcessSnapshot
from profd.client._diagnose.hang_diagnosis import FROM_PY_SPY, name_processes
from profd.model import Frame, Thread
from profd.model.jobs import format_ranks

_NAMES_SHOWN = 3
_WAITS_SHOWN = 8


def print_diagnosis(diagnosis: HangDiagnosis) -> None:
    """Training threads come first, starting with those of the ranks that differ."""
    groups: dict[object, list[tuple[ProcessSnapshot, Thread]]] = {}
    children = [child for process in diagnosis.processes for child in process.children]
    for process in (*diagnosis.processes, *children):
        for thread in (each for each in process.threads if each.frames):
            key = (thread.training, stack_key(thread.frames))
            groups.setdefault(key, []).append((process, thread))
    if diagnosis.finding:
        print_paragraph(diagnosis.finding)
    print_waits(diagnosis.waits, diagnosis.culprits)
    for group in sorted(
        groups.values(), key=lambda g: (not g[0][1].training, g[0][0] not in diagnosis.differs)
    ):
        process, thread = group[0]
        owners = list({(p.host, p.pid): p for p, _ in group}.values())
        threads = _name_threads([t for _, t in group], len(owners))
        title = f"{name_processes(owners).capitalize()}: {threads}"
        same_step = process.step and all(owner.step == process.step for owner in owners)
        title += f", step {process.step}" if thread.training and same_step else ""
        title += " (read by py-spy)" * (process.source == FROM_PY_SPY)
        suspect = thread.training and process in diagnosis.differs
        click.echo()
        click.echo(styled(safe(title), bold=True, fg="red" if suspect else None))
        print_frames(thread.frames, "  ")
        for frame in thread.native_frames:
            click.echo("  " + styled(safe(f"{frame.function} ({frame.file})"), dim=True))


def print_waits(waits: Sequence[Waiting], culprits: Sequence[int]) -> None:
    """Those nearest the culprits come first. A single one is in the finding already."""
    if len(waits) < 2:
        return
    first = set(culprits)
    ordered = sorted(waits, key=lambda wait: first.isdisjoint((*wait.ranks, *wait.waits_for)))
    rows = (
        (
            format_ranks(wait.ranks),
            wait.collective,
            f"{wait.group} {wait.description}",
            format_ranks(wait.waits_for) or None,
            wait.where or None,
        )
        for wait in ordered[:_WAITS_SHOWN]
    )
    click.echo()
    print_table(("Ranks", "Wait in", "Group", "For", "Where"), rows, max_width=line_width())
    if waits[_WAITS_SHOWN:]:
        click.echo(f"And {len(waits) - _WAITS_SHOWN:,} more: --json lists all.")


def print_frames(frames: Sequence[Frame | None], indent: str) -> None:
    """Prints the outermost frame first, as a traceback does. Library frames are dimmed."""
    for frame in frames:
        is_dim = frame is None or is_library(frame.file)
        click.echo(indent + styled(safe(str(frame or "...")), dim=is_dim or None))


def _name_threads(threads: list[Thread], process_count: int) -> str:
    names = list(dict.fromkeys(each.name or f"thread {each.tid or '?'}" for each in threads))
    text = ", ".join(names[:_NAMES_SHOWN]) + ", …" * (len(names) > _NAMES_SHOWN)
    return text + (f" ({len(threads)} threads)" if len(threads) > process_count else "")
