"""Gives an incident its place and its cause."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from profd._diagnosis.frames import Stack, line_label
from profd._diagnosis.incidents import blame
from profd.agent._shared.samples import OTHER_GIL, OWN_GIL, PAUSED, Seen
from profd.model import Frame, Incident

_DEPTH = 100
_COLLECTION = "garbage collection"
_DEVICE_BUSY = (
    "The device took the extra time: it had more work, ran slower, or waited for another rank."
)
_NOTES = {
    PAUSED: "The whole process was not running. It was stopped, throttled by its cgroup, "
    "or starved of CPU.",
    OWN_GIL: "C code held the GIL. The place is where the job was on letting it go, so "
    "the cause is there or just before.",
    OTHER_GIL: "Another thread held the GIL in C code. The place, if any, is where that "
    "thread was just afterwards.",
}


class Evidence(NamedTuple):
    """The fields of a `Caught` message. Times are in nanoseconds."""

    during: Sequence[Seen]
    usual: Sequence[Seen]
    steps: int = 1
    total_ns: int = 0
    usual_ns: int = 0
    callback_start: int = 0


def explain(incident: Incident, evidence: Evidence) -> Incident:
    if incident.kind == "hang":
        stack = blame.timed(evidence.during)[0][0] if evidence.during else ()
        return _placed(incident, _where(stack, evidence.usual), stack)
    if incident.kind == "blocked":
        return _blocked_loop(incident, evidence)
    return _slow_steps(incident, evidence)


def _slow_steps(incident: Incident, evidence: Evidence) -> Incident:
    normal = evidence.usual_ns * evidence.steps
    if normal > 0.9 * evidence.total_ns:  # every step exceeds a fixed threshold, so explain it all
        normal = 0
    excess = evidence.total_ns - normal
    during, usual = (blame.timed(map(_exposed, each)) for each in evidence[:2])
    stack = blame.culprit(during, usual, normal, excess)
    where = _where(stack, evidence.usual)
    delays = {each: sum(s.ns for s in evidence.during if s.delay == each) for each in _NOTES}
    delay = next((cause for cause, time in delays.items() if time >= excess / 2), "")
    kind, note = "slow", _NOTES.get(delay, "")
    if delay == PAUSED:
        kind = "paused"
    elif incident.gc_ms * 1e6 * evidence.steps >= excess / 2:
        kind, where, note = "gc", _collecting(where), ""
    elif not (stack or note) and any(seen.hidden for seen in (*evidence.during, *evidence.usual)):
        note = _DEVICE_BUSY if sum(ns for lost, ns in during if lost) < excess / 2 else ""
    kind = kind if incident.kind == "slow" else incident.kind
    incident = replace(incident, kind=kind, note=f"{note} {incident.note}".strip())
    return _placed(incident, where, stack)


def _exposed(seen: Seen) -> Seen:
    """What the host does behind a busy device makes no step longer."""
    return seen._replace(stack=()) if seen.hidden else seen


def _blocked_loop(incident: Incident, evidence: Evidence) -> Incident:
    stack = blame.culprit(blame.timed(evidence.during), (), 0, incident.duration_ms * 1e6)
    where = _where(stack[evidence.callback_start :], ())
    is_collection = incident.gc_ms >= incident.duration_ms / 2
    return _placed(incident, _collecting(where) if is_collection else where, stack)


def _collecting(where: str) -> str:
    return f"{_COLLECTION} in {where}" if where else _COLLECTION


def _where(stack: Stack, usual: Sequence[Seen]) -> str:
    return line_label(line) if (line := blame.place(stack, usual)) else ""


def _placed(incident: Incident, where: str, stack: Stack) -> Incident:
    frames = (Frame(function=name, file=file, line=line) for name, file, line in stack[-_DEPTH:])
    return replace(incident, where=where, frames=tuple(frames))
