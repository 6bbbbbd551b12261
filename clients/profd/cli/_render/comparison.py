"""Prints what running two commands in turns has shown."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from profd.cli._render.diff import (
    STATUSES,
    describe_finding,
    describe_memory,
    print_lines,
    print_memory,
)
from profd.cli._terminal.layout import print_paragraph
from profd.cli._terminal.output import note, safe
from profd.model._text import duration, plural, without_folders
from profd.model.comparison import UNSAMPLED, Comparison, Losses, Throughput

if TYPE_CHECKING:
    from profd.plugins.builtin._html.comparison import Comparison as Page

_BUSY_SHARE = 0.05


def print_comparison(found: Comparison, rows: int) -> None:
    for warning in found.warnings:
        note(f"Warning: {warning}")
    click.echo(f"A: {safe(found.a.command)}\nB: {safe(found.b.command)}\n")
    for sentence in sentences(found):
        print_paragraph(sentence)
    if found.findings:
        click.echo()
    for finding in found.findings:
        print_paragraph(describe_finding(finding), STATUSES[finding.status])
    print_lines(found.lines, rows)
    print_memory(found.memory)


def as_page(found: Comparison) -> Page:
    from profd.plugins.builtin._html.comparison import Comparison as Page

    a, b = (
        [(step, loss) for step, loss in side.losses if loss is not None]
        for side in (found.a, found.b)
    )
    return Page(
        title="Two commands",
        sentences=list(sentences(found)),
        names=(found.a.command, found.b.command),
        steps=(found.a.steps, found.b.steps),
        losses=(a, b) if a and b else None,
        lines=found.lines,
        findings=found.findings,
        memory=found.memory,
        warnings=found.warnings,
        versions=(found.a.versions, found.b.versions),
    )


def sentences(found: Comparison) -> Iterator[str]:
    """The answer first."""
    by_samples = [each for each in found.throughput if each.unit == "samples"]
    yield from map(_describe_throughput, by_samples)
    yield _describe_step(found, is_headline=not by_samples)
    yield from (_describe_throughput(each) for each in found.throughput if each not in by_samples)
    if found.significance == "change" and not by_samples:
        yield _describe_lines(found)
    yield _describe_losses(found.losses)
    yield from filter(None, map(describe_memory, found.memory))
    if max(found.a.machine_share, found.b.machine_share) >= _BUSY_SHARE:
        yield (
            f"The machine was busy: A waited for a core for {found.a.machine_share:.0%} of its "
            f"time, and B for {found.b.machine_share:.0%}. That wait is left out."
        )
    if found.rounds:
        yield _describe_method(found)


def _describe_step(found: Comparison, is_headline: bool) -> str:
    if found.change is None:
        return "Cannot tell: too few steps were timed. Give it longer with --timeout."
    times = f"{duration(found.a.step_ms)} → {duration(found.b.step_ms)}"
    interval = f"between {found.low:+.1%} and {found.high:+.1%}"
    if found.significance == "unknown":
        return (
            f"Cannot tell whether the step has changed: {times}, {interval}. Give it longer with "
            "--timeout, or use a quieter machine."
        )
    if found.significance == "noise":
        return f"No change in the step: {times}, {interval}."
    if not is_headline:
        return f"The step: {times} ({found.change:+.1%}, {interval})."
    word = "slower" if found.change > 0 else "faster"
    return f"B is {word}: {times} a step ({found.change:+.1%}, {interval})."


def _describe_throughput(rate: Throughput) -> str:
    amount = "more" if rate.low > 0 else "fewer" if rate.high < 0 else "perhaps as many"
    return (
        f"B takes {amount} {rate.unit} a second: {rate.a_per_s:,.1f} → {rate.b_per_s:,.1f} "
        f"({rate.change:+.1%}, between {rate.low:+.1%} and {rate.high:+.1%}). The batches differ: "
        f"{rate.a_per_step:,.0f} → {rate.b_per_step:,.0f} {rate.unit} a step."
    )


def _describe_lines(found: Comparison) -> str:
    alike = [each for each in found.lines if each.change_ms * (found.change or 0) > 0]
    if not alike:
        return "It found no one line that explains this."
    line = alike[0]
    times = f"{duration(line.a_ms)} → {duration(line.b_ms)}"
    if line.where == UNSAMPLED:
        return (
            f"The largest part has no known line, since no stack sample leads to it: {times}. "
            "`profctl diff` of two captures lists the operators and kernels that changed."
        )
    return f"The largest part is in {without_folders(line.where)}: {times}."


def _describe_losses(losses: Losses) -> str:
    steps = plural(losses.steps, "step")
    match losses.agreement:
        case "identical":
            return f"The losses agree bit for bit, over {steps}."
        case "rounding":
            within = f"within rounding ({losses.largest_difference:.1e} of the loss), over {steps}"
            drift = "" if losses.step is None else " Then they drift apart slowly, as such runs do."
            return f"The losses agree {within}.{drift}"
        case "different":
            return f"The losses part at step {losses.step}, so B computes something else."
        case "unrepeatable":
            return (
                "Cannot tell whether they compute the same, as even two runs of A have other "
                "losses. Seed the job, with torch.manual_seed and for any other random numbers."
            )
        case "unchecked":
            return (
                f"The losses part at step {losses.step}, but there was no time to check whether "
                "two runs of A agree. Give it longer with --timeout."
            )
    return "Cannot tell whether they compute the same, as one calls backward() on no scalar loss."


def _describe_method(found: Comparison) -> str:
    first, last = found.a.steps[0][0], found.a.steps[-1][0]
    periods = f", in periods of {found.period} steps" if found.period > 1 else ""
    launches = max(found.a.launches, found.b.launches)
    return (
        f"From {plural(found.rounds, 'pair')} of turns over steps {first:,} to {last:,}{periods}, "
        f"with {launches} launch{'es' * (launches > 1)} of each, in {found.seconds:.0f} s."
    )
