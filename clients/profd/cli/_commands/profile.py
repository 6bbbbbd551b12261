from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from profd.cli._args.capture import capture_options, exports_from, options_from
from profd.cli._args.options import command_argument, ranks_option
from profd.cli._render.profile import report_profile
from profd.cli._terminal.output import FAILURE, note
from profd.client import profile


@click.command("profile", context_settings={"allow_interspersed_args": False})
@ranks_option
@capture_options
@click.option(
    "--json", "as_json", is_flag=True, help="Print JSON. The command's stdout goes to stderr."
)
@command_argument
def command(argv: Sequence[str], ranks: Sequence[int] | None, as_json: bool, **flags: Any) -> None:
    """Run a command to its end, and show where its time went.

    It prints the findings of the steady steps, the whole run's activities and the peak of memory,
    or the post-mortem of a job that dies. The exit status is the command's, or 1 if that succeeded
    without taking a step.

    \b
    Example:
      profctl profile -- python train.py
      profctl profile -o report.html --shapes -- torchrun --nproc-per-node 2 train.py
    """
    exports = exports_from(flags)
    stdout = sys.stderr.fileno() if as_json else None
    found = profile(argv, options_from(flags), ranks=ranks or (), stdout=stdout, on_message=note)
    report_profile(found, as_json, exports)
    raise SystemExit(found.exit_status or (FAILURE if found.took_steps is False else 0))
