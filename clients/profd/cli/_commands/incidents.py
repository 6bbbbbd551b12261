from __future__ import annotations

from typing import Any

import click

from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import json_option, selector_from, selector_options
from profd.cli._render.hosts import failures_json, failures_of, note_failures
from profd.cli._render.incidents import print_incident
from profd.cli._render.settings import warn_of_mistakes
from profd.cli._terminal.output import PARTIAL, note, print_json
from profd.client import Client
from profd.client._diagnose.local import locate_hang
from profd.model import Selector

_DEFAULT_COUNT = 20


@click.command("incidents")
@selector_options
@host_options
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    help=f"Show only the newest N incidents [{_DEFAULT_COUNT}; all with --json].",
)
@click.option("--stacks", is_flag=True, help="Show the whole stack of each incident.")
@json_option
def command(last: int | None, stacks: bool, as_json: bool, **flags: Any) -> None:
    """Show the slow steps, hangs and deaths that `profctl watch` has caught, and what caused each.

    \b
    Example:
      profctl incidents --pid 1234 --stacks
      profctl incidents --hosts 'node[01-04]' --last 50
    """
    selector, fleet = selector_from(flags), fleet_from(flags)
    who = None if selector == Selector() else selector
    count = last or (0 if as_json else _DEFAULT_COUNT)
    with fleet or Client() as source:
        if isinstance(source, Client):
            warn_of_mistakes(source.settings)
        # One more than will be shown tells whether there are older ones.
        incidents = source.incidents(who, limit=count and count + 1)
        failures = failures_of(fleet)
        if last is None and len(incidents) > count > 0:
            note(f"These are the newest {count}. --last shows more.")
        if as_json:
            print_json({"incidents": incidents[-count:], **failures_json(fleet)})
        elif incidents:
            for incident in incidents[-count:]:
                location = locate_hang(source, incident)
                print_incident(incident, location, whole_stack=stacks, with_host=fleet is not None)
        else:
            has_rules = source.rules() if fleet is None else any(fleet.rules().values())
            advice = "" if has_rules else " No rule is looking for any: see `profctl watch --help`."
            note(f"There are no incidents{' of that process' * (who is not None)}.{advice}")
    note_failures(failures)
    if failures:
        raise SystemExit(PARTIAL)
