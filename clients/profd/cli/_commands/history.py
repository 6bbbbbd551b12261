from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import json_option, parsed, selector_options
from profd.cli._args.page import is_markdown, page_option, say_written, write_markdown
from profd.cli._args.runs import parse_moment, run_argument, selector_with_run
from profd.cli._render.history import print_job, print_runs
from profd.cli._render.hosts import failures_json, finish
from profd.cli._terminal.output import note, print_json
from profd.client import Client
from profd.model import Invalid, NotFound, Selector

_BUCKETS = 600
_LISTED = 30


@click.command("history")
@run_argument
@selector_options
@host_options
@click.option(
    "--since",
    type=parsed(parse_moment),
    metavar="TIME",
    help="Leave out what is older, such as 12h, 03:10 or 2027-01-31.",
)
@page_option
@json_option
def command(
    run: str | None, since: float | None, page: Path | None, as_json: bool, **flags: Any
) -> None:
    """Show a run's pace over time, when it changed, and which line did that.

    The run may be live or ended. With no RUN, --pid or --job, list the runs.

    \b
    Example:
      profctl history
      profctl history --pid 1234 --since 12h
      profctl history --slurm-job 5678 -o history.html
    """
    selector = selector_with_run(run, flags)
    is_placed = flags["slurm_job"] is not None or flags["k8s_selector"] is not None
    is_named, fleet = bool(selector.pids or selector.jobs or is_placed), fleet_from(flags)
    if page and not is_named:
        raise Invalid("-o needs one job. Name it with RUN, --pid or --job.")
    with fleet or Client() as source:
        who = None if selector == Selector() else selector
        runs = source.history(who, since=since or 0, buckets=_BUCKETS * is_named)
    if is_named and not runs:
        finish(fleet)
        raise NotFound(
            f"There is no history of that{' in that time' * bool(since)}. A run has one from its "
            "second step on, if a daemon is running. `profctl history` lists the runs."
        )
    latest = [each for each in runs if each.story == runs[-1].story]
    if as_json:
        print_json({"runs": runs, **failures_json(fleet)})
    elif is_named:
        print_job(latest, with_hosts=fleet is not None)
        if len(latest) < len(runs):
            note("That is the latest of several jobs that match. `profctl history` lists them.")
    elif runs:
        print_runs(runs[-_LISTED:], with_hosts=fleet is not None)
        if len(runs) > _LISTED:
            note(f"These are the newest {_LISTED} of {len(runs):,}. --json lists all.")
    else:
        note("There are no runs yet. `profctl run -- python train.py` starts one.")
    if page:
        from profd.plugins.builtin._html.history import write_history
        from profd.plugins.builtin._markdown.history import of_history

        if is_markdown(page):
            write_markdown(of_history(latest), page)
        else:
            write_history(latest, page)
        say_written(page, quiet=as_json)
    finish(fleet)
