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
    shares_a_process,
)
from profd._diagnosis.deaths.diagnosis import diagnose_death
from profd.model import STORE_FORMAT, Capture, Postmortem
from profd.model._secrets import mask_json
from profd.trace._readers import limits
from profd.trace._readers.stream import Warn


def read_postmortem(folder: Path, capture: Capture, warn: Warn) -> Any:
    """A `DeathDiagnosis` as plain values, or None. Only its first process keeps its details.

    A capture's own file may be of a death that came after it, and then `is_later` is set.
    """
    own, store = folder / POSTMORTEM_FILE, folder.resolve().parent / POSTMORTEM_FOLDER
    in_store = sorted(store.glob("*.json"), reverse=True) if dead_targets(capture) else ()
    for path in (own, *in_store):
        if (postmortem := _read(path)) is None:
            continue
        is_later = not explains(postmortem, capture)
        if not is_later or (path is own and shares_a_process(postmortem, capture)):
            masked = mask_json(msgspec.json.encode(postmortem))
            postmortem = msgspec.json.decode(masked, type=Postmortem)
            diagnosis = diagnose_death(postmortem)
            first, *others = (replace(each, collectives=None) for each in diagnosis.processes)
            others = [replace(each, threads=(), steps=(), memory=()) for each in others]
            found = msgspec.to_builtins(replace(diagnosis, processes=(first, *others)))
            return {**found, "is_later": is_later}
    if own.exists():
        warn(f"{POSTMORTEM_FILE} is left out: it is damaged, or is of another capture")
    return None


def _read(path: Path) -> Postmortem | None:
    with suppress(OSError, ValueError, msgspec.DecodeError, RecursionError):
        if path.is_file() and path.stat().st_size <= limits.MANIFEST_BYTES:
            stored = msgspec.json.decode(path.read_bytes(), type=StoredPostmortem)
            return stored.postmortem if stored.format <= STORE_FORMAT else None
    return None
