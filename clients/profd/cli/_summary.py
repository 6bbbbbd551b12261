"""Prints what the analysis found."""

from __future__ import annotations

import click

from profd.cli._output import duration, print_table
from profd.model.summary import Summary

_OPERATORS_SHOWN = 10


def print_summary(summary: Summary) -> None:
    click.echo()
    print_table(
        (">Rank", ">Steps", ">Median", ">Fastest", ">Slowest"),
        [
            (rank.rank, len(times), *map(duration, (rank.median_step_ms, min(times), max(times))))
            for rank in summary.ranks
            if (times := [step.duration_ms for step in rank.steps])
        ],
    )
    click.echo()
    everything = sum(op.self_us for op in summary.ops) or 1
    print_table(
        ("Operator", ">Calls", ">Self", ">Share", ">Total"),
        [
            (
                op.name,
                f"{op.calls:,}",
                duration(op.self_us / 1e3),
                f"{op.self_us / everything:.0%}",
                duration(op.total_us / 1e3),
            )
            for op in summary.ops[:_OPERATORS_SHOWN]
        ],
    )
    click.echo()
