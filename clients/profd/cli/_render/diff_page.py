"""Makes a diff into what the page of a comparison shows, in the terminal's words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from profd.cli._render.diff import describe_diff, describe_finding
from profd.model import Run
from profd.model.diff import Diff, FindingChange, Side

if TYPE_CHECKING:
    from profd.plugins.builtin._html.comparison import Comparison
    from profd.trace import Trace


def as_comparison(
    diff: Diff, names: tuple[str, str], sides: Sequence[tuple[Trace, int | None]]
) -> Comparison:
    """Each of `sides` is a trace, and the number or pid of the rank that was picked from it."""
    from profd.plugins.builtin._html._job import command, job_start
    from profd.plugins.builtin._html.comparison import Comparison
    from profd.trace._analysis.facts import read_facts

    a, b = (
        job_start(trace, min((step.start for step in trace.steps), default=0)) for trace, _ in sides
    )
    return Comparison(
        title=f"diff of {names[0]} and {names[1]}",
        sentences=describe_diff(diff),
        names=names,
        steps=(_numbered(diff.a, *sides[0]), _numbered(diff.b, *sides[1])),
        lines=diff.lines,
        findings=[_with_caveat(change, diff) for change in diff.findings],
        memory=diff.memory,
        warnings=diff.warnings,
        started=(a, b),
        commands=[command(trace) for trace, _ in sides],
        versions=[read_facts(rank.metadata).versions for t, _ in sides for rank in t.ranks[:1]],
    )


def runs_as_comparison(diff: Diff, names: tuple[str, str], runs: Sequence[Run]) -> Comparison:
    from profd.plugins.builtin._html.comparison import Comparison

    a, b = ([(bucket.step, bucket.step_ms) for bucket in run.buckets] for run in runs)
    return Comparison(
        title=f"diff of {names[0]} and {names[1]}",
        sentences=[*describe_diff(diff), "Each point is the mean of many steps."],
        names=names,
        steps=(a, b),
        lines=diff.lines,
        memory=diff.memory,
        warnings=diff.warnings,
        started=(runs[0].started, runs[1].started),
        commands=[run.command for run in runs],
        versions=[run.versions for run in runs],
    )


def _numbered(side: Side, trace: Trace, wanted: int | None) -> list[tuple[int, float]]:
    """Steps go by the job's own numbers, as they do in findings."""
    numbers = defaultdict(list)
    for step in trace.steps:
        rank = trace.ranks[step.rank]
        if wanted in (None, rank.number, rank.pid):
            numbers[step.rank].append(step.number)
    most: list[int] = max(numbers.values(), key=len, default=[])
    return list(zip(most, side.lengths_ms, strict=False))


def _with_caveat(change: FindingChange, diff: Diff) -> FindingChange:
    """What the rest of the diff adds to a finding that only one side has leads its evidence."""
    caveat = describe_finding(change, diff.changes).removeprefix(describe_finding(change)).strip()
    if not (caveat and (finding := change.a or change.b)):
        return change
    finding = replace(finding, evidence=(caveat, *finding.evidence))
    return replace(change, a=finding) if change.a else replace(change, b=finding)
