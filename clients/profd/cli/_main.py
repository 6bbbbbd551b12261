"""Finds the command, and turns errors into messages and exit statuses."""

from __future__ import annotations

import os
import sys
from importlib import import_module

import click

from profd.cli._args import completion
from profd.cli._terminal.interrupts import interruptible
from profd.cli._terminal.output import FAILURE, USAGE, safe
from profd.config import _flags
from profd.model import Invalid, ProfdError

_FOLDER = os.path.join(os.path.dirname(__file__), "_commands")
COMMANDS = sorted(name.removesuffix(".py") for name in os.listdir(_FOLDER) if name[0].isalpha())


class _Commands(_flags.Command, click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            from difflib import get_close_matches

            if not ctx.resilient_parsing and (close := get_close_matches(cmd_name, COMMANDS, 1)):
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]!r}?")
            return None
        command: click.Command = import_module(f"profd.cli._commands.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            _flags.refuse_repeats(command, rest, ctx)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> None:
        try:
            with interruptible(ProfdError, OSError, click.ClickException):
                super().invoke(ctx)
        except ProfdError as error:
            click.echo(f"Error: {safe(str(error))}", err=True)
            ctx.exit(USAGE if isinstance(error, Invalid) else FAILURE)
        except BrokenPipeError:
            raise  # click exits quietly on this
        except OSError as error:
            place = f": {safe(str(error.filename))}" if error.filename else ""
            click.echo(f"Error: {error.strerror or error}{place}.", err=True)
            ctx.exit(FAILURE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--dir",
    metavar="DIR",
    shell_complete=completion.folders,
    help="Directory of the daemon's sockets.",
)
@click.option(
    "--config", metavar="FILE", shell_complete=completion.files, help="Configuration file (TOML)."
)
@click.version_option(package_name="profd")
def profctl(**flags: str | None) -> None:
    """Find out why a running PyTorch job is slow.

    \b
    Example:
      profctl run -- python train.py
      profctl trigger --pid 1234 --pa 5 -o trace.json.gz
    """
    for name, value in flags.items():
        if value is not None:
            os.environ[f"PROFD_{name.upper()}"] = os.path.abspath(value)


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    profctl(prog_name="profctl")
