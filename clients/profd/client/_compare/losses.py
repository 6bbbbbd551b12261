"""Tells whether two runs compute the same, from the loss of each step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import inf, isfinite, isnan
from statistics import median

from profd.model.comparison import Losses

TOLERANCES = {"float": 1e-4, "tf32": 3e-3, "half": 2e-2}
"""What rounding may do to a loss, by the coarsest arithmetic in it."""
_YOUNG_STEPS = 50
_JUMP = 30
"""Training magnifies any rounding error. One that is older, and never jumped so, has only grown."""


def tolerance(precisions: Iterable[str]) -> float:
    return max(TOLERANCES.get(name, 0) for name in ("float", *precisions))


def compare_losses(a: Mapping[int, float], b: Mapping[int, float], allowed: float) -> Losses:
    steps = sorted(a.keys() & b.keys())
    if not steps:
        return Losses(agreement="unseen")
    # A loss may pass through zero, or fall towards it, and its error does not.
    usual = median([abs(a[step]) for step in steps[:_YOUNG_STEPS] if isfinite(a[step])] or [0])
    largest, first_error = 0.0, None
    for at, step in enumerate(steps):
        difference = _difference(a[step], b[step], usual)
        if difference and first_error is None:
            first_error = at
        if difference > allowed:
            has_grown = at - (first_error or 0) >= _YOUNG_STEPS and difference < _JUMP * largest
            return Losses(
                agreement="rounding" if has_grown else "different",
                steps=at,
                largest_difference=largest,
                step=step,
            )
        largest = max(largest, difference)
    if largest:
        return Losses(agreement="rounding", steps=len(steps), largest_difference=largest)
    return Losses(agreement="identical", steps=len(steps))


def _difference(a: float, b: float, usual: float) -> float:
    if a == b or (isnan(a) and isnan(b)):
        return 0.0
    return abs(b - a) / max(abs(a), abs(b), usual) if isfinite(a) and isfinite(b) else inf
