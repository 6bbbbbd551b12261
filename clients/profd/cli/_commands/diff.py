from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import click

from profd.cli._args import completion
from profd.cli._args.gate import gate_option, gate_status
from profd.cli._args.options import converter_options, json_option
from profd.cli._args.page import page_option, write_page
from profd.cli._args.source import read
from profd.cli._render.diff import print_diff
from profd.cli._render.diff_page import as_comparison
from profd.cli._terminal.output import print_json

_WITH_RANK = re.compile(r"(.+)@([0-9]{1,10})", re.DOTALL)


@click.command("diff")
@click.argument("a", shell_complete=completion.sources)
@click.argument("b", shell_complete=completion.sources)
@click.option(
    "--top", type=click.IntRange(0), default=10, metavar="N", help="Number of changes to show [10]."
)
@gate_option
@page_option
@converter_options
@json_option
def command(
    a: str,
    b: str,
    top: int,
    fail_if_slower: float | None,
    page: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Compare the steps of A and B, and list the largest changes first.

    It compares the mean step, the slowest steps and memory, and says which findings went away.
    Time that the job lost to other processes is reported apart.
    A and B are each a capture's id, a trace or a folder of traces. Add @RANK to pick one rank.

    \b
    Example:
      profctl diff 35f61826 last
      profctl diff last@0 last@3
    """
    from profd.trace import diff

    (source_a, rank_a), (source_b, rank_b) = _split_rank(a), _split_rank(b)
    traces = read((source_a, source_b), flags)
    result = diff(traces[source_a], traces[source_b], rank_a, rank_b)
    if as_json:
        print_json(result)
    else:
        print_diff(result, (a, b), top)
    if page:
        sides = (traces[source_a], rank_a), (traces[source_b], rank_b)
        write_page(as_comparison(result, (a, b), sides), page, quiet=as_json)
    if status := gate_status(fail_if_slower, result.low, result.high):
        raise SystemExit(status)


def _split_rank(side: str) -> tuple[str, int | None]:
    match = None if os.path.exists(side) else _WITH_RANK.fullmatch(side)
    return (match[1], int(match[2])) if match else (side, None)
