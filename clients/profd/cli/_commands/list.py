from __future__ import annotations

import click

from profd.cli._options import json_option
from profd.cli._output import duration, note, print_json, print_table
from profd.client import Client
from profd.model import Process, Role


@click.command("list")
@json_option
def command(as_json: bool) -> None:
    """List the processes that have an agent.

    \b
    Example:
      profctl list
    """
    with Client() as client:
        processes = _with_workers_under_trainers(client.processes())
    if as_json:
        print_json({"processes": processes})
    elif processes:
        headings = (">PID", "Role", ">Rank", ">Step", ">Step time", "Status", "Command")
        print_table(headings, map(_row, processes))
    else:
        note("No process has an agent. Start a job with `profctl run -- python train.py`.")


def _with_workers_under_trainers(processes: list[Process]) -> list[Process]:
    return sorted(processes, key=lambda p: (p.parent or p.pid, p.parent is not None, p.pid))


def _row(process: Process) -> tuple[object, ...]:
    if process.role is Role.WORKER:
        return process.pid, "└ worker", "", "", "", "", ""
    status = "ready" if process.torch_version else "no torch yet"
    if process.stale:
        status = "not answering"
    elif process.refusal:
        status = "refuses"
    elif process.capture_id:
        status = f"capturing {process.capture_id}"
    step = process.step or None
    role = process.role.value
    return process.pid, role, process.rank, step, duration(process.step_ms), status, process.command
