from __future__ import annotations

import time

import click

from profd.cli._args.options import json_option
from profd.cli._terminal.output import note, print_json
from profd.cli._terminal.table import print_table
from profd.client import Client
from profd.model import Capture
from profd.model._text import size


@click.command("captures")
@json_option
def command(as_json: bool) -> None:
    """List the captures in the store, oldest first.

    \b
    Example:
      profctl captures
    """
    with Client() as client:
        captures = client.captures()
    if as_json:
        print_json({"captures": captures})
    elif captures:
        headings = ("ID", "Time", "State", "Of", ">Steps", ">Size", "Command")
        print_table(headings, map(_row, captures))
    else:
        note("There are no captures yet. `profctl trigger --pid N` makes one.")


def _row(capture: Capture) -> tuple[object, ...]:
    targets = [target for target in capture.targets if target.pid]
    return (
        capture.id,
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(capture.created)),
        capture.state.value,
        f"pid {targets[0].pid}" if len(targets) == 1 else f"{len(targets)} processes",
        max((target.steps for target in targets), default=0),
        size(sum(artifact.size for artifact in capture.artifacts)),
        targets[0].command if targets else "",
    )
