"""Reads a stored capture's folder: its manifest, and then each target."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from profd.model import MANIFEST, STORE_FORMAT, Capture, Manifest, Target
from profd.model._records import POSTMORTEM_CALLER
from profd.model._secrets import mask_json
from profd.trace._clocks import Clocks, ConversionError
from profd.trace._errors import TraceError
from profd.trace._model import POSTMORTEM_KEY, Trace
from profd.trace._readers import limits
from profd.trace._readers.builder import Builder
from profd.trace._readers.capture.artifacts import read_artifacts
from profd.trace._readers.capture.postmortem import read_postmortem
from profd.trace._readers.capture.recording import Recording
from profd.trace._readers.capture.target import TargetMerger
from profd.trace._readers.delegates.align import warn_of_unused_converters


class TargetResult(NamedTuple):
    """The result of reading one target. `rank` is its index in `Trace.ranks`, or None if unread."""

    target: Target
    rank: int | None
    problem: str
    warnings: tuple[str, ...]
    cut_short: bool
    overwritten: bool


class _Version(msgspec.Struct):
    format: int


def read_capture(
    folder: Path, clocks: Clocks, for_summary: bool = False
) -> tuple[Trace, list[TargetResult]]:
    """Read each target into a rank. A target that cannot be read gives a warning instead."""
    builder = Builder(for_summary)
    results = []
    capture = _read_manifest(folder / MANIFEST)
    _check_files(folder, capture)
    for target in capture.targets:
        recording = Recording(builder)
        rank, problem = None, ""
        try:
            if target.artifacts:
                read_artifacts(folder, target, recording)
                died = capture.caller == POSTMORTEM_CALLER and target.step_source != "clock"
                TargetMerger(target, recording, clocks).add_rank(capture.options, died)
                rank = len(builder.ranks) - 1
        except ConversionError:
            raise
        except TraceError as error:
            problem = str(error)
            builder.warn(f"{target.label} is left out: {problem}")
        for warning in recording.warnings:
            builder.warn(f"{target.label}: {warning}")
        damage = (tuple(recording.warnings), recording.cut_short, recording.overwritten)
        results.append(TargetResult(target, rank, problem, *damage))
    warn_of_unused_converters(builder, clocks)
    postmortem = None if for_summary else read_postmortem(folder, capture, builder.warn)
    if postmortem and builder.ranks:
        first = builder.ranks[0]
        builder.ranks[0] = replace(first, metadata={**first.metadata, POSTMORTEM_KEY: postmortem})
    return builder.finish(), results


def _check_files(folder: Path, capture: Capture) -> None:
    names = Counter(artifact.file for artifact in capture.artifacts)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise TraceError(
            f"The manifest in {folder} lists {repeated[0]!r} more than once. Copy it again."
        )
    if len(capture.targets) > limits.SOURCE_FILES:
        raise TraceError(
            f"The manifest in {folder} has over {limits.SOURCE_FILES:,} targets, which is the "
            "limit. Capture fewer ranks."
        )
    limits.check_source(folder, [folder / name for name in names])


def _read_manifest(path: Path) -> Capture:
    try:
        if path.stat().st_size > limits.MANIFEST_BYTES:
            raise TraceError(
                f"{path} is over {limits.size_text(limits.MANIFEST_BYTES)}, which is the limit "
                "for a manifest. If the folder holds traces of another kind, name one of the files."
            )
        content = mask_json(path.read_bytes())
        version = msgspec.json.decode(content, type=_Version).format
        if version > STORE_FORMAT:
            raise TraceError(
                f"{path.parent} is a capture of format {version}, and this profd reads up to "
                f"{STORE_FORMAT}. Upgrade profd."
            )
        return msgspec.json.decode(content, type=Manifest).capture
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise TraceError(
            f"{path} is not a capture's manifest ({error}). If the folder holds traces of "
            "another kind, name one of the files."
        ) from None
