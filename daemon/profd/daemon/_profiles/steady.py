"""Tells a job's steady steps from its first ones, which compile and warm up. Lengths are in ns."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low

from profd.agent._shared.samples import long_step_ns
from profd.daemon._captures.held_steps import HeldStep

ENOUGH_STEPS = 5
"""The fewest that a window should have."""
ALIKE_STEPS = 3
_UNEVEN_STEPS = 20
"""A job whose steps still differ after so many is that way for good."""
_RECOMPILES_WITHIN = 10
"""torch.compile compiles again at the second shape that it sees."""
_FAR_STEPS, _FAR_NS = 5, 250_000_000
_MOST_STEPS = 2000


def pace(steps: Sequence[HeldStep]) -> int:
    """An ordinary step's length. The earlier half may be warming up, so it has no say."""
    return median_low(_lengths(steps[len(steps) // 2 :]))


def has_settled(steps: Sequence[HeldStep]) -> bool:
    """Whether a window could begin after these. `after_warm_up` has the last word, later."""
    last = _lengths(steps[-ALIKE_STEPS:])
    are_alike = len(last) == ALIKE_STEPS and max(last) <= long_step_ns(min(last))
    return are_alike or len(steps) >= _UNEVEN_STEPS


def after_warm_up(steps: Sequence[HeldStep]) -> Sequence[HeldStep]:
    """Without the slow ones at the start. It leaves at least one of any."""
    if not steps:
        return steps
    lengths, usual = _lengths(steps), pace(steps)
    early = range(min(len(steps) // 2, _RECOMPILES_WITHIN - steps[0].number))
    first = max((at + 1 for at in early if lengths[at] > _FAR_STEPS * usual + _FAR_NS), default=0)
    while lengths[first] > long_step_ns(usual):
        first += 1
    return steps[first:]


def last_of(steps: Sequence[HeldStep], seconds: float, at_least: int) -> Sequence[HeldStep]:
    """Those of so many seconds, up to the end of the last one."""
    count = sum(step.end > steps[-1].end - seconds * 1e9 for step in steps)
    return steps[-max(min(count, _MOST_STEPS), at_least) :]


def _lengths(steps: Sequence[HeldStep]) -> list[int]:
    return [step.end - step.start for step in steps]
