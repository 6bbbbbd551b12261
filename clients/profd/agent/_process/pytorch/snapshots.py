"""Cuts a snapshot of CUDA's caching allocator down to a `MemorySnapshot` message.

The agent uses this on its own process's snapshot, and profctl on files. So it needs no torch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from profd.agent._process.pytorch.replay import ALLOCATED, FREE, Entry, Mismatch, rewind
from profd.agent._shared.paths import describe_torch_stack

_MAX_SITES = 200
_PARTS = 4


def condense(snapshot: Any) -> dict[str, Any]:
    """A device that ran out of memory is given as it was then. The oldest snapshots are a list."""
    whole: Any = {"segments": snapshot} if isinstance(snapshot, list) else snapshot
    traces, lines = dict(enumerate(whole.get("device_traces") or ())), _Lines()
    segments: dict[int, list[Entry]] = {}
    for segment in whole["segments"]:
        segments.setdefault(segment.get("device", 0), []).append(segment)
    failures = {
        index: moments
        for index, trace in traces.items()
        if (moments := [at for at, each in enumerate(trace) if each["action"] == "oom"])
    }
    devices, sites, settings = [], _Sites(lines), whole.get("allocator_settings") or {}
    for index in sorted({*segments, *failures, *(at for at in traces if traces[at])}):
        found: Sequence[Entry] = segments.get(index, ())
        trace, device = traces.get(index, ()), dict[str, Any](device=index)
        if moments := failures.get(index, []):
            last = trace[moments[-1]]
            device.update(failures=len(moments), failed_bytes=last["size"])
            device.update(failed_at=lines.of(last), device_free_bytes=last.get("device_free"))
            with suppress(Mismatch):
                dumped, found = found, rewind(found, trace, moments[-1], settings)
                device["last_allocated_bytes"] = _totals(dumped)["allocated_bytes"]
            sites.add(index, found, _grown_around(trace, moments[-1], lines))
        elif not failures:  # what another device holds does not explain a failure
            sites.add(None, found, _grown(trace, lines))
        if found or moments:
            devices.append({**device, **_totals(found)})
    return {
        "devices": devices,
        "sites": sites.largest(),
        "allocations": sum(map(_allocations, traces.values())),
    }


def _totals(segments: Sequence[Entry]) -> Counter[str]:
    device = Counter[str]()
    for segment in segments:
        free = []
        for block in segment["blocks"]:
            if block["state"] == FREE:
                free.append(block["size"])
            else:
                is_held = block["state"] == ALLOCATED
                device["allocated_bytes" if is_held else "pending_bytes"] += block["size"]
        device.update(reserved_bytes=segment["total_size"], segments=1)
        if any(segment.get("segment_pool_id", ())):  # a graph's pool serves no other allocation
            device["pool_free_bytes"] += sum(free)
            continue
        device["largest_free_bytes"] = max([device["largest_free_bytes"], *free])
        # A wholly free segment can be given back, and so can the free pages of an expandable one.
        if len(free) < len(segment["blocks"]) and not segment.get("is_expandable"):
            device["fragmented_bytes"] += sum(free)
    return device


def _allocations(trace: Sequence[Entry]) -> int:
    return sum(each["action"] == "alloc" for each in trace)


def _grown_around(trace: Sequence[Entry], failure: int, lines: _Lines) -> dict[str, int]:
    """A job that caught an early failure, as in a search for a batch size, may leak after it."""
    before, after = trace[:failure], trace[failure:]
    went_on = _allocations(after) > _allocations(before)
    return _grown(before, lines) | (_grown(after, lines) if went_on else {})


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


class _Sites:
    """Sums by line. Those of a device that failed are of its own moment, and so are kept apart."""

    def __init__(self, lines: _Lines) -> None:
        self._lines = lines
        self._held: Counter[tuple[int | None, str]] = Counter()
        self._blocks, self._grown = self._held.copy(), self._held.copy()

    def add(self, device: int | None, segments: Sequence[Entry], grown: dict[str, int]) -> None:
        self._grown.update({(device, where): size for where, size in grown.items()})
        for block in (block for segment in segments for block in segment["blocks"]):
            if block["state"] == ALLOCATED:
                source: Entry = block if "frames" in block else [*block.get("history", ()), {}][0]
                self._held[site := (device, self._lines.of(source))] += block["size"]
                self._blocks[site] += 1

    def largest(self) -> list[dict[str, Any]]:
        held, grown = self._held, self._grown
        first = sorted({*held, *grown}, key=lambda site: (not grown[site], -held[site], site))
        return [
            {
                "device": site[0],
                "where": site[1],
                "bytes": held[site],
                "blocks": self._blocks[site],
                "grown_bytes": grown[site],
            }
            for site in sorted(first[:_MAX_SITES], key=lambda site: -held[site])
        ]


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
