"""Reads a folder of the dumps that torch's flight recorder of collectives writes, one per rank."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from profd._diagnosis.hangs.ranks import MISSING, Rank, parse_runs
from profd.client._pickles.child import DUMP
from profd.client._pickles.reading import read_some
from profd.model import Invalid, NotFound, ProfdError
from profd.model._checks import MAX_RANKS
from profd.model._collectives import Collectives

_NAME = re.compile(r"([^.].*?|)([0-9]{1,9})((?:\.[a-zA-Z]+)?)", re.DOTALL)
_DUMP_SUFFIXES = ("", ".json", ".pickle", ".pkl")
_FILES_PER_CHILD = 32
_MAX_CHILDREN = 8
_MAX_REFUSALS = 8
_SAME_RUN_S = 3600
_NO_DUMP = "it left no dump"


def read_dumps(source: Path) -> tuple[list[Rank], list[str]]:
    """Every rank of the job, with or without a dump, and notes on what was left out."""
    files, notes = _find(source)
    numbers, paths = list(files), list(files.values())
    children = min(len(paths) // _FILES_PER_CHILD + 1, len(os.sched_getaffinity(0)), _MAX_CHILDREN)
    ranks: dict[int, Rank] = {}
    with ThreadPoolExecutor(children) as pool:
        shares = pool.map(_read_share, (paths[at::children] for at in range(children)))
        for at, records in enumerate(shares):
            for number, record in zip(numbers[at::children], records, strict=True):
                detail = record.problem and f"{files[number].name} is unusable, as {record.problem}"
                ranks[number] = Rank(number, record, (), MISSING if detail else "", detail)
    if not any(rank.is_read for rank in ranks.values()):
        raise ProfdError(f"No dump in {source} can be read: {ranks[numbers[0]].detail}.")
    ranks.update(_stale(ranks, files))
    listed = {group.ranks for rank in ranks.values() for group in rank.record.groups}
    last = max(max(numbers), *(max(parse_runs(runs), default=0) for runs in listed), 0)
    every = (ranks.get(n) or Rank(n, None, (), MISSING, _NO_DUMP) for n in range(last + 1))
    return list(every), notes


def _stale(ranks: dict[int, Rank], files: dict[int, Path]) -> dict[int, Rank]:
    """Each run writes over the last one's files, but a rank that is stuck may not write its own."""
    lasts = {n: rank.record.calls[-1].time for n, rank in ranks.items() if rank.record.calls}
    newest = max(lasts.values(), default=0)
    reason = (
        "is unusable, as its last call is over an hour before the newest, like an earlier run's"
    )
    old = (number for number, last in lasts.items() if newest - last > _SAME_RUN_S)
    return {n: Rank(n, None, (), MISSING, f"{files[n].name} {reason}") for n in old}


def _find(source: Path) -> tuple[dict[int, Path], list[str]]:
    """A dump's name ends in its rank. Of several series of such names, the longest is read."""
    series: dict[tuple[str, str], dict[int, Path]] = defaultdict(dict)
    for path in sorted(source.iterdir()) if source.is_dir() else [source]:
        match = _NAME.fullmatch(path.name)
        is_named = match and match[3].lower() in _DUMP_SUFFIXES and int(match[2]) < MAX_RANKS
        if match and is_named and path.is_file():
            series[match[1], match[3]][int(match[2])] = path
    if not series:
        error = NotFound if source.is_dir() else Invalid
        raise error(
            f"{source} holds no dump whose name ends in a rank, such as nccl_trace_rank_0 or "
            "rank_0.json. Give the folder that TORCH_FR_DUMP_TEMP_FILE points into."
        )
    prefix = max(series, key=lambda key: len(series[key]))[0]
    files = {n: p for key, found in series.items() if key[0] == prefix for n, p in found.items()}
    others = sorted({f"{key[0]}*" for key in series if key[0] != prefix})
    notes = [f"Only {prefix}* was read, and not {', '.join(others[:5])}."] if others else []
    return dict(sorted(files.items())), notes


def _read_share(paths: list[Path]) -> list[Collectives]:
    """A file that kills the child is refused, and a new child goes on with the rest."""
    records: list[Collectives] = []
    for _ in range(_MAX_REFUSALS):
        records += map(_decode, read_some(DUMP, paths[len(records) :]))
        if len(records) == len(paths):
            return records
    raise ProfdError(
        f"{_MAX_REFUSALS} files in {paths[0].parent} take more time or memory than allowed. "
        "Check that they are dumps of torch's flight recorder."
    )


def _decode(line: bytes) -> Collectives:
    try:
        return msgspec.json.decode(line, type=Collectives)
    except msgspec.DecodeError:
        return Collectives(problem="it is damaged")
