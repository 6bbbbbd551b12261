"""Takes a device's segments back to an earlier moment, by undoing the allocator's history.

A history may have wrapped, or have begun late, but it always reaches the snapshot. So going back
from there needs nothing that is lost, except the stacks of blocks that are older than it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

Entry = Mapping[str, Any]
"""A segment, a block or an entry of the history, as torch writes them."""

ALLOCATED, FREE = "active_allocated", "inactive"
_PENDING = "active_pending_free"
_FREES = frozenset(("free_requested", "free_completed", "free"))
_SMALLEST_BLOCK, _LARGEST_SMALL_BLOCK = 512, 1 << 20


class Mismatch(Exception):
    """The history does not lead to the segments, as when some kinds of action were not recorded."""


def rewind(
    segments: Sequence[Entry], trace: Sequence[Entry], moment: int, settings: Entry
) -> Sequence[Entry]:
    """The segments as they were at `trace[moment]`. `settings` are the allocator's."""
    later = [e for e in trace[moment:] if e["action"].startswith(("alloc", "free", "segment_"))]
    if not later:
        return segments
    try:
        blocks = _blocks_before(segments, later, {each["action"] for each in trace} & _FREES)
        # A free has the stack that freed the block. The one that made it is in its last `alloc`.
        for entry in trace[:moment]:
            if entry["action"] == "alloc" and "asked" in (block := blocks.get(entry["addr"], {})):
                block["frames"] = entry.get("frames")
        before = [*_plain_before(segments, later), *_mapped_before(segments, later)]
        return _fill(before, blocks, settings)
    except KeyError:
        raise Mismatch from None


def _blocks_before(
    segments: Sequence[Entry], later: Sequence[Entry], frees: set[str]
) -> dict[int, Any]:
    """Those that were not free, by address. One that has since gone has `asked`, and no size."""
    blocks: dict[int, Any] = {}
    for segment in segments:
        address = segment["address"]  # the blocks of an old torch have none
        for block in segment["blocks"]:
            if block["state"] != FREE:
                blocks[address] = block
            address += block["size"]
    has_both = len(frees) > 1
    for entry in reversed(later):
        action, address = entry["action"], entry["addr"]
        if action == "alloc":
            del blocks[address]
        elif action == "free_requested" and address in blocks:
            blocks[address] = {**blocks[address], "state": ALLOCATED}
        elif action in _FREES:
            if address in blocks:
                raise Mismatch
            # Until its free is complete, another stream may be using it.
            state = _PENDING if has_both and action == "free_completed" else ALLOCATED
            blocks[address] = {"asked": entry["size"], "state": state}
    return blocks


def _plain_before(segments: Sequence[Entry], later: Sequence[Entry]) -> Iterator[Entry]:
    found = {each["address"]: each for each in segments if not each.get("is_expandable")}
    for entry in reversed(later):
        if entry["action"] == "segment_alloc":
            del found[entry["addr"]]
        elif entry["action"] == "segment_free":
            if entry["addr"] in found:
                raise Mismatch
            found[entry["addr"]] = {
                "address": entry["addr"],
                "total_size": entry["size"],
                "segment_pool_id": entry.get("pool_id", ()),
            }
    yield from found.values()


def _mapped_before(segments: Sequence[Entry], later: Sequence[Entry]) -> Iterator[Entry]:
    """An expandable segment is a run of mapped pages. Ranges are summed, and so need no search."""
    signs = {"segment_unmap": 1, "segment_map": -1}
    ranges = [
        (each["address"], each["total_size"], 1, each.get("segment_pool_id", ()))
        for each in segments
        if each.get("is_expandable")
    ] + [
        (each["addr"], each["size"], signs[each["action"]], each.get("pool_id", ()))
        for each in later
        if each["action"] in signs
    ]
    edges, pool_edges = Counter[int](), Counter[int]()
    for address, size, sign, pool in ranges:
        for counter in (edges, pool_edges) if any(pool) else (edges,):
            counter[address] += sign
            counter[address + size] -= sign
    mapped = pooled = start = 0
    for address in sorted(edges):
        if edges[address] and mapped:
            yield {
                "address": start,
                "total_size": address - start,
                "segment_pool_id": (pooled > 0,),
                "is_expandable": True,
            }
        start = start if mapped else address
        mapped, pooled = mapped + edges[address], pooled + pool_edges[address]
        if mapped not in (0, 1):
            raise Mismatch


def _fill(segments: list[Entry], blocks: dict[int, Any], settings: Entry) -> list[Entry]:
    """Gives each segment its blocks, and the free ones between them."""
    addresses, filled, reached = sorted(blocks, reverse=True), list[Entry](), 0
    for segment in sorted(segments, key=lambda each: each["address"]):
        start, end = segment["address"], segment["address"] + segment["total_size"]
        inside = []
        while addresses and addresses[-1] < end:
            inside.append(addresses.pop())
        if not reached <= start <= (first := [*inside[:1], end][0]):
            raise Mismatch
        found = [{"size": first - start, "state": FREE}]
        for address, following in pairwise([*inside, end]):
            block, room = blocks[address], following - address
            if (size := block.get("size")) is None:
                size = _size(block["asked"], room, segment, settings)
            if size > room:
                raise Mismatch
            found += [{**block, "size": size}, {"size": room - size, "state": FREE}]
        filled.append({**segment, "blocks": [block for block in found if block["size"]]})
        reached = end
    if addresses:
        raise Mismatch
    return filled


def _size(asked: int, room: int, segment: Entry, settings: Entry) -> int:
    """The history has what was asked for. torch rounds that up, and splits no small rest off."""
    power = 1 << max(asked.bit_length() - 1, 0)
    parts = settings.get("roundup_power2_divisions", {}).get(str(max(power >> 20, 1)), 0)
    unit = power // parts if parts > 1 and asked > parts * _SMALLEST_BLOCK else _SMALLEST_BLOCK
    size, kept = asked + -asked % unit, 0
    if size > _LARGEST_SMALL_BLOCK and not segment.get("is_expandable"):
        kept = room if 0 < settings.get("max_split_size", 0) <= size else _LARGEST_SMALL_BLOCK
    return max(room, asked) if room - size <= kept else size
