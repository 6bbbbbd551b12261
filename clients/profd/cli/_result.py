"""Shows how a capture turned out."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import click
import msgspec

from profd.cli._exports import Exports, downloaded
from profd.cli._output import (
    COMPLETE,
    FAILURE,
    PARTIAL,
    duration,
    note,
    plural,
    print_json,
    safe,
    styled,
)
from profd.cli._summary import print_summary
from profd.client import Client
from profd.model import Capture, NotFound, State, Target

_STATUS = {State.PARTIAL: PARTIAL, State.FAILED: FAILURE, State.CANCELLED: FAILURE}
_COLOURS = {State.COMPLETE: "green", State.PARTIAL: "yellow", State.FAILED: "red"}
_TARGETS_SHOWN = 8


def report(client: Client, capture: Capture, as_json: bool, exports: Exports | None = None) -> int:
    """Print the capture and its summary, and run the exports. Returns the exit status."""
    status = _STATUS.get(capture.state, COMPLETE)
    if not as_json:
        _print_capture(client, capture)
    for target in capture.targets:
        if target.reason:
            note(f"{target.label.capitalize()} is {target.state.value}. {target.reason}")
    document: dict[str, Any] = {**msgspec.to_builtins(capture), "files": []}
    if as_json and capture.state.has_result:
        with suppress(NotFound):
            document["verdict"] = client.summary(capture.id).verdict
    if exports is not None and exports.wanted and capture.state.has_result:
        with downloaded(client, capture.id) as folder:
            exports.run(folder, f"profd-{capture.id}")
        exports.report(quiet=as_json)
        document.update(files=exports.files, exports=exports.results)
        if exports.status != COMPLETE:
            note(f"The capture is in the store: `profctl export {capture.id}` tries again.")
            status = PARTIAL
    elif capture.state.has_result and not as_json:
        click.echo(f"For the whole trace: profctl export {capture.id} -o trace.json.gz")
    if as_json:
        print_json(document)
    return status


def _print_capture(client: Client, capture: Capture) -> None:
    state = styled(capture.state.value, fg=_COLOURS.get(capture.state), bold=True)
    click.echo(f"Capture {capture.id}: {state}")
    for target in capture.targets[:_TARGETS_SHOWN]:
        click.echo(f"  {target.label}: {safe(_describe(target))}")
    if (more := len(capture.targets) - _TARGETS_SHOWN) > 0:
        click.echo(f"  and {more} more, which --json lists")
    for text in dict.fromkeys(text for target in capture.targets for text in target.notes):
        click.echo(f"  Note: {safe(text)}")
    if capture.state.has_result:
        try:
            print_summary(client.summary(capture.id))
        except NotFound as error:
            note(str(error))


def _describe(target: Target) -> str:
    if not target.state.has_result:
        return target.state.value
    span = f"{target.first_step}–{target.last_step}" if target.steps > 1 else target.first_step
    return (
        f"{plural(target.steps, 'step')} ({span}, source: {target.step_source}), "
        f"{plural(target.events, 'event')}, longest pause {duration(target.pause_ms)}"
    )
