from __future__ import annotations

import click

from profd.cli._args import completion
from profd.cli._args.last import resolved
from profd.cli._args.options import json_option
from profd.cli._terminal.output import COMPLETE, FAILURE, PARTIAL, note, print_json
from profd.client import Client
from profd.model import ProfdError


@click.command("rm")
@click.argument(
    "capture_ids", nargs=-1, required=True, metavar="ID...", shell_complete=completion.captures
)
@json_option
def command(capture_ids: tuple[str, ...], as_json: bool) -> None:
    """Remove captures from the store.

    \b
    Example:
      profctl rm 3fa85f64
    """
    removed = []
    with Client() as client:
        for capture_id in capture_ids:
            try:
                removed.append(client.remove(resolved(client, capture_id)))
            except ProfdError as error:
                note(f"Error: {error}")
    if as_json:
        print_json({"removed": removed})
    elif removed:
        click.echo(f"Removed {', '.join(removed)}")
    raise SystemExit(
        COMPLETE if len(removed) == len(capture_ids) else PARTIAL if removed else FAILURE
    )
