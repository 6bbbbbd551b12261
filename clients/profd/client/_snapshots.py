"""Reads the snapshots that torch writes of CUDA's caching allocator."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from profd.client._pickles.child import SNAPSHOT
from profd.client._pickles.reading import read_some
from profd.model import Invalid, MemorySnapshot, NotFound, ProfdError
from profd.model._checks import as_type


def read_snapshot(path: str | os.PathLike[str]) -> MemorySnapshot:
    """From a file of `torch.cuda.memory._dump_snapshot`. No code in it is run."""
    file = Path(as_type("path", path, str | os.PathLike))
    if not os.path.exists(file):
        raise NotFound(f"There is no file {str(file)[:200]!r}. For a running job, use --pid.")
    if not file.is_file():
        raise Invalid(f"{file} is not a file. Give one snapshot, such as dump_snapshot.pickle.")
    [answer] = read_some(SNAPSHOT, [file])
    try:
        if not (problem := msgspec.json.decode(answer).get("problem")):
            return msgspec.json.decode(answer, type=MemorySnapshot)
    except msgspec.DecodeError:
        problem = "it is damaged"
    raise ProfdError(f"{file} cannot be read, as {problem}.")
