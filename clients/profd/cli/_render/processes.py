"""Tables of processes, grouped by job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import click

from profd.cli._render.gauges import gauge_cells, gauge_headings, gauge_names
from profd.cli._terminal.output import safe, styled
from profd.cli._terminal.table import print_table
from profd.model import Process, Role, jobs
from profd.model._text import duration, percent, plural


def sort_processes(processes: list[Process]) -> list[Process]:
    """Sorts by job and rank, and puts each worker after its trainer."""
    known = {(process.host, process.pid): process for process in processes}

    def sort_key(process: Process) -> tuple[Any, ...]:
        owner = known.get((process.host, process.parent or 0), process)
        rank = -1 if owner.rank is None else owner.rank
        return not owner.job, owner.job, rank, owner.host, owner.pid, owner is not process

    return sorted(processes, key=sort_key)


def print_roles(processes: list[Process], with_hosts: bool) -> None:
    headings = (">PID", "Role", ">Rank", ">Step", ">Step time", "Status", "Command")
    _print_jobs(processes, with_hosts, headings, _role_row)


def print_step_times(processes: list[Process], with_hosts: bool, job: str | None) -> None:
    gauges = gauge_names(processes)
    headings = [">PID", ">Rank", ">Step", ">Median", ">Longest", ">Input", ">GC"]
    headings += [*gauge_headings(gauges), "Status"]
    _print_jobs(processes, with_hosts, headings, lambda process: _step_time_row(process, gauges))
    if not processes:
        click.echo(safe(no_processes_message(job)))


def no_processes_message(job: str | None) -> str:
    if job is None:
        return "No job has an agent. Start one with `profctl run -- python train.py`."
    return f"No process of the job {job!r} has an agent. Leave --job out to see them all."


def _print_jobs(
    processes: list[Process],
    with_hosts: bool,
    headings: Sequence[str],
    row: Callable[[Process], tuple[object, ...]],
) -> None:
    groups = [list(group) for _, group in groupby(processes, lambda process: process.job)]
    for group in groups:
        if group is not groups[0]:
            click.echo()
        if group[0].job or len(groups) > 1:
            click.echo(styled(_title(group), fg="cyan"))
        if with_hosts:
            print_table(("Host", *headings), [(p.host, *row(p)) for p in group])
        else:
            print_table(headings, map(row, group))


def _title(group: list[Process]) -> str:
    if not group[0].job:
        return "Other processes"
    ranks, world = {p.rank for p in jobs.ranks_among(group)} - {None}, jobs.expected_ranks(group)
    count = f": {len(ranks)} of {plural(len(world), 'rank')}" if ranks and world else ""
    return f"Job {safe(group[0].job)}{count}"


def _role_row(process: Process) -> tuple[object, ...]:
    if process.role is Role.WORKER:
        return process.pid, "└ worker", "", "", "", "", ""
    if jobs.is_launcher(process):
        return process.pid, "launcher", "", "", "", "", process.command
    status = _unavailable_status(process) or ("ready" if process.torch_version else "no torch yet")
    step, step_time = process.step or None, duration(process.step_ms)
    return process.pid, process.role.value, process.rank, step, step_time, status, process.command


def _step_time_row(process: Process, gauges: Sequence[str]) -> tuple[object, ...]:
    status = "stepping" if process.step else "no step yet"
    if process.stalled:
        status = f"no step for {process.since_step_s:.0f} s"
    return (
        *(process.pid, process.rank, process.step or None),
        *map(duration, (process.step_ms, process.longest_step_ms)),
        *map(percent, (process.data_wait_share, process.gc_share)),
        *gauge_cells(process, gauges),
        _unavailable_status(process) or status,
    )


def _unavailable_status(process: Process) -> str:
    if process.stale:
        return "not answering"
    if process.refusal:
        return "refuses"
    if process.busy:
        return "busy"
    return process.capture_id and f"capturing {process.capture_id}"
