from __future__ import annotations

from typing import Any

import click
from msgspec.structs import replace

from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import json_option, selector_options
from profd.cli._args.runs import run_argument, selector_with_run
from profd.cli._render.hosts import failures_json, finish
from profd.cli._render.steps import on_host, print_steps, steps_json
from profd.cli._terminal.output import note, print_json
from profd.client import Client
from profd.model._text import clock_time


@click.command("steps")
@run_argument
@selector_options
@host_options
@click.option(
    "--last", type=click.IntRange(1), metavar="N", help="Show only the newest N steps [2000]."
)
@json_option
def command(run: str | None, last: int | None, as_json: bool, **flags: Any) -> None:
    """Show a job's recent step times: percentiles, a plot, and the slowest steps.

    The agent always keeps the last 2,000 steps, so this needs no capture. A run that has ended
    has kept their lengths.

    \b
    Example:
      profctl steps --pid 1234
      profctl steps --hosts 'node[01-04]' --last 100
    """
    selector, fleet = selector_with_run(run, flags), fleet_from(flags)
    with fleet or Client() as source:
        histories = source.steps(selector)
    with_hosts = fleet is not None
    histories = [replace(h, steps=h.steps[-(last or 0) :]) for h in histories]
    if as_json:
        print_json({**steps_json(histories, with_hosts), **failures_json(fleet)})
    else:
        print_steps([history for history in histories if history.steps], with_hosts)
    unanswered = [history.process for history in histories if history.process.stale]
    for process in unanswered:
        where = on_host(process, with_hosts)
        note(
            f"The agent of process {process.pid}{where} is not answering. "
            f"`profctl stacks --pid {process.pid}`{where} says why."
        )
    if ended := next((history for history in histories if history.ended), None):
        kept = "" if ended.steps else ", and no flight recorder held its last steps"
        note(
            f"Process {ended.process.pid} ended at {clock_time(ended.ended or 0)}{kept}. "
            f"`profctl history --pid {ended.process.pid}` shows its whole run. If it died, "
            f"`profctl postmortem --pid {ended.process.pid}` says why."
        )
    for process in (h.process for h in histories if not (h.steps or h.process.stale or h.ended)):
        where = on_host(process, with_hosts)
        note(
            f"Process {process.pid}{where} has no whole step yet. If it "
            "runs no optimizer, call agent.step() in its loop. "
            f"`profctl stacks --pid {process.pid}`{where} shows where it is."
        )
    finish(fleet, [not history.process.stale for history in histories])
