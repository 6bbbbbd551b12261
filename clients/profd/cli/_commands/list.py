from __future__ import annotations

from typing import Any

import click

from profd.cli._args import completion
from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import json_option
from profd.cli._render.hosts import failures_json, finish
from profd.cli._render.processes import no_processes_message, print_roles, sort_processes
from profd.cli._terminal.output import note, print_json
from profd.client import Client
from profd.model import jobs


@click.command("list")
@click.option(
    "--job", metavar="NAME", shell_complete=completion.job_names, help="Show only this job."
)
@host_options
@json_option
def command(job: str | None, as_json: bool, **flags: Any) -> None:
    """List the processes that have an agent, grouped by job.

    \b
    Example:
      profctl list
      profctl list --hosts 'node[01-04]'
    """
    fleet = fleet_from(flags)
    with fleet or Client() as source:
        processes = source.processes()
    processes = sort_processes([p for p in processes if job is None or jobs.is_in_jobs(p, [job])])
    if as_json:
        print_json({"processes": processes, **failures_json(fleet)})
    elif processes:
        print_roles(processes, with_hosts=fleet is not None)
    else:
        note(no_processes_message(job))
    finish(fleet)
