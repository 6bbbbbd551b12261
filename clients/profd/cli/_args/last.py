"""Says which capture "last" is, and what has happened since that the user may have meant."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from profd.cli._terminal.output import note
from profd.model import Capture, ProfdError
from profd.model._records import INCIDENT_CALLER

if TYPE_CHECKING:
    from profd.client import Client

_MAX_COMMAND = 60


def resolved(client: Client, text: str) -> str:
    """An id in place of "last", so that the capture that was named is the one that is used."""
    if text != "last":
        return text
    capture = client.capture(text)
    note(f'"last" is capture {capture.id}, {_describe(capture)}.')
    with suppress(ProfdError):  # an older daemon keeps no post-mortems
        for postmortem in client.postmortems(limit=1):
            if max(death.ended for death in postmortem.processes) > capture.created:
                who = postmortem.processes[0].label
                note(f"Since then, {who} has died: profctl postmortem {postmortem.id}")
        newer = [each for each in client.captures() if each.created > capture.created]
        for each in [each for each in newer if each.caller == INCIDENT_CALLER][-1:]:
            note(f"An incident has a newer one, {_describe(each)}: profctl open {each.id}")
    return capture.id


def _describe(capture: Capture) -> str:
    made = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(capture.created))
    if not (targets := [target for target in capture.targets if target.pid]):
        return f"from {made}"
    who = f"{len(targets)} processes" if targets[1:] else f"pid {targets[0].pid}"
    command = targets[0].command
    if len(command) > _MAX_COMMAND:  # its start is mostly the interpreter's path
        command = f"…{command[-_MAX_COMMAND:]}"
    return f"of {who} ({command}), from {made}"
