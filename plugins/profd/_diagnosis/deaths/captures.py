"""Ties a capture to the post-mortem of a process that died in it."""

from __future__ import annotations

from pathlib import Path

import msgspec
from msgspec import Struct

from profd.agent._shared.reasons import PROCESS_EXITED
from profd.model._postmortems import Postmortem
from profd.model._records import STORE_FORMAT, Capture, Target

POSTMORTEM_FILE = "postmortem.json"
"""Its name in the copy of a capture."""
POSTMORTEM_FOLDER = "postmortems"
"""Where a store keeps them, beside its captures."""


class StoredPostmortem(Struct, frozen=True):
    format: int
    postmortem: Postmortem


def add_postmortem(copy: Path, postmortem: Postmortem) -> None:
    stored = StoredPostmortem(STORE_FORMAT, postmortem)
    (copy / POSTMORTEM_FILE).write_bytes(msgspec.json.encode(stored))


def dead_targets(capture: Capture) -> list[Target]:
    return [target for target in capture.targets if target.reason_code == PROCESS_EXITED]


def explains(postmortem: Postmortem, capture: Capture) -> bool:
    """The capture is of a process's last steps, or its window was open when that died."""
    dead = {target.pid for target in dead_targets(capture)}
    return any(
        death.capture_id == capture.id
        or (death.pid in dead and death.started <= capture.created <= death.ended)
        for death in postmortem.processes
    )


def shares_a_process(postmortem: Postmortem, capture: Capture) -> bool:
    pids = {target.pid for target in capture.targets}
    return any(
        each.pid in pids and each.started <= capture.created for each in postmortem.processes
    )
