"""The states of the account, and what a stack sample says of them."""

from __future__ import annotations

from enum import Enum
from functools import lru_cache

from profd._diagnosis import libraries, places
from profd._diagnosis.frames import Stack
from profd._diagnosis.libraries import matches, shows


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
_OPEN_TO_SAMPLES = (*WORKING, State.RUNNING, State.GAP)


@lru_cache(maxsize=4096)
def phase_of(stack: Stack) -> str:
    """The field of `Phases` that a sample counts for, by the libraries on its stack.

    A framework may run a whole step as its optimizer's closure, so the optimizer is tried last.
    """
    if shows(stack, libraries.COLLECTIVE):
        return "communication_ms"
    # A loader's transforms are modules too, and backward may run a forward again.
    for frame in stack:
        if matches(frame, libraries.DATA):
            return "input_ms"
        if matches(frame, libraries.BACKWARD):
            return "backward_ms"
    for frame in reversed(stack):
        if matches(frame, libraries.OPTIMIZER):
            return "optimizer_ms"
        if matches(frame, libraries.LAYERS):
            # A compiled optimizer runs no module.
            updates = shows(stack, libraries.OPTIMIZER) and not places.calls_module(stack)
            return "optimizer_ms" if updates else "forward_ms"
    return "other_ms"


def sampled_state(part: State, stack: Stack, doing: str, is_known: bool = False) -> State:
    """What a sample adds to the `part` that a trace shows: whether the thread ran, or what for
    it waited. `is_known` says that the trace has one of torch's own operators there."""
    if libraries.shows(stack, libraries.COMPILES) and not _only_imports(stack):
        return State.COMPILING
    if doing == "gil" and part is not State.GC:
        return State.GIL
    if part is State.IDLE and stack and not places.is_idle(stack):
        part = State.PYTHON
    if is_known or part not in _OPEN_TO_SAMPLES or not stack:
        return part
    if places.is_idle(stack):
        return State.IDLE
    if doing == "lock" or (doing not in ("python", "run") and places.is_waiting(stack)):
        return State.RANK if libraries.shows(stack[-3:], libraries.DISTRIBUTED) else State.THREAD
    if doing in ("sleep", "io"):
        return State.SLEEP
    if (part is State.GAP and doing) or (part is State.ARITHMETIC and doing == "python"):
        return State.PYTHON
    return part


def _only_imports(stack: Stack) -> bool:
    """A compilation imports too, but then the compiler's frames come first."""
    return places.is_importing(stack[: len(libraries.above(stack, libraries.COMPILES)) + 1])
