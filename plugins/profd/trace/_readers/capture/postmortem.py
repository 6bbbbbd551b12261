"""Finds the post-mortem of a capture whose process died, and explains it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from profd._diagnosis.deaths.captures import (
    POSTMORTEM_FILE,
    POSTMORTEM_FOLDER,
    StoredPostmortem,
    dead_targets,
    explains,
)
from profd._diagnosis.deaths.diagnosis import diagnose_death
from profd.model import STORE_FORMAT, Capture, Postmortem
from profd.model._secrets import mask_json
from profd.trace._readers import limits
from profd.trace._readers.stream import Warn


def read_postmortem(folder: Path, capture: Capture, warn: Warn) -> Any:
    """A `DeathDiagnosis` as plain values, or None. Only its first process keeps its details."""
    if not dead_targets(capture):
        return None
    in_store = sorted((folder.resolve().parent / POSTMORTEM_FOLDER).glob("*.json"), reverse=True)
    for path in (folder / POSTMORTEM_FILE, *in_store):
        if (postmortem := _read(path)) and explains(postmortem, capture):
            masked = mask_json(msgspec.json.encode(postmortem))
            postmortem = msgspec.json.decode(masked, type=Postmortem)
            diagnosis = diagnose_death(postmortem)
            first, *others = (replace(each, collectives=None) for each in diagnosis.processes)
            others = [replace(each, threads=(), steps=(), memory=()) for each in others]
            return msgspec.to_builtins(replace(diagnosis, processes=(first, *others)))
    if (folder / POSTMORTEM_FILE).exists():
        warn(f"{POSTMORTEM_FILE} is left out: it is damaged, or is of another capture")
    return None


def _read(path: Path) -> Postmortem | None:
    with suppress(OSError, ValueError, msgspec.DecodeError, RecursionError):
        if path.is_file() and path.stat().st_size <= limits.MANIFEST_BYTES:
            stored = msgspec.json.decode(path.read_bytes(), type=StoredPostmortem)
            return stored.postmortem if stored.format <= STORE_FORMAT else None
    return None
