"""Shows where processes' wall time has gone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from profd._diagnosis.goodput.kinds import KINDS, STARTUP, TRAINING
from profd.cli._render.steps import on_host
from profd.cli._terminal.output import note, styled
from profd.cli._terminal.table import print_table
from profd.model import Activity, ProcessGoodput
from profd.model._text import percent, time_span

_MIN_SHARE_SHOWN = 0.001
_MIN_SHOWN_S = 0.05


def print_goodput(
    found: Sequence[ProcessGoodput], with_hosts: bool, has_ended: bool = False
) -> None:
    """Of several processes, print a row for each, and the places of the one that trains least."""
    if len(found) > 1:
        _print_shares(found, with_hosts)
        click.echo()
    worst = trains_least(found)
    who = worst.process.label.capitalize() + on_host(worst.process, with_hosts)
    share = percent(_share(worst, TRAINING))
    least = ", the least of these" if len(found) > 1 else ""
    trained = "trained" if has_ended else "has trained"
    click.echo(
        styled(f"{who} {trained} for {share} of {time_span(worst.wall_s)}{least}", bold=True)
    )
    shown = [a for a in worst.activities if a.seconds >= _MIN_SHARE_SHOWN * worst.wall_s]
    if has_ended:  # a short run would list its exit handlers, with 0.0 s each
        shown = [a for a in shown if a.seconds >= _MIN_SHOWN_S or a.kind == TRAINING]
    titles: list[object] = ["Activity", ">Time", ">Share", ">Times", ">Last", "Where"]
    rows = [_row(activity, worst.wall_s) for activity in shown]
    for row in (titles, *rows) if has_ended else ():
        del row[-2]  # "now" and "ago" would be from its end
    print_table(list(map(str, titles)), rows)


def trains_least(found: Sequence[ProcessGoodput]) -> ProcessGoodput:
    return min(found, key=lambda each: _share(each, TRAINING))


def print_notes(found: Sequence[ProcessGoodput], with_hosts: bool) -> None:
    """A note that several processes share is printed once."""
    sharing: dict[str, list[ProcessGoodput]] = {}
    for each in found:
        if each.note:
            sharing.setdefault(each.note, []).append(each)
    for text, (first, *rest) in sharing.items():
        others = f" and {len(rest)} more" if rest else ""
        note(f"Process {first.process.pid}{on_host(first.process, with_hosts)}{others}: {text}")


def goodput_json(found: Sequence[ProcessGoodput], with_hosts: bool) -> dict[str, Any]:
    processes = [
        {
            "pid": each.process.pid,
            "rank": each.process.rank,
            **({"host": each.process.host} if with_hosts else {}),
            "ended": each.ended,
            "wall_s": each.wall_s,
            "activities": each.activities,
            "note": each.note,
        }
        for each in found
    ]
    return {"processes": processes}


def _print_shares(found: Sequence[ProcessGoodput], with_hosts: bool) -> None:
    kinds = [kind for kind in KINDS if any(_share(each, kind) for each in found)]
    print_table(
        ["Host"] * with_hosts + [">PID", ">Rank", ">Wall"] + [f">{k.capitalize()}" for k in kinds],
        [
            [each.process.host] * with_hosts
            + [each.process.pid, each.process.rank, time_span(each.wall_s)]
            + [percent(_share(each, kind)) for kind in kinds]
            for each in found
        ],
        key_columns=1 + with_hosts,
    )


def _row(activity: Activity, wall_s: float) -> list[object]:
    last = f"{time_span(activity.last_end_s)} ago" if activity.last_end_s >= 1 else "now"
    repeats = [None, None] if activity.kind in (TRAINING, STARTUP) else [activity.stretches, last]
    share = percent(activity.seconds / (wall_s or 1))
    return [activity.kind, time_span(activity.seconds), share, *repeats, activity.where or None]


def _share(goodput: ProcessGoodput, kind: str) -> float:
    return sum(a.seconds for a in goodput.activities if a.kind == kind) / (goodput.wall_s or 1)
