"""How much memory each rank's tensors held, and which lines had allocated it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from profd.model import MemorySite
from profd.model.summary import Memory
from profd.trace._analysis.operator_stacks import operator_lines
from profd.trace._analysis.rank import RankTime
from profd.trace._model import Trace

_FIELD = re.compile(rb'"(Device Type|Device Id|Total Allocated|Addr|Bytes)"\s*:\s*(-?[0-9]{1,19})')
_NEEDED = {b"Device Type", b"Device Id", b"Total Allocated"}
# The values of c10::DeviceType.
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}
_MAX_SITES = 20


class Change(NamedTuple):
    track: int
    time: int
    total: int
    address: int
    size: int


def peak_memory(trace: Trace, ranks: Sequence[RankTime] = ()) -> list[tuple[Memory, ...]]:
    """Each rank's peak on each device, from the running total that torch puts on allocations.

    Without `ranks`, it has no lines.
    """
    changes = memory_changes(trace)
    return [
        tuple(_peak(device, own[device], rank) for device in sorted(own))
        for own, rank in zip_longest(changes, ranks[: len(changes)])
    ]


def memory_changes(trace: Trace) -> list[dict[str, list[Change]]]:
    """Each rank's allocations and frees on each device, in order of time."""
    changes: list[dict[str, list[Change]]] = [defaultdict(list) for _ in trace.ranks]
    if "[memory]" in trace.names:
        rows = np.flatnonzero(trace.events.name == trace.names.index("[memory]"))
        for row in rows[np.argsort(trace.events.start[rows], kind="stable")].tolist():
            found = {key: int(value) for key, value in _FIELD.findall(trace.raw_args(row))}
            if found.keys() >= _NEEDED:
                kind, index = found[b"Device Type"], found[b"Device Id"]
                device = _DEVICE_TYPES.get(kind, "device") + (f":{index}" if index >= 0 else "")
                amounts = (found.get(key, 0) for key in (b"Total Allocated", b"Addr", b"Bytes"))
                change = Change(
                    int(trace.events.track[row]), int(trace.events.start[row]), *amounts
                )
                changes[trace.event_ranks[row]][device].append(change)
    return changes


def _peak(device: str, changes: list[Change], rank: RankTime | None) -> Memory:
    top = max(range(len(changes)), key=lambda at: changes[at].total)
    latest = {change.address: change for change in changes[: top + 1]}
    live = [change for change in latest.values() if change.size > 0]
    sites = _sites(live, rank) if live and rank is not None and rank.has_host else ()
    return Memory(device=device, peak_bytes=max(changes[top].total, 0), sites=sites)


def _sites(live: list[Change], rank: RankTime) -> tuple[MemorySite, ...]:
    times = np.array([change.time for change in live], np.int64)
    numbers: dict[str | None, int] = {None: 0}
    line, away = operator_lines(rank, times, np.array([change.track for change in live]), numbers)
    labels = list(numbers)
    sizes = np.array([change.size for change in live], np.float64)
    held, blocks, unsure = (np.bincount(line, each) for each in (sizes, None, sizes * (away > 0)))
    return tuple(
        MemorySite(
            where="near " * bool(2 * unsure[at] > held[at]) + (labels[at] or ""),
            bytes=int(held[at]),
            blocks=int(blocks[at]),
        )
        for at in np.argsort(-held, kind="stable")[:_MAX_SITES].tolist()
        if blocks[at]
    )
