"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from profd.cli._args import completion
from profd.config import parse_duration, parse_size
from profd.model import Invalid, Selector, jobs

F = TypeVar("F", bound=Callable[..., Any])


def parsed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps one of profd's parsers as a click type."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except Invalid as error:
            raise click.BadParameter(str(error)) from None

    return convert


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Combines option decorators into one."""

    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def _split(context: object, option: object, lists: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for names in lists for name in names.split(","))


DURATION: dict[str, Any] = {"type": parsed(parse_duration), "metavar": "TIME"}
SIZE: dict[str, Any] = {"type": parsed(parse_size), "metavar": "SIZE"}
COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
NAMES: dict[str, Any] = {"multiple": True, "callback": _split, "metavar": "A,B"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
capture_argument = click.argument("capture_id", metavar="ID", shell_complete=completion.captures)
source_argument = click.argument("source", shell_complete=completion.sources)
command_argument = click.argument(
    "argv", nargs=-1, required=True, metavar="-- COMMAND...", shell_complete=completion.files
)
pid_option = click.option(
    "--pid",
    "pids",
    multiple=True,
    help="Pid of the job's process, or of its launcher. Repeatable.",
    shell_complete=completion.pids,
    **COUNT,
)
ranks_option = click.option(
    "--ranks",
    type=parsed(jobs.parse_ranks),
    metavar="LIST",
    help="Select only these ranks, such as 0,4-7.",
)
selector_options = together(
    pid_option,
    click.option(
        "--job",
        metavar="NAME",
        shell_complete=completion.job_names,
        help="Select every rank of this job. `profctl list` shows the names.",
    ),
    ranks_option,
)


def selector_from(flags: dict[str, Any]) -> Selector:
    """Takes the values of `selector_options` out of `flags`."""
    job, ranks = flags.pop("job"), flags.pop("ranks")
    return Selector(pids=flags.pop("pids"), jobs=() if job is None else (job,), ranks=ranks or ())


converter_options = together(
    click.option(
        "--converter",
        "converters",
        multiple=True,
        metavar="[BACKEND=]NAME",
        shell_complete=completion.converters,
        help="Plugin that converts the timestamps of ExecuTorch delegate events. Repeatable.",
    ),
    click.option(
        "--source-unit",
        default="ns",
        metavar="UNIT",
        help="Unit of the delegates' raw timestamps [ns].",
    ),
    click.option(
        "--target-unit", default="ms", metavar="UNIT", help="Unit of the converted times [ms]."
    ),
    click.option(
        "--clock-hz", type=float, metavar="HZ", help="Clock rate, for when a unit is cycles."
    ),
)


def converter_flags(flags: dict[str, Any]) -> list[Any]:
    """Takes the values of `converter_options` out of `flags`, for `Conversion.parse`."""
    return [flags.pop(name) for name in ("converters", "source_unit", "target_unit", "clock_hz")]
