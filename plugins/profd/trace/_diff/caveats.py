"""Says what limits a comparison."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from profd.model._records import is_past
from profd.model.diff import FindingChange
from profd.trace._diff.measured import Measured
from profd.trace._findings import caveats

_COSTLY_OPTIONS = (
    "scopes",
    "activities",
    "shapes",
    "stacks",
    "memory",
    "flops",
    "modules",
    "workers",
)


def warnings(a: Measured, b: Measured, findings: Sequence[FindingChange]) -> Iterator[str]:
    sides = (("A", a), ("B", b))
    if not (a.sampled or (a.numbered_steps and b.numbered_steps)):
        yield "a trace with no steps is compared whole, as if it were one step"
    if a.by_clock or b.by_clock:
        yield "steps that are only stretches of time do not show which side is faster"
    for letter, side in sides:
        for text in (*caveats.warnings(side.ranks), *side.failures.warnings):
            yield f"in {letter}, {text}"
    if a.has_operators != b.has_operators:
        yield "so only the step, and the phases that scopes show, are compared"
    if unequal := _unequal_options(a, b):
        yield f"the captures differ in {unequal}, and so in the profiler's own cost"
    for (letter, side), status in zip(sides, ("new", "gone"), strict=True):
        if not side.has_enough_steps and any(each.status == status for each in findings):
            yield f"{letter} is so short that it may have a cause and not show it"


def cost_differs(a: Measured, b: Measured) -> bool:
    """Whether the sides were recorded in different ways."""
    options = [side.ranks[0].rank.options for side in (a, b)]
    return bool(_unequal_options(a, b)) or len({each and is_past(each) for each in options}) > 1


def _unequal_options(before: Measured, after: Measured) -> str:
    a, b = before.ranks[0].rank.options, after.ranks[0].rank.options
    if a is None or b is None:
        return ""
    return ", ".join(
        f"--{name}" for name in _COSTLY_OPTIONS if getattr(a, name) != getattr(b, name)
    )
