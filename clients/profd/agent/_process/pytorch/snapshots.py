"""Cuts a snapshot of CUDA's caching allocator down to a `MemorySnapshot` message.

The agent uses this on its own process's snapshot, and profctl on files. So it needs no torch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from profd.agent._shared.paths import describe_torch_stack

Entry = Mapping[str, Any]

_MAX_SITES = 200
_PARTS = 4


def condense(snapshot: Any) -> dict[str, Any]:
    """The oldest snapshots are a list of segments."""
    whole = {"segments": snapshot} if isinstance(snapshot, list) else snapshot
    devices: dict[int, Counter[str]] = {}
    held, blocks, grown, lines = Counter[str](), Counter[str](), Counter[str](), _Lines()
    for segment in whole["segments"]:
        device = devices.setdefault(segment.get("device", 0), Counter())
        free = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
        device.update(reserved_bytes=segment["total_size"], segments=1)
        if any(segment.get("segment_pool_id", ())):  # a graph's pool serves no other allocation
            free = []
        device["largest_free_bytes"] = max([device["largest_free_bytes"], *free])
        # A wholly free segment can be given back, and so can the free pages of an expandable one.
        if len(free) < len(segment["blocks"]) and not segment.get("is_expandable"):
            device["fragmented_bytes"] += sum(free)
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                where = lines.of(block if "frames" in block else [*block.get("history", ()), {}][0])
                device["allocated_bytes"] += block["size"]
                held[where] += block["size"]
                blocks[where] += 1
    traces = whole.get("device_traces") or ()
    for index, trace in enumerate(traces):
        grown.update(_grown(trace, lines))
        if failure := next((each for each in reversed(trace) if each["action"] == "oom"), None):
            devices.setdefault(index, Counter())["failed_bytes"] = failure["size"]
    first = sorted({*held, *grown}, key=lambda where: (not grown[where], -held[where], where))
    return {
        "devices": [{"device": index, **devices[index]} for index in sorted(devices)],
        "sites": [
            {"where": at, "bytes": held[at], "blocks": blocks[at], "grown_bytes": grown[at]}
            for at in sorted(first[:_MAX_SITES], key=lambda where: -held[where])
        ],
        "allocations": sum(each["action"] == "alloc" for trace in traces for each in trace),
    }


def _grown(trace: Sequence[Entry], lines: _Lines) -> dict[str, int]:
    """What each line has gained, if the least that it held rose in every part of the history."""
    live: dict[int, tuple[str, int]] = {}
    now, floors = Counter[str](), []
    for part in range(_PARTS):
        floors.append(floor := now.copy())
        for entry in trace[len(trace) * part // _PARTS : len(trace) * (part + 1) // _PARTS]:
            if entry["action"] == "alloc":
                where, size = live[entry["addr"]] = lines.of(entry), entry["size"]
                now[where] += size
            elif entry["action"].startswith("free") and entry["addr"] in live:
                where, size = live.pop(entry["addr"])
                now[where] -= size
                floor[where] = min(floor[where], now[where])
    return {at: now[at] for at in now if all(a[at] < b[at] for a, b in pairwise(floors))}


class _Lines:
    """Entries with one stack share one list of frames, so each list is read once."""

    def __init__(self) -> None:
        self._known: dict[int, str] = {}

    def of(self, entry: Entry) -> str:
        if not (frames := entry.get("frames")):
            return ""
        if id(frames) not in self._known:
            self._known[id(frames)] = describe_torch_stack(frames)
        return self._known[id(frames)]
