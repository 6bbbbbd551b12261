"""Decides how long a capture may take, and which of its targets to stop waiting for."""

from __future__ import annotations

from profd import host
from profd.agent._shared import reasons
from profd.daemon._captures.clock import Clock
from profd.daemon._captures.run import Reason, Run, Slot
from profd.model import Options, Process, State

GRACE_S = 2.0
"""How long after the deadline an agent has to end its window and report that."""
BASE_TIMEOUT_S = 60.0
FIRST_STEP_TIMEOUT_S = 15.0
UNTIL_STOPPED_TIMEOUT_S = 3600.0
MAX_FINISHING_S = 600.0
"""How long after the deadline the daemon waits for a target that is still making progress."""
_SILENT_AFTER_S = 3.0
_LEFT_BEHIND_AFTER_S = 5.0
_SLOWDOWN = 3


def window_timeout(options: Options, processes: list[Process]) -> float:
    """The user's timeout. By default, a minute plus three times the window's expected length."""
    if options.timeout_s is not None:
        return options.timeout_s
    step_s = max((process.step_ms or 1000 for process in processes), default=0) / 1e3
    steps = options.wait + (options.warmup or 0) + (options.active_iters or 1)
    cycle_s = steps * step_s + (options.duration_s or 0)
    lead = max((options.start_step or 0) - min((p.step for p in processes), default=0), 0)
    expected = cycle_s * (options.repeat or 1) + (lead + 1) * step_s
    base = UNTIL_STOPPED_TIMEOUT_S if options.until_stopped else BASE_TIMEOUT_S
    return float(round(base + _SLOWDOWN * expected))


def first_step_timeout(options: Options) -> float:
    """How long an agent waits in a process that has never taken a step."""
    return options.timeout_s or FIRST_STEP_TIMEOUT_S


def overdue(run: Run, clock: Clock) -> list[tuple[Slot, Reason]]:
    """The pending targets that the daemon should stop waiting for, each with its reason."""
    pending = [slot for slot in run.slots.values() if slot.pending]
    if run.cancelled:
        return [(slot, Reason(reasons.CANCELLED, "It was cancelled.")) for slot in pending]
    if clock.time() >= run.deadline + GRACE_S:
        expired = (slot for slot in pending if not _deserves_more_time(run, slot, clock))
        return [(slot, _timed_out(run, slot, clock)) for slot in expired]
    # A rank that hangs makes its peers hang too. So ranks count as left behind only once another
    # has delivered, and only if none of the remaining ones has begun to record.
    others_are_done = run.spans_hosts or any(slot.stored for slot in run.slots.values())
    if others_are_done and all(_never_began(slot, clock) for slot in pending):
        return [(slot, _left_behind(slot)) for slot in pending]
    return []


def explain_silence(pid: int) -> str:
    """Tell the user why an agent may not be answering, and what to try."""
    if host.is_stopped(pid):
        return f"The process is stopped: `kill -CONT {pid}` resumes it."
    return (
        "Its agent is silent, so some thread may be holding the GIL, or Python is shutting down. "
        f"`profctl stacks --pid {pid}` shows where."
    )


def _never_began(slot: Slot, clock: Clock) -> bool:
    silent_s = clock.monotonic() - slot.last_heard
    return slot.target.state is State.WAITING and silent_s > _LEFT_BEHIND_AFTER_S


def _is_silent(slot: Slot, clock: Clock) -> bool:
    return clock.monotonic() - slot.last_heard > _SILENT_AFTER_S


def _deserves_more_time(run: Run, slot: Slot, clock: Clock) -> bool:
    """Whether a target past its deadline is still saving its trace, or in a long last step."""
    target = slot.target
    progressing = target.state is not State.WAITING and target.reason_code != reasons.STALLED
    within_limit = clock.time() - run.deadline < MAX_FINISHING_S
    return progressing and within_limit and not _is_silent(slot, clock)


def _timed_out(run: Run, slot: Slot, clock: Clock) -> Reason:
    target = slot.target
    if _is_silent(slot, clock) or host.is_stopped(target.pid):
        cause = explain_silence(target.pid)
    else:
        cause = target.reason or "Raise --timeout."
    return Reason(
        reasons.TIMEOUT,
        f"Timed out after {run.options.timeout_s:g} s, while {target.state.value}. {cause} "
        "If a trace comes later, it will still be stored.",
    )


def _left_behind(slot: Slot) -> Reason:
    text = "It did not answer in time to record with the other ranks."
    return Reason(reasons.NOT_ANSWERING, f"{text} {explain_silence(slot.target.pid)}")
