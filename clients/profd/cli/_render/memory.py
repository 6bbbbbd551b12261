"""Shows what holds a job's memory, and what grows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
import msgspec

from profd.cli._render.snapshots import print_snapshot, snapshot_json
from profd.cli._terminal.layout import line_width, print_paragraph
from profd.cli._terminal.output import note, safe, styled
from profd.cli._terminal.table import print_table
from profd.model import Leak, ProcessMemory, Role
from profd.model._text import size

_LEAKS_SHOWN = 4
_FINDINGS_SHOWN = 3
_HEADINGS = (
    ">Memory",
    ">Growth",
    ">Parameters",
    ">Gradients",
    ">Optimizer",
    ">Step's peak",
    ">Rest",
)


def memory_json(found: Sequence[ProcessMemory]) -> dict[str, Any]:
    processes, leaks = [], []
    for each in found:
        fields = msgspec.to_builtins(each)
        who = {key: fields["process"][key] for key in ("pid", "rank", "role", "host")}
        leaks += [{**leak, "host": each.process.host} for leak in fields.pop("leaks")]
        del fields["process"]
        processes.append(
            {**who, **fields, "snapshot": each.snapshot and snapshot_json(each.snapshot)}
        )
    return {"processes": processes, "leaks": sorted(leaks, key=lambda leak: -leak["bytes_per_s"])}


def print_memory(found: Sequence[ProcessMemory], with_hosts: bool, wants_snapshot: bool) -> None:
    """Of many ranks, those nearest to their limit are described."""
    explained = [each for each in found if each.finding]
    for each in sorted(explained, key=lambda e: e.seconds_to_limit or 1e30)[:_FINDINGS_SHOWN]:
        print_paragraph(f"{each.process.label.capitalize()}: {each.finding}")
    _print_leaks([leak for each in found for leak in each.leaks])
    if explained:
        click.echo()
        headings = (*["Host"] * with_hosts, ">PID", "Role", *_HEADINGS)
        rows = ([*[each.process.host] * with_hosts, *_cells(each)] for each in found)
        print_table(headings, rows, max_width=line_width())
    for each in found:
        if each.snapshot is not None:
            click.echo(styled(f"\n{safe(each.process.label.capitalize())}, CUDA:", bold=True))
            print_snapshot(each.snapshot)
        elif wants_snapshot and each.finding:
            note(
                f"{each.process.label.capitalize()} has no snapshot: CUDA's caching allocator "
                "is not in use, or could not be read."
            )
        for text in each.notes:
            note(f"{each.process.label.capitalize()}: {text}")


def _print_leaks(leaks: list[Leak]) -> None:
    """Ranks and workers run the same code, so each leak is shown once."""
    alike: dict[tuple[str, str, str], list[Leak]] = {}
    for leak in sorted(leaks, key=lambda leak: -leak.bytes_per_s):
        alike.setdefault((leak.kind, leak.holder, leak.where), []).append(leak)
    for number, (leak, *others) in enumerate(list(alike.values())[:_LEAKS_SHOWN], 1):
        whose = f"each of {len(others) + 1} processes" if others else f"pid {leak.pid}"
        rate = _rate(leak.bytes_per_step, leak.bytes_per_s)
        click.echo(
            f"\nLeak {number}: {styled(safe(leak.holder or 'unknown'), bold=True)}, "
            f"{rate} in {whose}"
        )
        if number > 1:
            print_paragraph(leak.description, "  What:  ")
        if leak.where:
            click.echo(f"  Where: {styled(safe(leak.where), bold=True)}")
        print_paragraph(leak.advice, "  Try:   ")


def _cells(found: ProcessMemory) -> list[object]:
    process, tensors = found.process, found.tensors
    role = (
        process.role.value
        if process.rank is None or process.role is Role.WORKER
        else f"rank {process.rank}"
    )
    growth = (
        None
        if found.growth_bytes_per_s is None
        else _rate(found.growth_bytes_per_step, found.growth_bytes_per_s)
    )
    parts = [tensors.parameters, tensors.gradients, tensors.optimizer]
    parts += (
        [found.step_peak_bytes, found.other_bytes] if tensors.parameters is not None else [None] * 2
    )
    return [
        process.pid,
        role,
        size(found.bytes),
        growth,
        *(None if n is None else size(n) for n in parts),
    ]


def _rate(per_step: float | None, per_s: float) -> str:
    if not per_s:
        return "none"
    return f"{size(per_s)}/s" if per_step is None else f"{size(per_step)}/step"
