from __future__ import annotations

import click

from profd.cli._args.last import resolved
from profd.cli._args.options import capture_argument, json_option
from profd.cli._render.progress import follow
from profd.cli._render.result import report
from profd.client import Client


@click.command("show")
@capture_argument
@click.option(
    "--wait",
    is_flag=True,
    help="Wait for the capture to end, and exit with the status that `trigger` would.",
)
@json_option
def command(capture_id: str, wait: bool, as_json: bool) -> None:
    """Show a capture. ID is its id, a unique prefix of the id, or "last".

    \b
    Example:
      profctl show last
    """
    with Client() as client:
        capture = client.capture(resolved(client, capture_id))
        status = report(client, follow(client, capture) if wait else capture, as_json)
    raise SystemExit(status if wait else 0)
