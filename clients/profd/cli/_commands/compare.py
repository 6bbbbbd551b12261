from __future__ import annotations

from pathlib import Path

import click

from profd.cli._args.gate import gate_option, gate_status
from profd.cli._args.options import COUNT, DURATION, json_option
from profd.cli._args.page import page_option, write_page
from profd.cli._render.comparison import as_page, print_comparison
from profd.cli._render.progress import StatusLine
from profd.cli._terminal.output import FAILURE, note, print_json


@click.command("compare")
@click.argument("a", metavar="'COMMAND A'")
@click.argument("b", metavar="'COMMAND B'")
@gate_option
@page_option
@click.option("--timeout", default="10m", help="Give up being sure after this [10m].", **DURATION)
@click.option("--warmup", default=4, help="Steps of each launch that are not timed [4].", **COUNT)
@click.option(
    "--one-at-a-time", is_flag=True, help="Never have both running, not even in turns. Slower."
)
@click.option(
    "--top", type=click.IntRange(0), default=10, metavar="N", help="Number of lines to show [10]."
)
@json_option
def command(
    a: str,
    b: str,
    fail_if_slower: float | None,
    page: Path | None,
    timeout: float,
    warmup: int,
    one_at_a_time: bool,
    top: int,
    as_json: bool,
) -> None:
    """Run two commands in turns: which is faster, in which lines, and do their losses agree?

    Each is a shell command. It may be started several times, and is ended once it has shown enough.

    \b
    Example:
      profctl compare 'python train.py' 'python train.py --fused'
      profctl compare --fail-if-slower 5% 'cd ../main && python train.py' 'python train.py'
    """
    from profd.client import compare
    from profd.client._compare.sides import CommandError

    line = StatusLine()

    def show(text: str) -> None:
        stage, colon, rest = text.partition(":")
        line.show(stage, colon + rest)

    try:
        try:
            found = compare(
                a,
                b,
                timeout_s=timeout,
                warmup=warmup,
                limit=fail_if_slower,
                one_at_a_time=one_at_a_time,
                on_message=show,
            )
        finally:
            line.clear()
    except CommandError as error:
        first, *output = str(error).split("\n")
        for text in (f"Error: {first}", *(f"  {each.expandtabs()}" for each in output)):
            note(text)
        raise SystemExit(FAILURE) from None
    print_json(found) if as_json else print_comparison(found, top)
    if page is not None:
        write_page(as_page(found), page, quiet=as_json)
    raise SystemExit(gate_status(fail_if_slower, *found.slowdown))
