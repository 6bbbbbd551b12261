"""Shows how a capture turned out."""

from __future__ import annotations

from typing import Any

import click
import msgspec

from profd._diagnosis.deaths.captures import add_postmortem
from profd.cli._args.exports import Exports
from profd.cli._render.summary import print_summary
from profd.cli._terminal.output import COMPLETE, FAILURE, PARTIAL, note, print_json, safe, styled
from profd.client import Client
from profd.client._diagnose.local import is_this_host
from profd.client._outside.checks import SAMPLED
from profd.client._stored import downloaded
from profd.model import Capture, NotFound, ProfdError, State, Target, jobs
from profd.model._text import duration, plural

_STATUS = {State.PARTIAL: PARTIAL, State.FAILED: FAILURE, State.CANCELLED: FAILURE}
_COLOURS = {State.COMPLETE: "green", State.PARTIAL: "yellow", State.FAILED: "red"}
_TARGETS_SHOWN = 8
_RECORDED_BY = {"ring": " from the ring", "kineto": " from Kineto"}


def report(client: Client, capture: Capture, as_json: bool, exports: Exports | None = None) -> int:
    """Print the capture and its summary, and run the exports. Returns the exit status."""
    status = _STATUS.get(capture.state, COMPLETE)
    if not as_json:
        try:
            _print_capture(client, capture)
        except BrokenPipeError:  # as after `| head`, which is no reason to go without the files
            export(client, capture, exports)
            raise
    print_reasons(capture)
    document: dict[str, Any] = {**msgspec.to_builtins(capture), "files": []}
    if as_json and capture.state.has_result:
        try:
            document["verdict"] = client.summary(capture.id).verdict
        except NotFound:
            pass
        except ProfdError as error:
            note(str(error))
    if exports is not None and export(client, capture, exports):
        exports.report(quiet=as_json)
        document.update(files=exports.files, exports=exports.results)
        if exports.status != COMPLETE:
            note(f"The capture is in the store: `profctl export {capture.id}` tries again.")
            status = PARTIAL
    elif capture.state.has_result and not as_json:
        print_next_commands(capture)
    if as_json:
        print_json(document)
    return status


def print_next_commands(capture: Capture) -> None:
    click.echo(f"For the report: profctl open {capture.id}")
    click.echo(f"For the whole trace: profctl export {capture.id} -o trace.json.gz")


def export(
    client: Client, capture: Capture, exports: Exports | None, postmortem_id: str = ""
) -> bool:
    """Returns whether there was anything to do. The post-mortem is of a death since the capture."""
    if exports is None or not (exports.wanted and capture.state.has_result):
        return False
    with downloaded(client, capture.id) as folder:
        for postmortem in client.postmortems(id_prefix=postmortem_id) if postmortem_id else ():
            add_postmortem(folder, postmortem)
        exports.run(folder, f"profd-{capture.id}")
    return True


def _print_capture(client: Client, capture: Capture) -> None:
    print_heading(capture)
    if capture.state.has_result:
        try:
            print_summary(client.summary(capture.id))
        except ProfdError as error:
            note(str(error))


def print_heading(capture: Capture) -> None:
    state = styled(capture.state.value, fg=_COLOURS.get(capture.state), bold=True)
    click.echo(f"Capture {capture.id}: {state}")
    for target in capture.targets[:_TARGETS_SHOWN]:
        click.echo(safe(f"  {_label(target)}: {_describe(target)}"))
    if (more := len(capture.targets) - _TARGETS_SHOWN) > 0:
        click.echo(f"  and {more} more, which --json lists")
    notes = (*capture.notes, *_clock_note(capture), *(n for t in capture.targets for n in t.notes))
    for text in dict.fromkeys(notes):
        click.echo(f"  Note: {safe(text)}")


def print_reasons(capture: Capture) -> None:
    """Say why each target is not complete. Ranks with the same state and reason share a line."""
    groups: dict[tuple[object, ...], list[Target]] = {}
    for index, target in enumerate(capture.targets):
        if target.reason:
            unranked_index = index if target.rank is None else None
            groups.setdefault((target.state, target.reason, unranked_index), []).append(target)
    for first, *others in groups.values():
        label = _label(first)
        who = f"{label[0].upper()}{label[1:]}"
        if others:
            who = f"Ranks {jobs.format_ranks(t.rank or 0 for t in (first, *others))}"
        state = first.state.value if first.pid else "missing"
        verb = "" if first.pid and first.state is State.FAILED else "are " if others else "is "
        note(f"{who} {verb}{state}. {first.reason}")


def _label(target: Target) -> str:
    elsewhere = target.pid and target.host and not is_this_host(target.host)
    return f"{target.label} on {target.host}" if elsewhere else target.label


def _clock_note(capture: Capture) -> list[str]:
    recorded = [target for target in capture.targets if target.state.has_result]
    if len({target.host for target in recorded}) < 2:
        return []
    offsets = [target.clock_offset_ns for target in recorded]
    error = 2 * max(target.clock_error_ns for target in recorded)
    return [
        f"The hosts' clocks were up to {duration((max(offsets) - min(offsets)) / 1e6)} apart, "
        f"and are corrected to within {duration(error / 1e6)}."
    ]


def _describe(target: Target) -> str:
    if not target.state.has_result:
        return target.state.value if target.pid else "missing"
    if target.step_source == SAMPLED:
        return f"{plural(target.events, 'stack sample')} from py-spy, and no pause"
    span = f"{target.first_step}–{target.last_step}" if target.steps > 1 else target.first_step
    operators = ""
    if (recorded := target.operator_steps) is not None and recorded < target.steps:
        operators = f", operators in {recorded:,} of them" if recorded else ", no operators"
    return (
        f"{plural(target.steps, 'step')} ({span}, source: {target.step_source}){operators}, "
        f"{plural(target.events, 'event')}{_RECORDED_BY.get(target.recorder, '')}, "
        + (f"longest pause {duration(target.pause_ms)}" if target.pause_ms else "no pause")
    )
