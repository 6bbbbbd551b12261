"""How much memory each rank's tensors held, and which lines had allocated it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from profd.model import MemorySite
from profd.model.summary import Memory
from profd.trace._analysis.device.source_lines import SourceLines
from profd.trace._analysis.rank import RankTime
from profd.trace._model import Trace

_FIELD = re.compile(rb'"(Device Type|Device Id|Total Allocated|Addr|Bytes)"\s*:\s*(-?[0-9]{1,19})')
_NEEDED = {b"Device Type", b"Device Id", b"Total Allocated"}
# The values of c10::DeviceType.
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}
_MAX_SITES = 20


class _Change(NamedTuple):
    time: int
    total: int
    address: int
    size: int


def peak_memory(trace: Trace, ranks: Sequence[RankTime] = ()) -> list[tuple[Memory, ...]]:
    """Each rank's peak on each device, from the running total that torch puts on allocations.

    Without `ranks`, it has no lines.
    """
    changes: list[dict[str, list[_Change]]] = [defaultdict(list) for _ in trace.ranks]
    if "[memory]" in trace.names:
        for row in np.flatnonzero(trace.events.name == trace.names.index("[memory]")).tolist():
            found = {key: int(value) for key, value in _FIELD.findall(trace.raw_args(row))}
            if found.keys() >= _NEEDED:
                kind, index = found[b"Device Type"], found[b"Device Id"]
                device = _DEVICE_TYPES.get(kind, "device") + (f":{index}" if index >= 0 else "")
                amounts = (found.get(key, 0) for key in (b"Total Allocated", b"Addr", b"Bytes"))
                change = _Change(int(trace.events.start[row]), *amounts)
                changes[trace.event_ranks[row]][device].append(change)
    return [
        tuple(_peak(device, own[device], rank) for device in sorted(own))
        for own, rank in zip_longest(changes, ranks[: len(changes)])
    ]


def _peak(device: str, changes: list[_Change], rank: RankTime | None) -> Memory:
    changes.sort(key=lambda change: change.time)
    top = max(range(len(changes)), key=lambda at: changes[at].total)
    latest = {change.address: change for change in changes[: top + 1]}
    live = [change for change in latest.values() if change.size > 0]
    held, blocks = Counter[str](), Counter[str]()
    if live and rank is not None and rank.has_host:
        lines = SourceLines(rank)
        found = lines.at(np.array([change.time for change in live], np.int64)).tolist()
        for change, where in zip(live, (lines.labels[at] or "" for at in found), strict=True):
            held[where] += change.size
            blocks[where] += 1
    sites = (
        MemorySite(where=at, bytes=n, blocks=blocks[at]) for at, n in held.most_common(_MAX_SITES)
    )
    return Memory(device=device, peak_bytes=max(changes[top].total, 0), sites=tuple(sites))
