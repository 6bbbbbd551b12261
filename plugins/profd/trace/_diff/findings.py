"""Tells which findings went away between two sides, which are new, and which remain."""

from __future__ import annotations

from collections.abc import Sequence

from profd._diagnosis.frames import function_label, parse_place
from profd.model.diff import FindingChange
from profd.model.summary import Finding


def compare(a: Sequence[Finding], b: Sequence[Finding]) -> tuple[FindingChange, ...]:
    before, after = by_identity(a), by_identity(b)
    return (
        *(FindingChange(status="gone", a=before[key]) for key in before if key not in after),
        *(FindingChange(status="new", b=after[key]) for key in after if key not in before),
        *(
            FindingChange(status="remains", a=before[key], b=after[key])
            for key in after
            if key in before
        ),
    )


def by_identity(findings: Sequence[Finding]) -> dict[object, Finding]:
    """The line and the folder are left out: an edit moves one, and another checkout the other."""
    found: dict[object, Finding] = {}
    for finding in findings:
        frame = parse_place(finding.where or "")
        place = function_label(frame) if frame else finding.where
        found.setdefault((finding.cause, finding.rank, place), finding)
    return found
