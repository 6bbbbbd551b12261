"""Detects what kind of source a path is, and passes it to the right reader."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path

from profd.model import MANIFEST, ProfdError
from profd.model._records import ID_OR_LAST
from profd.trace._clocks import Clocks, ConversionError
from profd.trace._errors import NotATrace, TraceError
from profd.trace._model import Trace
from profd.trace._readers import limits
from profd.trace._readers.builder import Builder
from profd.trace._readers.capture.folder import read_capture
from profd.trace._readers.delegates.align import warn_of_unused_converters
from profd.trace._readers.delegates.etdump import is_etdump
from profd.trace._readers.delegates.host_calls import add_etdump
from profd.trace._readers.kineto.events import add_kineto, base_time

_SUFFIXES = (".json", ".gz", ".zst", ".etdump", ".etdp")


def load(path: str | PathLike[str], clocks: Clocks | None = None) -> Trace:
    """Read a capture's folder, a Kineto or Chrome JSON trace, an ETDump, or a folder of those.

    A string that is not a path may be a capture's id, or "last", which the daemon is asked for.
    `clocks` says how to turn the ticks of delegates and ETDumps into time.
    """
    with suppress(MemoryError):  # leaving this block frees what was read
        if isinstance(path, str) and ID_OR_LAST.fullmatch(path) and not os.path.exists(path):
            return _load_stored(path, clocks or Clocks())
        return _load(Path(path), clocks or Clocks())
    raise TraceError(f"{path} does not fit in memory. Give fewer ranks, or record fewer steps.")


def _load_stored(text: str, clocks: Clocks) -> Trace:
    """The daemon's store may be another user's, so this is the one reader that needs the client."""
    from profd.client import Client
    from profd.client._stored import downloaded, explain_last, find_capture

    try:
        with Client() as client, downloaded(client, found := find_capture(client, text)) as folder:
            trace = _load(folder, clocks)
            said = explain_last(client, client.capture(found)) if text == "last" else []
            return replace(trace, warnings=(" ".join(said), *trace.warnings)) if said[1:] else trace
    except TraceError:
        raise
    except ProfdError as error:
        raise TraceError(f"{text!r} is no file or folder. {error}") from None


def _load(source: Path, clocks: Clocks) -> Trace:
    builder = Builder()
    try:
        if source.name == MANIFEST and source.is_file():
            source = source.parent
        if (source / MANIFEST).is_file():
            return _load_capture(source, clocks)
        if source.is_dir():
            _add_folder(source, builder, clocks)
        else:
            _add_file(source, builder, clocks)
    except OSError as error:
        raise TraceError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    warn_of_unused_converters(builder, clocks)
    return builder.finish(min(base_time(rank.metadata) for rank in builder.ranks))


def _load_capture(folder: Path, clocks: Clocks) -> Trace:
    trace, results = read_capture(folder, clocks)
    if not trace.ranks:
        reasons = " ".join(
            f"{result.target.label}: {result.problem or result.target.reason}"
            for result in results
            if result.problem or result.target.reason
        )
        advice = reasons or "If it is still running, wait for it to finish."
        raise TraceError(f"The capture in {folder} holds no trace. {advice}")
    return trace


def _add_file(path: Path, builder: Builder, clocks: Clocks) -> None:
    if is_etdump(path):
        add_etdump(path, builder, clocks)
    else:
        add_kineto(path, builder)


def _add_folder(folder: Path, builder: Builder, clocks: Clocks) -> None:
    files = [path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES]
    limits.check_source(folder, files)
    for path in sorted(files, key=_natural_sort_key):
        try:
            _add_file(path, builder, clocks)
        except ConversionError:
            raise
        except NotATrace:
            builder.warn(f"{path.name} is left out: it holds no trace")
        except TraceError as error:
            builder.warn(f"{path.name} is left out: {error}")
    if not builder.ranks:
        raise TraceError(
            f"{folder} holds no trace. Give a capture's folder, or the folder that directly holds "
            f"the .json, .json.gz or .etdump files. {' '.join(list(builder.warnings)[:3])}".rstrip()
        )


def _natural_sort_key(path: Path) -> str:
    """Sorts rank-2 before rank-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path.name)
