"""The unit of the account: a piece of the step, with what ran in it and how much it cost."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from profd._diagnosis.frames import Stack as Stack
from profd._diagnosis.states import BLOCKED as BLOCKED
from profd._diagnosis.states import ON_CORE as ON_CORE
from profd._diagnosis.states import OPERATORS as OPERATORS
from profd._diagnosis.states import WORKING as WORKING
from profd._diagnosis.states import State as State
from profd._diagnosis.weights import heaviest as heaviest
from profd._diagnosis.weights import totals as totals
from profd.trace._model import Ints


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
