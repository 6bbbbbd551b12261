"""The table of readers by artifact kind. docs/dev/formats.md describes each kind's format."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from profd.model import Artifact, Target
from profd.trace._errors import TraceError
from profd.trace._readers.capture.recording import Recording
from profd.trace._readers.capture.spans import read_spans
from profd.trace._readers.delegates.etdump import read_etdump
from profd.trace._readers.kineto.events import read_kineto

Reader = Callable[[Path, Artifact, Recording], None]
"""Adds one file's content to the recording.

It reports partial damage with `recording.warn`. A `TraceError` leaves the whole target out.
"""


def _add_spans(path: Path, artifact: Artifact, recording: Recording) -> None:
    recording.spans[artifact.pid] = read_spans(path, recording.warn)


def _add_facts(path: Path, artifact: Artifact, recording: Recording) -> None:
    if artifact.pid in recording.spans:
        recording.spans[artifact.pid].facts.update(read_spans(path, recording.warn).facts)


def _add_kineto(path: Path, artifact: Artifact, recording: Recording) -> None:
    events, recording.metadata, cut_short = read_kineto(path, recording.builder, recording.warn)
    recording.metadata.pop("traceName", None)  # the name of the agent's temporary file
    recording.cut_short |= cut_short
    recording.has_kineto = True
    recording.add_events(events)


def _add_ring(path: Path, artifact: Artifact, recording: Recording) -> None:
    recording.cut_short |= not recording.chunks.read(path, recording.warn)


def _add_etdump(path: Path, artifact: Artifact, recording: Recording) -> None:
    recording.etdumps.append(read_etdump(path, recording.warn))


READERS: dict[str, Reader] = {
    "spans": _add_spans,
    "facts": _add_facts,
    "kineto": _add_kineto,
    "ring": _add_ring,
    "etdump": _add_etdump,
}
"""Readers run in this order, so each one can use what those above it have added."""


def read_artifacts(folder: Path, target: Target, recording: Recording) -> None:
    """Fill `recording` from the target's files. Raises TraceError if they make no trace."""
    unknown = [artifact for artifact in target.artifacts if artifact.kind not in READERS]
    for artifact in unknown:
        recording.warn(
            f"{artifact.file} is left out: this profd cannot read artifacts of kind "
            f"{artifact.kind!r}. Upgrade profd"
        )
    for kind, read in READERS.items():
        for artifact in target.artifacts:
            if artifact.kind == kind:
                read(_checked_path(folder, artifact, recording), artifact, recording)
    if target.pid in recording.spans:
        return
    if unknown:
        raise TraceError(
            "It has no spans artifact, and this profd cannot read artifacts of kind "
            f"{unknown[0].kind!r}. Upgrade profd."
        )
    raise TraceError("Its steps were not stored: it has no spans artifact. Capture again.")


def _checked_path(folder: Path, artifact: Artifact, recording: Recording) -> Path:
    """A manifest may come from anyone, so it must not name a file outside its own folder."""
    name = artifact.file
    path = folder / name
    try:
        inside = Path(name).name == name and path.resolve().parent == folder.resolve()
        present = inside and path.is_file()
    except (OSError, ValueError, RuntimeError):
        inside = present = False
    if not inside:
        raise TraceError(f"The artifact {name!r} lies outside {folder}: not reading it.")
    if not present:
        raise TraceError(f"{path} is missing. Copy the capture's whole folder.")
    if path.stat().st_size < artifact.size:
        recording.warn(f"{name} is shorter than when it was stored, so events may be missing")
    return path
