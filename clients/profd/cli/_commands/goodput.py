from __future__ import annotations

from typing import Any

import click

from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import json_option, selector_options
from profd.cli._args.runs import run_argument, selector_with_run
from profd.cli._render.goodput import goodput_json, print_goodput, print_notes
from profd.cli._render.hosts import failures_json, finish
from profd.cli._terminal.output import print_json
from profd.client import Client


@click.command("goodput")
@run_argument
@selector_options
@host_options
@json_option
def command(run: str | None, as_json: bool, **flags: Any) -> None:
    """Show where a job's wall time has gone: training, input, evaluation, checkpoints and more.

    It covers all the time since the agent started, and needs no capture. The run may have ended.

    \b
    Example:
      profctl goodput --pid 1234
      profctl goodput --slurm-job 5678 --json
    """
    selector, fleet = selector_with_run(run, flags), fleet_from(flags)
    with fleet or Client() as source:
        found = source.goodput(selector)
    with_hosts = fleet is not None
    answered = [each for each in found if each.activities]
    if as_json:
        print_json({**goodput_json(found, with_hosts), **failures_json(fleet)})
    elif answered:
        print_goodput(answered, with_hosts, has_ended=all(each.ended for each in answered))
    print_notes(found, with_hosts)
    finish(fleet, [each.activities for each in found])
