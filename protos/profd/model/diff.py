"""What changed between two traces, or two ranks. Times are of the mean step."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from profd.model._text import duration, plural
from profd.model.summary import Finding, Verdict

Significance = Literal["change", "noise", "unknown"]


class Change(Struct, frozen=True, kw_only=True):
    """One thing's time in the mean step of each side.

    `kind` is `step`, `phase`, `function`, or the kind of an `Op`. For an `Op` it is the self time.
    With the kind `tail`, the times are the mean of each side's slowest steps.
    """

    name: str
    kind: str
    a_ms: float
    b_ms: float
    delta_ms: float
    noise_ms: float | None
    """The largest difference that would count as noise. None with too few steps to know."""
    significance: Significance
    a_calls: float | None = None
    b_calls: float | None = None


class LineChange(Struct, frozen=True, kw_only=True):
    """One line's time in the mean step of each side. Backward counts for its forward line."""

    where: str
    """`function (file:line)`, as B has it. For a line that only A runs, as A has it."""
    change_ms: float
    a_ms: float
    b_ms: float
    noise_ms: float | None
    """The largest difference that would count as noise. None if that is unknown."""


class Tail(Struct, frozen=True, kw_only=True):
    """The spread of one side's steps. With several ranks, each step is that of its slowest."""

    median_ms: float
    p90_ms: float
    p99_ms: float
    max_ms: float
    spikes: int
    """The steps that took at least three times the median, and 25 ms more than it."""


class MemoryChange(Struct, frozen=True, kw_only=True):
    """`name` is `resident`, or `peak on DEVICE`. A side that did not record it has None."""

    name: str
    a_bytes: int | None
    b_bytes: int | None
    significance: Significance


class FindingChange(Struct, frozen=True, kw_only=True):
    """One finding, as each side has it."""

    status: Literal["gone", "new", "remains"]
    a: Finding | None = None
    b: Finding | None = None


class Side(Struct, frozen=True, kw_only=True):
    """One side of a diff. `steps` counts all its ranks. At 0, times are of the whole trace."""

    steps: int
    verdict: Verdict
    tail: Tail | None = None
    """None with fewer than five steps."""
    lengths_ms: tuple[float, ...] = ()
    """Its steps in order, as they were measured. With several ranks, each is the slowest's."""
    period: int = 1
    """The job repeats every so many steps, and the means are of whole periods if it has one."""
    machine_ms: float | None = None
    """The part of its mean step that is put down to the machine: waits, and slower cores."""
    core_wait_ms: float | None = None
    """The part of that in which it waited for cores that other processes had."""
    foreign_cores: float | None = None
    """How many of its cores those kept busy. All three are None unless both traces say."""


class Diff(Struct, frozen=True, kw_only=True):
    """`changes` lists real changes first and then the rest, each group from the largest down."""

    a: Side
    b: Side
    step: Change
    """The job's own: it leaves out each side's `machine_ms`, which all other times include."""
    phases: tuple[Change, ...]
    changes: tuple[Change, ...]
    warnings: tuple[str, ...] = ()
    sampled: bool = False
    """Both sides were only sampled. Times are then per second, and `step` is that second."""
    tail: Change | None = None
    """It is `unknown` if one side has spikes that the other lacks, but too few to tell by."""
    memory: tuple[MemoryChange, ...] = ()
    findings: tuple[FindingChange, ...] = ()
    lines: tuple[LineChange, ...] = ()
    """Those that changed by more than their noise, largest change first."""
    change: float | None = None
    """B/A - 1, of `step`. None if the steps say nothing of the job's speed."""
    low: float | None = None
    high: float | None = None
    """The interval of `change`, which covers the noise and the machine. None if it is unknown."""
    machine_slowdown: float | None = None
    """How many times longer the same work seems to have taken on B's cores than on A's."""

    def __repr__(self) -> str:
        step, changed = self.step, sum(each.significance == "change" for each in self.changes)
        times = f"{duration(step.a_ms)} → {duration(step.b_ms)} ({step.significance})"
        return f"<Diff of the step: {times}; {plural(changed, 'change')} above the noise>"
