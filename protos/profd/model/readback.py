"""What reading a stored capture back found. `profd.trace` writes it, and the daemon reads it.

It is defined here because the daemon must not import `profd.trace`, which loads numpy.
"""

from __future__ import annotations

from msgspec import Struct


class CheckedTarget(Struct, frozen=True, kw_only=True):
    """What the stored files of one target hold."""

    events: int = 0
    """The number of events, not counting steps, flows and metadata."""
    steps: int = 0
    problem: str = ""
    """Why the files cannot be read. Empty if they can."""
    warnings: tuple[str, ...] = ()
    cut_short: bool = False
    """Whether the trace file ends in the middle of its JSON."""
    operator_steps: int | None = None
    """How many of the steps have their operators."""
    overwritten: bool = False
    """Whether the ring had reused some of its records before they were copied."""
    open_operators: tuple[str, ...] = ()
    """The operators and scopes that had not ended, outermost first."""
    missing_device: str = ""
    """The runtime, such as "cuda", of a device that was to be recorded and has no events."""
