"""Shows what holds a job's memory, and what grows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
import msgspec

from profd._diagnosis.memory.resources import RESOURCES, amount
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
    processes, hosts = [], {id(leak): each.process.host for each in found for leak in each.leaks}
    leaks = [{**msgspec.to_builtins(leak), "host": hosts[id(leak)]} for leak in _in_order(found)]
    for each in found:
        fields = msgspec.to_builtins(each)
        who = {key: fields["process"][key] for key in ("pid", "rank", "role", "host")}
        del fields["process"], fields["leaks"]
        processes.append(
            {**who, **fields, "snapshot": each.snapshot and snapshot_json(each.snapshot)}
        )
    return {"processes": processes, "leaks": leaks}


def print_memory(found: Sequence[ProcessMemory], with_hosts: bool, wants_snapshot: bool) -> None:
    """Of many ranks, those nearest to their limit are described."""
    explained = [each for each in found if each.finding]
    for each in sorted(explained, key=lambda e: e.seconds_to_limit or 1e30)[:_FINDINGS_SHOWN]:
        print_paragraph(f"{each.process.label.capitalize()}: {each.finding}")
    _print_leaks(_in_order(found))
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


def _in_order(found: Sequence[ProcessMemory]) -> list[Leak]:
    """Those of a resource that runs out first, and then the fastest."""
    first = {each.first_limit for each in found}
    leaks = (leak for each in found for leak in each.leaks)
    return sorted(leaks, key=lambda leak: (leak.kind not in first, -leak.bytes_per_s))


def _print_leaks(leaks: list[Leak]) -> None:
    """Ranks and workers run the same code, so each leak is shown once."""
    alike: dict[tuple[str, str, str], list[Leak]] = {}
    for leak in leaks:
        alike.setdefault((leak.kind, leak.holder, leak.where), []).append(leak)
    for number, (leak, *others) in enumerate(list(alike.values())[:_LEAKS_SHOWN], 1):
        whose = f"each of {len(others) + 1} processes" if others else f"pid {leak.pid}"
        name = styled(safe(leak.holder or "unknown"), bold=True)
        click.echo(f"\nLeak {number}: {name}, {_rate_of(leak)} in {whose}")
        if number > 1 and leak.description:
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


def _rate_of(leak: Leak) -> str:
    if leak.kind not in RESOURCES:
        return _rate(leak.bytes_per_step, leak.bytes_per_s)
    per_step, noun = leak.count_per_step or leak.bytes_per_step, RESOURCES[leak.kind].noun
    rate = amount(leak.kind, per_step or leak.count_per_s or leak.bytes_per_s)
    return f"{rate}{' of' if leak.bytes_per_s else ''} {noun}/{'step' if per_step else 's'}"


def _rate(per_step: float | None, per_s: float) -> str:
    if not per_s:
        return "none"
    return f"{size(per_s)}/s" if per_step is None else f"{size(per_step)}/step"
