from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from profd.cli._args import completion
from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import DURATION, json_option, selector_from, selector_options
from profd.cli._render.hosts import failures_json, finish
from profd.cli._render.memory import memory_json, print_memory
from profd.cli._render.snapshots import print_snapshot, snapshot_json
from profd.cli._terminal.output import print_json
from profd.client import Client, read_snapshot
from profd.model import Invalid, Selector, check_selector
from profd.model._checks import check_watch_time


@click.command("memory")
@click.argument("file", required=False, shell_complete=completion.files)
@selector_options
@host_options
@click.option("--duration", "duration_s", help="Watch the job for this long [3s].", **DURATION)
@click.option("--snapshot", is_flag=True, help="Also take a snapshot of CUDA's allocator.")
@json_option
def command(
    file: str | None, duration_s: float | None, snapshot: bool, as_json: bool, **flags: Any
) -> None:
    """Show what holds a job's memory, how fast it grows, and the line that makes it grow.

    FILE is a CUDA memory snapshot, as from torch.cuda.memory._dump_snapshot.

    \b
    Example:
      profctl memory --pid 1234
      profctl memory dump_snapshot.pickle
    """
    selector, fleet = selector_from(flags), fleet_from(flags)
    if file is not None:
        if selector != Selector() or fleet is not None or duration_s is not None or snapshot:
            raise Invalid(
                f"{file[:100]!r} already says what to explain. Leave the other flags out."
            )
        found = read_snapshot(Path(file))
        print_json(snapshot_json(found)) if as_json else print_snapshot(found)
        return
    check_watch_time(duration_s)
    if fleet is None:
        check_selector(selector)  # before a daemon is started for nothing
    with fleet or Client() as source:
        processes = source.memory(selector, duration_s=duration_s, snapshot=snapshot)
    if as_json:
        print_json({**memory_json(processes), **failures_json(fleet)})
    else:
        print_memory(processes, with_hosts=fleet is not None, wants_snapshot=snapshot)
    finish(fleet, [each.finding for each in processes if each.finding or each.notes])
