"""Takes steps that are already past out of a job's shared memory, with no help from the job."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.memory import SharedMemory
from profd.agent._shared import reasons
from profd.agent._shared.stall import stall_threshold_s
from profd.daemon._captures.held_steps import HeldStep, HeldSteps, read_back
from profd.daemon._captures.run import NO_REASON, OpenWindow, Reason
from profd.model import Options, Process

_TYPICAL_STEPS = 31
_MARKS_OF_LAST_STEPS = 2048
_EARLIER_STEPS = 1000
_EARLIER_NS = 40_000_000_000
"""So far back the samples of earlier steps are kept, to stand in for those that few steps lack."""
_LAST_NS = 5_000_000_000
_NO_SAMPLES = "The earliest steps have lost their stack samples and garbage collections."
_NO_SCOPES = (
    "`agent.scope` was not recorded in all of this time: the job opens too many for the flight "
    "recorder's budget. A capture without --last has them all."
)


class Taken(NamedTuple):
    files: list[tuple[str, int]]
    """The kind and descriptor of each artifact. Empty if no step is held."""
    reason: Reason
    fields: dict[str, Any]
    """For the target."""


class _Choice(NamedTuple):
    steps: list[HeldStep]
    reason: Reason = NO_REASON
    by_clock: bool = False


def take(
    memory: SharedMemory,
    process: Process,
    options: Options,
    first: int | None,
    folder: Path,
    asked: float | None = None,
    is_dead: bool = False,
) -> Taken:
    """It blocks: call it in a thread.

    `first` is the step to begin with, if the plan names one. `asked` is the Unix time to count back
    from, if that is not now.
    """
    held = read_back(memory, lambda held: _is_enough(held, options, first), asked)
    if options.last_s is not None:
        choice = _by_time(held, options.last_s)
    else:
        choice = _by_count(held, options.last_steps or 1, first)
    return _copy(memory, held, choice, process, folder, is_dead)


def take_last(
    memory: SharedMemory, process: Process, count: int, ended: float, folder: Path
) -> Taken:
    """A dead process's last steps, with the one that it died in. `ended` is in Unix time.

    It cannot be captured again, so they go back as far as the latest that has its operators.
    """
    held = HeldSteps(memory, _MARKS_OF_LAST_STEPS, ended)
    if held.running is None:
        reason = Reason(
            reasons.PROCESS_EXITED, "The process ended, and these are its last seconds."
        )
        choice = _Choice(held.slices(held.now - _LAST_NS), reason, by_clock=True)
    else:
        text = f"The process ended in step {held.running.number}, which is recorded up to there."
        count = max(count, _steps_back_to_operators(held))
        choice = _Choice([*held.ended[-count:], held.running], Reason(reasons.PROCESS_EXITED, text))
    return _copy(memory, held, choice, process, folder, is_dead=True)


def take_window(
    memory: SharedMemory, process: Process, options: Options, window: OpenWindow, folder: Path
) -> Taken:
    """What the ring has of a window that was open when its process died."""
    held = HeldSteps(memory, layout.MARKS, time.time())
    times = (
        memory.chunk_time(*each) for each in zip(layout.RINGS, window.first_chunks, strict=True)
    )
    since = min([int(window.seen * 1e9) - held.clock_offset, *filter(None, times)])
    count = options.active_iters if (options.repeat or 1) == 1 else None
    steps = [step for step in held.ended if step.end > since][:count]
    text = (
        "The process died while recording. The trace has what the flight recorder held, with no "
        f"kernels, shapes or workers. `profctl postmortem --pid {process.pid}` says why it died."
    )
    choice = _Choice(steps or held.slices(since), Reason(reasons.PROCESS_EXITED, text), not steps)
    return _copy(memory, held, choice, process, folder, is_dead=True, firsts=window.first_chunks)


def _copy(
    memory: SharedMemory,
    held: HeldSteps,
    choice: _Choice,
    process: Process,
    folder: Path,
    is_dead: bool = False,
    firsts: Sequence[int] = (),
) -> Taken:
    steps, reason, by_clock = choice
    if not steps:
        return Taken([], reason, {})
    since = steps[0].start
    firsts = firsts or [memory.first_chunk_since(ring, since) for ring in layout.RINGS]
    stops = [memory.next_chunk(ring) for ring in layout.RINGS]
    chunks = {"first_chunks": firsts, "next_chunks": stops}
    ring_line = _line("ring", clock_offset=held.clock_offset, **chunks, past=True)
    sections = chain.from_iterable(map(memory.sections, layout.RINGS, firsts, stops))
    pages, has_all_samples = memory.journal(since - _EARLIER_NS)
    has_all_samples = has_all_samples or memory.journal(since)[1]
    earlier = [] if by_clock else [_earlier_line(memory, held, steps[0])]
    files = [("ring", write_unnamed(sections, folder))]
    try:
        # The job's lines come first, so that ours have the last word.
        lines = chain(pages, _step_lines(memory, held, steps), earlier, [ring_line])
        files.append(("spans", write_unnamed(lines, folder)))
    except OSError:
        os.close(files[0][1])
        raise
    fields = {
        "first_step": steps[0].number,
        "last_step": steps[-1].number,
        "steps": len(steps),
        "step_source": "clock" if by_clock else process.step_source,
        "recorder": "ring",
        "notes": (
            *([] if is_dead else _stall_note(held, process, steps)),
            *_notes(memory, held, steps, by_clock),
            *[_NO_SAMPLES][has_all_samples:],
            *process.switched_off,
        ),
    }
    return Taken(files, reason, fields)


def _is_enough(held: HeldSteps, options: Options, first: int | None) -> bool:
    """Whether older marks could change neither the choice of steps nor its notes."""
    if len(held.ended) < _TYPICAL_STEPS or not any(step.operators for step in held.ended):
        return False
    if options.last_s is not None:
        return held.ended[0].start <= held.now - int(options.last_s * 1e9)
    if first is None:
        return len(held.ended) >= (options.last_steps or 1)
    return held.ended[0].number <= first


def _by_count(held: HeldSteps, count: int, first: int | None) -> _Choice:
    if first is None:
        steps = held.ended[-count:]
    else:
        steps = [step for step in held.ended if first <= step.number < first + count]
        if held.running and first <= held.running.number < first + count:
            text = (
                f"Step {held.running.number} has not ended, and is recorded as far as it has come."
            )
            return _Choice([*steps, held.running], Reason(reasons.STALLED, text))
    if len(steps) == count:
        return _Choice(steps)
    if not held.ended:
        text = (
            "The flight recorder holds no whole step. If the job has only just started, try again. "
            "If it takes no steps, give a time, as in --last 5s."
        )
        return _Choice([], Reason(reasons.NO_STEPS, text))
    text = f"The flight recorder holds only {len(steps):,} of the {count:,} steps."
    return _Choice(steps, Reason(reasons.NOT_HELD, text))


def _by_time(held: HeldSteps, seconds: float) -> _Choice:
    since = held.now - int(seconds * 1e9)
    steps = [step for step in held.ended if step.end > since]
    by_clock, steps = not steps, steps or held.slices(since)
    if steps and steps[0].start <= since:
        return _Choice(steps, NO_REASON, by_clock)
    length = (held.now - steps[0].start) / 1e9 if steps else 0
    count = "" if by_clock else f", which is {len(steps):,} step{'s' * (len(steps) != 1)}"
    text = f"The flight recorder holds only {length:.1f} s of the {seconds:g} s{count}."
    return _Choice(steps, Reason(reasons.NOT_HELD, text), by_clock)


def _step_lines(memory: SharedMemory, held: HeldSteps, steps: list[HeldStep]) -> Iterator[bytes]:
    pid = memory.word(layout.PID_AT)
    tid = Counter(step.tid for step in steps).most_common(1)[0][0]
    tid = tid or (held.running.tid if held.running else pid)
    yield _line("process", pid=pid, tid=tid)
    for step in steps:
        fields: dict[str, Any] = {} if step.operators else {"operators": False}
        if step.tid not in (0, tid):
            fields["tid"] = step.tid
        start, end = step.start + held.clock_offset, step.end + held.clock_offset
        yield _line("step", n=step.number, start=start, end=end, **fields)


def _earlier_line(memory: SharedMemory, held: HeldSteps, first: HeldStep) -> bytes:
    """The starts of the steps that lead up to the first one."""
    newest = memory.marks(1)[0].step if held.running else first.number
    starts: dict[int, int] = {}
    for mark in memory.marks(max(newest - first.number, 0) + _EARLIER_STEPS):
        if mark.time <= first.start:
            starts.setdefault(mark.step, mark.time + held.clock_offset)
    return _line("earlier", starts=list(starts.values())[1:])  # the oldest may be cut short


def _stall_note(held: HeldSteps, process: Process, steps: list[HeldStep]) -> Iterator[str]:
    running, recent = held.running, held.ended[-_TYPICAL_STEPS:]
    if running and recent and running not in steps:
        length = (running.end - running.start) / 1e9
        if length > stall_threshold_s(median(step.end - step.start for step in recent) / 1e9):
            yield (
                f"The job has been in step {running.number} for {length:.0f} s. "
                f"`profctl stacks --pid {process.pid}` shows where."
            )


def _notes(
    memory: SharedMemory, held: HeldSteps, steps: list[HeldStep], by_clock: bool
) -> Iterator[str]:
    if by_clock:
        parts = "each stretch with or without operators counts" if steps[1:] else "all of it counts"
        yield f"No whole step is held for this time, so {parts} as one."
    is_bare = not by_clock and not any(step.operators for step in steps)
    if is_bare and (back := _steps_back_to_operators(held)):
        yield f"The latest step that has its operators was {back:,} steps back."
    if memory.word(layout.SCOPES_SINCE_AT) > steps[0].start + 1_000_000:
        yield _NO_SCOPES


def _steps_back_to_operators(held: HeldSteps) -> int:
    return next((back for back, step in enumerate(reversed(held.ended), 1) if step.operators), 0)


def _line(kind: str, **fields: Any) -> bytes:
    return json.dumps({"t": kind, **fields}).encode() + b"\n"


def write_unnamed(parts: Iterable[bytes], folder: Path) -> int:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(parts)
        file.flush()
        return os.dup(file.fileno())
