"""Fetches a stored capture by its id, for the commands and for `profd.trace.load`."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from profd.model import Capture, NotFound, ProfdError
from profd.model._records import INCIDENT_CALLER

if TYPE_CHECKING:
    from profd.client._client import Client

_MAX_COMMAND = 60


def find_capture(client: Client, text: str) -> str:
    """The full id. The id of a post-mortem stands for the capture of its last steps."""
    try:
        return client.capture(text).id
    except NotFound:
        if len(postmortems := client.postmortems(id_prefix=text)) != 1:
            raise
    from profd._diagnosis.deaths.diagnosis import diagnose_death

    if capture_id := diagnose_death(postmortems[0]).capture_id:
        return capture_id
    raise NotFound(f"That post-mortem has no capture. `profctl postmortem {text}` says why.")


def explain_last(client: Client, capture: Capture) -> list[str]:
    """Which capture "last" is, and then anything newer that the user may have meant."""
    sentences = [f'"last" is capture {capture.id}, {_describe(capture)}.']
    with suppress(ProfdError):  # these are only hints
        for postmortem in client.postmortems(limit=1):
            if max(death.ended for death in postmortem.processes) > capture.created:
                who = postmortem.processes[0].label
                sentences.append(f"Since then, {who} has died: profctl postmortem {postmortem.id}")
        newer = [each for each in client.captures() if each.created > capture.created]
        for each in [each for each in newer if each.caller == INCIDENT_CALLER][-1:]:
            sentences.append(f"An incident has a newer one: profctl open {each.id}")
    return sentences


def _describe(capture: Capture) -> str:
    made = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(capture.created))
    if not (targets := [target for target in capture.targets if target.pid]):
        return f"from {made}"
    who = f"{len(targets)} processes" if targets[1:] else f"pid {targets[0].pid}"
    command = targets[0].command
    if len(command) > _MAX_COMMAND:  # its start is mostly the interpreter's path
        command = f"…{command[-_MAX_COMMAND:]}"
    return f"of {who} ({command}), from {made}"


@contextmanager
def downloaded(client: Client, capture_id: str) -> Iterator[Path]:
    """A temporary folder that holds a copy of the capture."""
    with tempfile.TemporaryDirectory(prefix="profd-capture-") as folder:
        client.download(capture_id, folder)
        yield Path(folder)
