"""Chooses the step at which each process starts to record.

The plan uses only the step counters that the agents report, so it needs no barrier or collective
that a dead rank could hang. It starts far enough ahead of the fastest rank to arm all ranks first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from profd.agent._shared.protocol import DEFAULT_DURATION_S
from profd.model._checks import MAX_STEPS
from profd.model._errors import Invalid
from profd.model._records import Options, Process, Target, is_past

_ARMING_S = 0.25
"""The time to arm one host. Most of it is for writing the manifest, as the store may be on NFS."""
_ARMING_PER_PROCESS_S = 0.001
_MAX_SPEEDUP = 2.0
"""Until it is armed, a job may run this much faster than its median step says."""
_MAX_PACE_RATIO = 1.5
"""Ranks whose median steps differ by no more than this factor are taken to run in lockstep."""
_DEFAULT_STEPS_AHEAD = 3
"""How far ahead to start in a job whose step time is not known yet."""
_BY_TIME = "so they are aligned by time, and their step numbers may differ."


class Plan(Struct, frozen=True, kw_only=True):
    """What a capture will record. `targets` has one entry for each process, in the same order."""

    options: Options
    targets: tuple[Target, ...]
    alignment: str = ""
    notes: tuple[str, ...] = ()
    spans_hosts: bool = False
    """Whether this is one host's part of a capture that has targets on other hosts too."""
    may_end_early: bool = False
    """Whether nobody asked for this length, so that a window which is cut short lacks nothing."""


def arming_time_s(processes: int) -> float:
    """How long a daemon may take to get a request to this many agents."""
    return _ARMING_S + _ARMING_PER_PROCESS_S * processes


def plan_start(processes: Sequence[Process], options: Options, armed_by: float) -> Plan:
    """Plan a capture. `armed_by` is the Unix time by which every agent should have the request."""
    if is_past(options):
        return _plan_past(processes, options)
    furthest = max(process.step for process in processes)
    if options.start_step is not None and options.start_step <= furthest:
        raise Invalid(
            f"The job is at step {furthest}, so it is too late for --start-step "
            f"{options.start_step}. Choose a later one."
        )
    if len(processes) == 1:
        return Plan(options=options, targets=(target_of(processes[0]),))
    live = [process for process in processes if not process.stale] or list(processes)
    paces = sorted(process.step_ms / 1e3 for process in live if process.step_ms)
    pace = paces[len(paces) // 2] if paces else None
    comparable = _counters_comparable(live, pace)
    lockstep = bool(paces) and (comparable or max(paces) <= _MAX_PACE_RATIO * min(paces))
    starts: list[int | None]
    if options.start_step is not None:
        starts, comparable = [options.start_step] * len(processes), True
    elif all(map(_is_idle, live)):
        # Idle ranks start together at their next step anyway. A fixed start step would also keep
        # the agent from recording an inference or validation loop.
        starts, lockstep = [None] * len(processes), False
    elif comparable:
        earliest = max(_first_safe_step(process, pace, armed_by) for process in live)
        starts = [earliest + _lead_in_steps(options)] * len(processes)
    elif lockstep and pace is not None:
        starts = _starts_at_same_moment(processes, live, pace, armed_by, _lead_in_steps(options))
    else:
        starts = [None] * len(processes)
    steps = f"from {min(p.step for p in live)} to {max(p.step for p in live)}"
    note = f"The processes' step counters are not comparable ({steps}), {_BY_TIME}"
    return Plan(
        options=_duration_as_steps(options, pace) if lockstep and pace is not None else options,
        targets=tuple(map(target_of, processes, starts)),
        alignment="step" if comparable else "time",
        notes=() if comparable else (note,),
    )


def _plan_past(processes: Sequence[Process], options: Options) -> Plan:
    """Ranks that number their steps alike take the same ones: the last that all have ended."""
    live = [process for process in processes if not process.stale and process.step_ms]
    pace = min((process.step_ms or 0 for process in live), default=0) / 1e3
    if len(processes) == 1 or not live or not _counters_comparable(live, pace):
        alignment = "" if len(processes) == 1 else "time"
        return Plan(options=options, targets=tuple(map(target_of, processes)), alignment=alignment)
    notes: tuple[str, ...] = ()
    if options.last_s is not None:
        stepping_s = options.last_s - min(process.since_step_s or 0 for process in live)
        if stepping_s <= 0:  # no step ended in that time
            return Plan(options=options, targets=tuple(map(target_of, processes)), alignment="time")
        count = math.ceil(min(stepping_s / pace, MAX_STEPS))
        notes = (
            f"So that all ranks have the same steps, {options.last_s:g} s is taken as {count:,} "
            "usual ones.",
        )
        options = replace(options, last_s=None, last_steps=count)
    # It may be below the first step, 1. Each daemon then counts back from the last by itself.
    start = min(process.step for process in live) - (options.last_steps or 0)
    targets = (target_of(p, start if start > 0 and not p.attached else None) for p in processes)
    return Plan(options=options, targets=tuple(targets), alignment="step", notes=notes)


def target_of(process: Process, start_step: int | None = None) -> Target:
    return Target(
        pid=process.pid,
        rank=process.rank,
        world_size=process.world_size,
        host=process.host,
        command=process.command,
        start_step=start_step,
    )


def _is_idle(process: Process) -> bool:
    if process.since_step_s is None:
        return not process.step
    return process.step_ms is not None and process.stalled


def _counters_comparable(live: Sequence[Process], pace: float | None) -> bool:
    """Whether the processes number their steps alike.

    Such counters differ by at most one, plus the steps taken while the counters were being read.
    """
    if len(live) > 1 and any(p.attached for p in live):
        return False
    spread = max(p.step for p in live) - min(p.step for p in live)
    asking = max(p.answered for p in live) - min(p.asked for p in live)
    return spread <= 1 + (_MAX_SPEEDUP * asking / pace if pace else 0)


def _step_at(process: Process, pace: float, time: float) -> float:
    """Estimate the process's step at a Unix time, including the fraction of it that has passed."""
    read_at = (process.asked + process.answered) / 2
    return process.step + min((process.since_step_s or 0) / pace, 1) + (time - read_at) / pace


def _first_safe_step(process: Process, pace: float | None, armed_by: float) -> int:
    """The first step that cannot have begun when the request arrives."""
    if pace is None:
        return process.step + _DEFAULT_STEPS_AHEAD
    passed = min((process.since_step_s or 0) / pace, 1)
    return process.step + 1 + int(passed + _MAX_SPEEDUP * max(armed_by - process.asked, 0) / pace)


def _lead_in_steps(options: Options) -> int:
    """The steps before the first recorded one. Only the agent knows if CUDA needs a warm-up."""
    cpu_only = options.activities == ("cpu",)
    return options.wait + (int(not cpu_only) if options.warmup is None else options.warmup)


def _starts_at_same_moment(
    processes: Sequence[Process], live: Sequence[Process], pace: float, armed_by: float, lead: int
) -> list[int | None]:
    """For each process, the number that its own counter gives to one common step of the job."""
    first = max(live, key=lambda process: process.step)
    start = _first_safe_step(first, pace, armed_by) + lead + 1
    origin = _step_at(first, pace, armed_by)
    return [
        None if p.stale or not p.step else start + round(_step_at(p, pace, armed_by) - origin)
        for p in processes
    ]


def _duration_as_steps(options: Options, pace: float) -> Options:
    """Turn a time window into a number of steps, or ranks would end it on different steps."""
    if options.active_iters is not None or options.until_stopped:
        return options
    steps = math.ceil(min((options.duration_s or DEFAULT_DURATION_S) / pace, MAX_STEPS))
    return replace(options, duration_s=None, active_iters=steps)
