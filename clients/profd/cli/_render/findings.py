"""Prints the findings, and the step by source line."""

from __future__ import annotations

import click

from profd.cli._terminal.layout import line_width, print_paragraph
from profd.cli._terminal.output import safe, styled
from profd.cli._terminal.table import print_table
from profd.model._text import duration, without_folders
from profd.model.summary import Finding, Line, Summary, Verdict

_MIN_STATE_SHARE = 0.15


def print_explanation(found: Finding | Verdict, indent: str = "  ") -> None:
    print_paragraph(found.headline, indent)
    for number, sentence in enumerate(found.evidence):
        print_paragraph(sentence, " " * 9 if number else "  Why:   ")
    if found.where:
        click.echo(f"  Where: {styled(safe(found.where), bold=True)}")
    print_paragraph(found.advice, "  Try:   ")
    if isinstance(found, Finding) and found.cause != "memory-growth":
        click.echo(f"  Saves: about {duration(found.saves_ms)} of the mean step")


def print_other_findings(summary: Summary) -> None:
    """The verdict has told of the first. With none, say what was looked for."""
    for number, finding in enumerate(summary.findings[1:], 2):
        whose = "" if finding.rank is None else f" (rank {finding.rank})"
        click.echo(f"\nFinding {number}: {styled(safe(finding.cause), bold=True)}{whose}")
        print_explanation(finding)
    if summary.checked and not summary.findings:
        click.echo()
        print_paragraph(f"No findings. Checked: {', '.join(summary.checked)}.", "")


def print_lines(summary: Summary, rows: int) -> None:
    if not (whole := sum(line.step_ms for line in summary.lines)) or not rows:
        return
    click.echo()
    print_table(
        ("Line", ">Per step", ">Share", "Mostly"),
        [
            (
                without_folders(line.where or "(not sampled)"),
                duration(line.step_ms),
                f"{line.step_ms / whole:.0%}",
                _main_states(line),
            )
            for line in summary.lines[:rows]
        ],
        max_width=line_width(),
    )


def _main_states(line: Line) -> str:
    shares = [(name, time / line.step_ms) for name, time in line.states.items() if line.step_ms]
    return ", ".join(name for name, share in shares[:2] if share >= _MIN_STATE_SHARE)
