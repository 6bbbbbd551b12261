from __future__ import annotations

import click
import msgspec

from profd.cli._args.options import json_option
from profd.cli._render.settings import warn_of_mistakes
from profd.cli._terminal.output import FAILURE, print_json, safe
from profd.client import Client
from profd.config import daemon_is_up, load_settings
from profd.model._text import plural, size


@click.group("daemon")
def command() -> None:
    """Start or stop the daemon, or show its status. Other commands start it when they need it.

    \b
    Example:
      profctl daemon status
    """


@command.command()
@json_option
def start(as_json: bool) -> None:
    """Start the daemon in the background, unless it is running.

    \b
    Example:
      profctl daemon start
    """
    with Client() as client:
        _print_status(client, as_json)


@command.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether the daemon is running. Exits with 1 if it is not.

    \b
    Example:
      profctl daemon status --json
    """
    if not daemon_is_up(settings := load_settings()):
        warn_of_mistakes(settings)
        _print_not_running("No daemon is running. `profctl daemon start` starts one.", as_json)
        raise SystemExit(FAILURE)
    with Client(settings, start=False) as client:
        _print_status(client, as_json)


@command.command()
@json_option
def stop(as_json: bool) -> None:
    """Stop the daemon. Jobs keep running, and deliver unfinished captures to the next daemon.

    \b
    Example:
      profctl daemon stop
    """
    warn_of_mistakes(settings := load_settings())
    if not daemon_is_up(settings):
        _print_not_running("No daemon was running.", as_json)
        return
    with Client(settings, start=False) as client:
        client.shutdown(wait=True)
    _print_not_running("The daemon has stopped.", as_json)


def _print_status(client: Client, as_json: bool) -> None:
    warn_of_mistakes(client.settings)
    info = client.info()
    if as_json:
        print_json({"running": True, **msgspec.to_builtins(info)})
        return
    click.echo(
        f"profd {info.version} is running as pid {info.pid}, with {plural(info.agents, 'agent')}."
    )
    click.echo(f"Sockets: {safe(info.directory)}")
    click.echo(
        f"Store:   {safe(info.store)} ({size(info.store_bytes)} of {size(info.store_limit_bytes)})"
    )
    if info.listen:
        click.echo(f"TCP:     {info.listen}")
    if info.metrics:
        click.echo(f"Metrics: http://{info.metrics}/metrics")


def _print_not_running(text: str, as_json: bool) -> None:
    if as_json:
        print_json({"running": False})
    else:
        click.echo(text)
