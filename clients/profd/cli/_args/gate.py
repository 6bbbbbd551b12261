"""`--fail-if-slower`, which turns a comparison into an exit status."""

from __future__ import annotations

import re

import click

from profd.cli._args.options import parsed
from profd.cli._terminal.output import COMPLETE, PARTIAL, SLOWER, note
from profd.model import Invalid

_PERCENT = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) ?%")


def _parse_share(text: str) -> float:
    if match := _PERCENT.fullmatch(text.strip()):
        return float(match[1]) / 100
    raise Invalid(f"{text!r} is not a percentage of zero or more. Write one with its sign, as 5%.")


gate_option = click.option(
    "--fail-if-slower",
    type=parsed(_parse_share),
    metavar="PERCENT",
    help="Exit with 4 if B is surely slower by more than this, such as 5%, and with 3 if unsure.",
)


def gate_status(limit: float | None, low: float | None, high: float | None) -> int:
    """The exit status, given that B/A - 1 lies between `low` and `high`. No limit always passes."""
    if limit is None or (high is not None and high <= limit):
        return COMPLETE
    allowed = f"{limit * 100:g}%"
    known = low is not None and high is not None
    interval = f": the change is between {low:+.1%} and {high:+.1%}" if known else ""
    if low is not None and low > limit:
        note(f"B is slower by more than {allowed}{interval}.")
        return SLOWER
    note(f"Cannot tell whether B is slower by more than {allowed}{interval}.")
    return PARTIAL
