"""How long a capture may take, and what to say of one that takes longer."""

from __future__ import annotations

import time

from profd.daemon import _proc
from profd.daemon._run import Run, Slot
from profd.model import Invalid, Options, Process, State

GRACE_S = 2.0
"""After the deadline, for the agent to end the window and say so."""
BASE_TIMEOUT_S = 60.0
FIRST_STEP_TIMEOUT_S = 15.0
UNTIL_STOPPED_TIMEOUT_S = 3600.0
MAX_FINISHING_S = 600.0
_SILENCE_S = 3.0
_SLOWDOWN = 3


def window_timeout(options: Options, processes: list[Process]) -> float:
    """The user's, or else a minute more than thrice what the window should take."""
    furthest = max(process.step for process in processes)
    if options.start_step is not None and options.start_step <= furthest:
        raise Invalid(
            f"The job is at step {furthest}, so it is too late for --start-step "
            f"{options.start_step}. Choose a later one."
        )
    if options.timeout_s is not None:
        return options.timeout_s
    step_s = max(process.step_ms or 1000 for process in processes) / 1e3
    steps = options.wait + (options.warmup or 0) + (options.active_iters or 1)
    cycle_s = steps * step_s + (options.duration_s or 0)
    lead = max((options.start_step or 0) - min(process.step for process in processes), 0)
    expected = cycle_s * (options.repeat or 1) + (lead + 1) * step_s
    base = UNTIL_STOPPED_TIMEOUT_S if options.until_stopped else BASE_TIMEOUT_S
    return float(round(base + _SLOWDOWN * expected))


def first_step_timeout(options: Options) -> float:
    return options.timeout_s or FIRST_STEP_TIMEOUT_S


def gave_up(run: Run, slot: Slot) -> str:
    """Why to wait no longer for a target that is overdue; empty if it is still worth it."""
    target, overdue = slot.target, time.time() - run.deadline
    silent = time.monotonic() - slot.heard > _SILENCE_S
    if run.cancelled:
        return "It was cancelled."
    if not silent and overdue < (MAX_FINISHING_S if _making_headway(slot) else GRACE_S):
        return ""
    found = _proc.stat(target.pid)
    if found is not None and found.state in "Tt":
        cause = f"The process is stopped: `kill -CONT {target.pid}` resumes it."
    elif silent:
        cause = "Its agent is silent, so some thread may be holding the GIL."
    else:
        cause = target.reason or "Raise --timeout."
    return (
        f"Timed out after {run.options.timeout_s:g} s, while {target.state.value}. {cause} "
        "If a trace comes later, it will still be stored."
    )


def _making_headway(slot: Slot) -> bool:
    """Saving the trace, or in a long last step. While it is live, a reason means a stall."""
    return slot.target.state is not State.WAITING and not slot.target.reason
