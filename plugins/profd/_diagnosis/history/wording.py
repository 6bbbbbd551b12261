"""Puts a change into words. Its cause follows from its line's state, until a finding says more."""

from __future__ import annotations

from msgspec.structs import replace

from profd._diagnosis.frames import name_of, parse_place
from profd._diagnosis.states import State
from profd.model import PaceChange
from profd.model._history import DRIFT, RECOVERY
from profd.model._text import clock_time, duration

STRAGGLER, DEVICE, EVERY_LINE = "straggler", "device", "every-line"
NEW = "New: "
"""Begins the headline of a finding that explains a change."""
_LOOK = "See what that line does that it did not before: its data, a setting or a schedule."
_CAUSES = {
    State.PYTHON: ("python-code", "{} runs Python for {}", _LOOK),
    State.RUNNING: ("heavy-operator", "{} computes for {}", _LOOK),
    State.SLEEP: (
        "blocking-call",
        "{} sleeps or waits for I/O for {}",
        "Check what it waits for, such as a disk or a service, or move it off the training thread.",
    ),
    State.INPUT: (
        "input",
        "{} waits for input for {}",
        "Check the storage and the data. `profctl trigger --workers` shows the workers' lines.",
    ),
    State.THREAD: (
        "waits-for-thread",
        "{} waits for a thread or a lock for {}",
        "`profctl trigger` shows what the other thread runs.",
    ),
    State.GIL: ("gil", "{} waits for the GIL for {}", "`profctl trigger` shows what holds it."),
    State.COMPILING: (
        "recompiles",
        "{} compiles for {}",
        "`profctl watch` names the guard that fails.",
    ),
    State.RANK: (
        STRAGGLER,
        "{} waits for other ranks for {}",
        "The history of the whole job, on all its hosts, names the rank that fell behind.",
    ),
    State.BUSY: (
        DEVICE,
        "The device is busy for {1}",
        "It has more work, runs slower, or waits for a rank. `profctl trigger` shows its kernels.",
    ),
}
_NO_LINE = "No line stands out: each step has {} work, or the cores have become {}."


def explained(change: PaceChange) -> PaceChange:
    if not change.lines:
        finding = _NO_LINE.format(*(("more", "slower") if change.is_slower else ("less", "faster")))
        advice = "Check the sizes of the batches, and the machine's clocks and other jobs."
        return replace(change, cause=EVERY_LINE, finding=finding, advice=advice * change.is_slower)
    line = change.lines[0]
    known = {state.value: words for state, words in _CAUSES.items()}
    cause, text, advice = known.get(line.state, _CAUSES[State.RUNNING])
    name = name_of(place) if (place := parse_place(line.where)) else "The job"
    finding = text.format(name, "longer" if change.is_slower else "less time") + "."
    return replace(change, cause=cause, finding=finding, advice=advice * change.is_slower)


def headline(change: PaceChange) -> str:
    what = {DRIFT: "Slowing down since", RECOVERY: "Recovered at"}.get(change.kind)
    what = what or f"{'Slower' if change.is_slower else 'Faster'} since"
    times = f"{duration(change.before_ms)} → {duration(change.after_ms)}"
    share = change.after_ms / (change.before_ms or 1) - 1
    return f"{what} {clock_time(change.at)} (step {change.step:,}): {times} a step ({share:+.0%})."
