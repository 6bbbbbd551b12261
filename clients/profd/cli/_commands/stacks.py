from __future__ import annotations

from typing import Any

import click
from msgspec.structs import asdict

from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import json_option, selector_from, selector_options
from profd.cli._render.hosts import failures_json, finish
from profd.cli._render.stacks import print_diagnosis
from profd.cli._terminal.output import note, print_json
from profd.client import Client
from profd.model import check_selector


@click.command("stacks")
@selector_options
@host_options
@json_option
def command(as_json: bool, **flags: Any) -> None:
    """Show what every thread of a job is running now, and which rank the others wait for.

    A process that has no agent, or whose agent cannot answer, is read with py-spy.

    \b
    Example:
      profctl stacks --pid 1234
      profctl stacks --slurm-job 5678
    """
    from profd.client import diagnose_hang

    selector, fleet = selector_from(flags), fleet_from(flags)
    if fleet is None:
        check_selector(selector)  # before a daemon is started for nothing
    with fleet or Client() as source:
        diagnosis = diagnose_hang(source, selector)
    processes = diagnosis.processes
    if as_json:
        differs = [{"pid": process.pid, "rank": process.rank} for process in diagnosis.differs]
        print_json({**asdict(diagnosis), "differs": differs, **failures_json(fleet)})
    else:
        print_diagnosis(diagnosis)
    for process in processes:
        if process.problem:
            note(f"{process.label.capitalize()} cannot be read. {process.problem}")
    finish(fleet, [not process.problem for process in processes])
