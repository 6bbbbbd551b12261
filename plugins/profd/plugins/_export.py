"""Runs exporters, each in its own process and its own staging folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from profd.plugins._conversion import Conversion
from profd.plugins._isolation import Failed, run_isolated
from profd.plugins._options import Value

DEFAULT_TIMEOUT_S = 600.0


class ExportRequest(Struct, frozen=True):
    """`name` is an installed exporter's."""

    name: str
    options: Mapping[str, Value]
    destination: Path


class ExportResult(Struct, frozen=True):
    """`error` is empty on success. It does not repeat the exporter's name."""

    name: str
    files: tuple[Path, ...] = ()
    error: str = ""
    warnings: tuple[str, ...] = ()


def export(
    source: Path,
    requests: Sequence[ExportRequest],
    conversion: Conversion | None = None,
    timeout: float | None = DEFAULT_TIMEOUT_S,
) -> list[ExportResult]:
    """One result for each request, in order. A failure touches no file and no other request.

    They run one after another, so memory holds one trace. `timeout` is in seconds, for each.
    """
    return [_run(source, request, conversion or Conversion(), timeout) for request in requests]


def _run(
    source: Path, request: ExportRequest, conversion: Conversion, timeout: float | None
) -> ExportResult:
    folder = request.destination.parent
    try:
        # Beside the destination, so that a rename is all that is left to do.
        with tempfile.TemporaryDirectory(
            prefix=".profd-export-", dir=folder, ignore_cleanup_errors=True
        ) as temporary:
            staging = Path(os.path.abspath(temporary))
            job = {
                "do": "export",
                "source": os.fspath(source),
                "name": request.name,
                "options": dict(request.options),
                "destination": os.fspath(staging / request.destination.name),
                "conversion": msgspec.to_builtins(conversion),
            }
            answer = run_isolated(job, timeout)
            files = _publish([Path(file) for file in answer["files"]], staging, folder, source)
    except Failed as error:
        return ExportResult(request.name, error=str(error))
    except OSError as error:
        problem = f"cannot write {request.destination}: {error.strerror}. Choose another place"
        return ExportResult(request.name, error=problem)
    return ExportResult(request.name, files, warnings=tuple(answer["warnings"]))


def _publish(files: list[Path], staging: Path, folder: Path, source: Path) -> tuple[Path, ...]:
    moves = {}
    for file in files:
        if staging not in file.parents or not file.is_file():
            raise Failed(f"it reported {file.name!r}, which is not a file beside its destination")
        moves[file] = final = folder / file.relative_to(staging)
        if final.exists() and not final.is_file():
            raise Failed(f"{final} exists and is not a regular file. Choose another name")
        if final.exists() and final.samefile(source):
            raise Failed(f"{final} is the source of this export. Choose another name")
    for file, final in moves.items():
        final.parent.mkdir(parents=True, exist_ok=True)
        # Write through a link, as a shell's redirection does.
        file.replace(os.path.realpath(final))
    return tuple(moves.values())
