"""Puts incidents into words."""

from __future__ import annotations

import click

from profd._diagnosis.hangs.frames import may_wait_for_ranks
from profd.cli._render.stacks import print_frames
from profd.cli._terminal.layout import print_paragraph
from profd.cli._terminal.output import safe, styled
from profd.client._diagnose.local import is_this_host
from profd.model import Incident
from profd.model._text import clock_time, duration

_OF_PACE = ("change", "recovery")
_NO_CULPRIT = "No one function was seen to take the extra time."


def print_incident(
    incident: Incident, location: str, whole_stack: bool = False, with_host: bool = False
) -> None:
    """`location` says where the process is now, if that is known."""
    who = f"pid {incident.pid}"
    who = who if incident.rank is None else f"rank {incident.rank} ({who})"
    is_local = is_this_host(incident.host)
    kind = styled(
        incident.kind,
        fg="red" if incident.kind in ("hang", "death", "memory") else "yellow",
        bold=True,
    )
    who += f" on {safe(incident.host)}" if with_host or not is_local else ""
    click.echo(f"{clock_time(incident.time)}  {kind}  {who}")
    print_paragraph(_describe(incident), "  ")
    if incident.where:
        print_paragraph(incident.where, "  Where: ")
    if incident.finding and incident.kind in ("hang", *_OF_PACE):
        print_paragraph(incident.finding, "  Cause: ")
    if incident.guard:
        print_paragraph(incident.guard, "  Guard: ")
    if whole_stack:
        print_frames(incident.frames, "    ")
    elif incident.frames and f"({incident.frames[-1].file}:" not in incident.where:
        print_paragraph(str(incident.frames[-1]), "  In:    ")
    if incident.note:
        print_paragraph(incident.note, "  Note:  ")
    if location:
        print_paragraph(location, "  Now:   ")
    where = f" (on {safe(incident.host)})" if with_host and not is_local else ""
    if incident.kind in _OF_PACE:
        click.echo(f"  See:   profctl history --pid {incident.pid}{where}")
    if incident.postmortem_id:
        click.echo(f"  See:   profctl postmortem {incident.postmortem_id}{where}")
    elif incident.capture_id:
        click.echo(f"  See:   profctl show {incident.capture_id}{where}")


def _describe(incident: Incident) -> str:
    length, step = duration(incident.duration_ms), incident.step
    if incident.kind in ("death", "memory"):
        return incident.finding + f" It was in step {step}." * bool(step)
    if incident.kind == "recompile":
        return _describe_recompile(incident)
    if incident.kind == "blocked":
        times = f"{incident.count:,} times, for up to" if incident.count > 1 else "for"
        return f"The event loop was blocked {times} {length}."
    if incident.kind == "hang" and not incident.frames:
        return f"No step had ended for {length}, at step {step} or soon after."
    text = {
        "hang": f"Step {step} had not ended after {length}",
        **dict.fromkeys(("slowdown", *_OF_PACE), f"From step {step} on, steps took {length}"),
    }.get(incident.kind, f"Step {step} took {length}")
    usual = "an earlier" if incident.kind in _OF_PACE else "a usual"
    text += f", against {usual} {duration(incident.normal_ms)}." if incident.normal_ms else "."
    excess = incident.duration_ms - (incident.normal_ms or 0)
    for part, what in (
        (incident.data_wait_ms, "waiting for input"),
        (incident.gc_ms, "collecting"),
    ):
        if part > max(excess, 1) / 4:
            text += f" It spent {duration(part)} {what}."
    if incident.rank is not None and may_wait_for_ranks(incident.frames) and not incident.finding:
        text += " It may have been waiting for another rank."
    return text if incident.where or incident.kind != "slow" else f"{text} {_NO_CULPRIT}"


def _describe_recompile(incident: Incident) -> str:
    several = incident.count > 1
    times = f" {incident.count:,} times" if several else ""
    when = f" {'up to' if several else 'in'} step {incident.step}" if incident.step else ""
    return f"torch.compile recompiled{times}{when}, which lost {duration(incident.duration_ms)}."
