from __future__ import annotations

import click

from profd.cli._args.last import resolved
from profd.cli._args.options import capture_argument, json_option
from profd.cli._render.progress import follow
from profd.cli._render.result import report
from profd.client import Client


@click.command("stop")
@capture_argument
@json_option
def command(capture_id: str, as_json: bool) -> None:
    """End a capture early, and keep what it has recorded.

    \b
    Example:
      profctl stop last
    """
    with Client() as client:
        capture = client.stop(resolved(client, capture_id))
        raise SystemExit(report(client, follow(client, capture), as_json))
