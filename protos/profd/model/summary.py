"""What the analysis of a trace finds. Names are valid Unicode, so these always encode."""

from __future__ import annotations

from msgspec import Struct


class Op(Struct, frozen=True, kw_only=True):
    """All calls of one operator or scope, over every rank. Self time leaves out nested calls."""

    name: str
    calls: int
    total_us: float
    self_us: float
    category: str = ""


class StepTime(Struct, frozen=True, kw_only=True):
    step: int
    duration_ms: float


class RankSummary(Struct, frozen=True, kw_only=True):
    """One target of a capture, or one file of a folder."""

    rank: int | None = None
    pid: int | None = None
    steps: tuple[StepTime, ...] = ()
    median_step_ms: float | None = None


class Summary(Struct, frozen=True, kw_only=True):
    """`ops` is sorted by self time, longest first."""

    ranks: tuple[RankSummary, ...] = ()
    ops: tuple[Op, ...] = ()
    warnings: tuple[str, ...] = ()
