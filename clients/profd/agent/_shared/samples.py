"""Stacks, and what the run log holds, for the agent and its readers. Times are in nanoseconds."""

from typing import NamedTuple

Stack = tuple[tuple[str, str, int], ...]
"""Function, file and line of each frame, outermost first."""

PAUSED, OWN_GIL, OTHER_GIL = "paused", "own", "other"
"""The process did not run, or the training thread or another one held the GIL in C code."""
_LONG_STEPS, _LONG_NS = 1.5, 5_000_000


class Seen(NamedTuple):
    """A sample of one thread."""

    stack: Stack
    ns: int
    """The time that it stands for, which is that since the one before."""
    step: int = 0
    time: int = 0
    """Since the agent started."""
    held: int = 0
    """For so much of `ns` a call kept the GIL, and no stack changed."""
    delay: str = ""
    """Why it was late, if it was: `PAUSED`, `OWN_GIL` or `OTHER_GIL`."""
    no_grad: bool = False
    step_ns: int = 0
    """The length of its step, if that was long and has lost its edges."""
    hidden: bool = False
    """Whether the device is known to have been busy, so that this time cost the job nothing."""
    state: str = ""
    """What the thread was doing, as docs/dev/formats.md names it."""


class Edge(NamedTuple):
    """A step's start. The log has both edges of each long step, and a few of the others."""

    step: int
    time: int
    total_wait: int
    """The running total of waits for input."""
    typical: int
    """The length of an ordinary step at that time, or zero if it is unknown."""


def long_step_ns(typical: int) -> int:
    return int(_LONG_STEPS * typical) + _LONG_NS
