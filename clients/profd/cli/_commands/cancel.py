from __future__ import annotations

import click

from profd.cli._args.last import resolved
from profd.cli._args.options import capture_argument, json_option
from profd.cli._render.result import report
from profd.client import Client


@click.command("cancel")
@capture_argument
@json_option
def command(capture_id: str, as_json: bool) -> None:
    """End a capture, and discard what it has recorded.

    \b
    Example:
      profctl cancel last
    """
    with Client() as client:
        capture = client.cancel(resolved(client, capture_id))
        report(client, client.wait(capture.id), as_json)
