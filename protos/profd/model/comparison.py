"""What running two commands in turns has shown. Times are of the mean step."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from profd.model.diff import FindingChange, LineChange, MemoryChange, Significance

UNSAMPLED = "(not sampled)"
"""Stands for the line of time that no sample could place."""
Agreement = Literal["identical", "rounding", "different", "unrepeatable", "unchecked", "unseen"]


class Command(Struct, frozen=True, kw_only=True):
    """One side of a comparison."""

    command: str
    step_ms: float | None
    """Without its wait for cores that other programs had. None if too few steps were timed."""
    machine_share: float
    """That wait, as a share of its time."""
    launches: int
    versions: str = ""
    steps: tuple[tuple[int, float], ...] = ()
    """The number and the milliseconds of each timed step, in the launch that has most."""
    losses: tuple[tuple[int, float | None], ...] = ()
    """By step, in its longest launch. None stands for a loss that is not finite."""


class Throughput(Struct, frozen=True, kw_only=True):
    """Of one process, each second. `change` is B/A - 1, so more is better."""

    unit: Literal["samples", "tokens"]
    a_per_step: float
    b_per_step: float
    a_per_s: float
    b_per_s: float
    change: float
    low: float
    high: float


class Losses(Struct, frozen=True, kw_only=True):
    """Whether both sides compute the same.

    `unrepeatable` says that two runs of A differ too, `unchecked` that there was no time to find
    that out, and `unseen` that a side has no loss.
    """

    agreement: Agreement
    steps: int = 0
    """So many agree, from the first on."""
    largest_difference: float = 0.0
    """Among those, as a share of the loss."""
    step: int | None = None
    """The first that does not. With `rounding`, the errors have by then grown slowly."""


class Comparison(Struct, frozen=True, kw_only=True):
    significance: Significance
    """`noise` says that any change is under 4%, and `unknown` that the time did not suffice."""
    change: float | None
    """B/A - 1, of the step's time. None if too few steps were timed."""
    low: float | None
    high: float | None
    """The change is between these two, with a confidence of 99%."""
    results_agree: bool | None
    """None if it cannot tell. `losses` says why."""
    losses: Losses
    a: Command
    b: Command
    rounds: int
    """The pairs of turns that the interval rests on."""
    seconds: float
    one_at_a_time: bool
    """Whether each turn was a launch of its own."""
    period: int = 1
    """The steps after which a long one recurs. A turn has whole periods."""
    throughput: tuple[Throughput, ...] = ()
    """Only where the batches differ."""
    lines: tuple[LineChange, ...] = ()
    """Those that changed by more than their noise, largest change first."""
    findings: tuple[FindingChange, ...] = ()
    memory: tuple[MemoryChange, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def slowdown(self) -> tuple[float | None, float | None]:
        """`low` and `high`, but of the time for a sample if the batches differ in their size."""
        for rate in self.throughput:
            if rate.unit == "samples":
                return 1 / (1 + rate.high) - 1, 1 / (1 + rate.low) - 1
        return self.low, self.high

    def __repr__(self) -> str:
        change = "" if self.change is None else f"{self.change:+.1%} "
        return f"<Comparison of the step: {change}({self.significance})>"
