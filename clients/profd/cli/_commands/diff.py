from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from profd.cli._args import completion
from profd.cli._args.gate import gate_option, gate_status
from profd.cli._args.options import converter_options, json_option
from profd.cli._args.page import page_option, write_page
from profd.cli._args.runs import Part, parse_part
from profd.cli._args.source import read
from profd.cli._render.diff import print_diff
from profd.cli._render.diff_page import as_comparison, runs_as_comparison
from profd.cli._terminal.output import print_json
from profd.model import Invalid, NotFound, Selector
from profd.model.diff import Diff

if TYPE_CHECKING:
    from profd.plugins.builtin._html.comparison import Comparison

_Page = Callable[[], "Comparison"]
_PARTS = 48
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
    Or both are runs that `profctl history` lists. Add @FROM..TO to pick a period.

    \b
    Example:
      profctl diff 35f61826 last
      profctl diff last@0 last@3
      profctl diff run-7c01d2e4@02:00..03:00 run-7c01d2e4@03:20..
    """
    parts = [part for side in (a, b) if not os.path.exists(side) and (part := parse_part(side))]
    result, as_page = _of_runs((a, b), parts) if parts else _of_traces((a, b), flags)
    if as_json:
        print_json(result)
    else:
        print_diff(result, (a, b), top)
    if page:
        write_page(as_page(), page, quiet=as_json)
    if status := gate_status(fail_if_slower, result.low, result.high):
        raise SystemExit(status)


def _of_traces(names: tuple[str, str], flags: dict[str, Any]) -> tuple[Diff, _Page]:
    from profd.trace import diff

    (source_a, rank_a), (source_b, rank_b) = map(_split_rank, names)
    traces = read((source_a, source_b), flags)
    result = diff(traces[source_a], traces[source_b], rank_a, rank_b)
    sides = (traces[source_a], rank_a), (traces[source_b], rank_b)
    return result, partial(as_comparison, result, names, sides)


def _of_runs(names: tuple[str, str], parts: list[Part]) -> tuple[Diff, _Page]:
    from profd.client import Client
    from profd.client._run_diff import diff_runs

    if len(parts) < 2:
        raise Invalid("A run compares only with a run, since a capture's steps were recorded.")
    runs = []
    with Client() as client:
        for name, (run_id, since, until) in zip(names, parts, strict=True):
            who = Selector(jobs=(run_id,))
            found = client.history(who, since=since, until=until, buckets=_PARTS, lines=True)
            if len(found) > 1:
                raise Invalid(f"{run_id} is the start of {len(found)} runs' ids. Type more of it.")
            if not (found and found[0].buckets):
                raise NotFound(f"{name[:100]!r} has no steps. `profctl history` lists the runs.")
            runs += found
    result = diff_runs(*runs)
    return result, partial(runs_as_comparison, result, names, runs)


def _split_rank(side: str) -> tuple[str, int | None]:
    match = None if os.path.exists(side) else _WITH_RANK.fullmatch(side)
    return (match[1], int(match[2])) if match else (side, None)
