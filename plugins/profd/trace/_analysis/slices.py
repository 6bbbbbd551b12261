"""The unit of the account: a piece of the step, with what ran in it and how much it cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

import numpy as np

from profd.trace._model import Frame, Ints

K = TypeVar("K", bound=Hashable)
Stack = tuple[Frame, ...]


class State(Enum):
    """What the time went to. docs/slow.md describes each."""

    ARITHMETIC = "arithmetic"
    MEMORY = "moving memory"
    CALLS = "small operators"
    PYTHON = "Python"
    RUNNING = "Python or operators"
    COMPILING = "compiling"
    GC = "garbage collection"
    SLEEP = "sleep or I/O"
    INPUT = "waiting for input"
    THREAD = "waiting for a thread"
    GIL = "waiting for the GIL"
    RANK = "waiting for a rank"
    DEVICE = "waiting for the device"
    LAUNCHING = "launching or waiting"
    COPY = "a copy call"
    ALLOCATOR = "the allocator"
    CORE = "waiting for a core"
    IDLE = "idle"
    START_UP = "start-up"
    GAP = "gaps that do not recur"
    QUEUED = "gaps between queued kernels"
    BUSY = "the device's work"
    UNSEEN = "work that the trace lacks"
    PROFILER = "the profiler"


OPERATORS = (State.ARITHMETIC, State.MEMORY, State.CALLS)
WORKING = (*OPERATORS, State.PYTHON)
ON_CORE = (*WORKING, State.RUNNING, State.COMPILING, State.GC)
BLOCKED = (State.SLEEP, State.THREAD)


@dataclass(eq=False, slots=True)
class Slice:
    """The time that one stack sample, one kernel or one probe of the trace stands for."""

    time: int
    """On the host. For a kernel, that of its launch."""
    step: int
    """An index into the rank's steps."""
    ns: float
    """Nanoseconds of the mean step."""
    exposed_ns: float
    """The part that lengthens the step. Host time does so only while the device waits."""
    state: State
    stack: Stack
    """In backward, that of the forward line which made the node, if it is known."""
    thread_state: str = ""
    phase: str = ""
    operator: str = ""
    """The innermost one that was running, or else the next to run."""
    kernel: int = -1
    """An index into the device's calls, if this is the device's time."""
    in_graph: bool = False
    """Whether it is part of backward, or of a forward that backward went through."""
    sampled_stack: Stack = ()
    sure: bool = True
    """False if the stack has only the outer frames, which the operators around it share."""

    @property
    def on_host(self) -> bool:
        return self.kernel < 0


def total(slices: Iterable[Slice]) -> float:
    """Their exposed time."""
    return sum(each.exposed_ns for each in slices)


def times_of(slices: Iterable[Slice]) -> Ints:
    return np.array([each.time for each in slices], np.int64)


def totals(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    """The sum for each key, largest first."""
    sums: dict[K, float] = defaultdict(float)
    for key, weight in pairs:
        sums[key] += weight
    return dict(sorted(sums.items(), key=lambda pair: -pair[1]))


def heaviest(pairs: Iterable[tuple[K, float]]) -> K | None:
    return next(iter(totals(pairs)), None)
