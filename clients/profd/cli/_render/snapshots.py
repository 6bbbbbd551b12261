"""Shows a snapshot of CUDA's caching allocator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec

from profd.cli._terminal.layout import line_width, print_paragraph
from profd.cli._terminal.table import print_table
from profd.model import DeviceMemory, MemorySite, MemorySnapshot
from profd.model._text import size

_SITES_SHOWN = 10
_FRAGMENTED_SHARE = 0.15
_CAUSE_SHARE = 0.01
"""Every full device has some gaps. With less than this in them, a job would soon fail anyway."""
_SEGMENT_SLACK = 20 << 20
"""torch asks CUDA for up to this much more than a request needs."""
_EXPAND = "try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."


def snapshot_json(snapshot: MemorySnapshot) -> dict[str, Any]:
    return {"finding": " ".join(_paragraphs(snapshot)), **msgspec.to_builtins(snapshot)}


def print_snapshot(snapshot: MemorySnapshot) -> None:
    for at, paragraph in enumerate(_paragraphs(snapshot)):
        if at:
            click.echo()
        print_paragraph(paragraph)
    if snapshot.devices:
        click.echo()
        _print_devices(snapshot.devices)
    if any(site.where for site in snapshot.sites):
        click.echo()
        _print_sites(snapshot.sites)


def _print_devices(devices: Sequence[DeviceMemory]) -> None:
    headings = [">Device", ">Reserved", ">Allocated", ">Fragmented", ">Largest free", ">Segments"]
    rows = []
    for d in devices:
        sizes = (d.reserved_bytes, d.allocated_bytes, d.fragmented_bytes, d.largest_free_bytes)
        rows.append([d.device, *map(size, sizes), f"{d.segments:,}"])
    if any(device.failed_bytes for device in devices):
        headings.append("As of")
        for row, device in zip(rows, devices, strict=True):
            row.append("the snapshot" if device.last_allocated_bytes is None else "the failure")
    print_table(headings, rows)


def _print_sites(sites: Sequence[MemorySite]) -> None:
    first = 0 if len({site.device for site in sites}) > 1 else 1
    headings = (">Device", ">In use", ">Blocks", ">Grew by", "Allocated at")
    rows = (
        (
            s.device,
            size(s.bytes),
            f"{s.blocks:,}",
            size(s.grown_bytes) if s.grown_bytes else None,
            s.where or "(no stack)",
        )[first:]
        for s in sites[:_SITES_SHOWN]
    )
    print_table(headings[first:], rows, max_width=line_width())
    if rest := sites[_SITES_SHOWN:]:
        click.echo(f"And {len(rest):,} more: --json lists them.")


def _paragraphs(snapshot: MemorySnapshot) -> list[str]:
    failed = [device for device in snapshot.devices if device.failed_bytes]
    parts = [_failure(device, snapshot.sites) for device in failed] or [_state(snapshot)]
    return [" ".join(sentences) for sentences in parts]


def _state(snapshot: MemorySnapshot) -> Iterator[str]:
    devices = snapshot.devices
    allocated = sum(device.allocated_bytes for device in devices)
    yield (
        f"Tensors hold {size(allocated)} of the "
        f"{size(sum(d.reserved_bytes for d in devices))} that torch has reserved."
    )
    yield from _holders(snapshot.sites, allocated)
    if any(d.fragmented_bytes > _FRAGMENTED_SHARE * d.reserved_bytes for d in devices):
        yield f"{size(sum(d.fragmented_bytes for d in devices))} is free but fragmented: {_EXPAND}"


def _failure(device: DeviceMemory, sites: Sequence[MemorySite]) -> Iterator[str]:
    where = f" in {device.failed_at}" if device.failed_at else ""
    yield f"Device {device.device} ran out of memory for {size(device.failed_bytes)}{where}."
    if device.failures > 1:
        yield f"That is the last of {device.failures:,} failures in its history."
    held = f"{size(device.allocated_bytes)} of the {size(device.reserved_bytes)}"
    if (last := device.last_allocated_bytes) is None:
        yield (
            "Its history could not be replayed, so what held the memory then is not known. "
            f"At the snapshot, tensors held {held} that torch had reserved."
        )
    else:
        yield f"Tensors then held {held} that torch had reserved."
    own = [site for site in sites if site.device in (device.device, None)]
    # An agent of an earlier release sums the sites over all devices.
    yield from _holders(own, max(device.allocated_bytes, sum(site.bytes for site in own)))
    if last is not None:
        yield from _unused(device)
        if size(last) != size(device.allocated_bytes):
            yield f"By the time of the snapshot, tensors held {size(last)}."


def _holders(sites: Sequence[MemorySite], allocated: int) -> Iterator[str]:
    lines = [site for site in sites if site.where]
    if (grown := max(lines, key=lambda site: site.grown_bytes, default=None)) and grown.grown_bytes:
        yield f"{grown.where} gained {size(grown.grown_bytes)} over the history, and kept it."
    unknown = sum(site.bytes for site in sites if not site.where)
    if lines and (most := lines[0]).bytes:
        share = f"{size(most.bytes)}, or {most.bytes / max(allocated, 1):.0%} of it."
        if unknown <= most.bytes:
            yield f"{most.where} allocated the most: {share}"
        else:
            yield (
                f"{size(unknown)} of that has no stack, as when a block is older than the history. "
                "Call torch.cuda.memory._record_memory_history() sooner, or with a larger "
                f"max_entries. Of the known lines, {most.where} allocated the most: {share}"
            )
    elif allocated:
        yield "No block has a stack. torch.cuda.memory._record_memory_history() gives them one."


def _unused(device: DeviceMemory) -> Iterator[str]:
    """Why the memory that no tensor held could not serve the request."""
    request, outside = device.failed_bytes, device.device_free_bytes or 0
    notable = _CAUSE_SHARE * device.reserved_bytes
    kept = device.allocated_bytes + device.pool_free_bytes + device.pending_bytes
    free = max(device.reserved_bytes - kept, 0)
    usable = free + (outside if outside < request else 0)  # more than that was refused
    if device.fragmented_bytes > notable and usable >= request:
        largest = f"the largest free block had {size(device.largest_free_bytes)}"
        if device.largest_free_bytes >= request:
            largest += " but was kept for another stream or size"
        yield f"{size(device.fragmented_bytes)} was free but fragmented, and {largest}: {_EXPAND}"
    elif not free + outside:
        yield "Nothing was free."
    elif outside < request + _SEGMENT_SLACK:
        pieces = ", in pieces that it could not use" if free + outside >= request else ""
        yield f"Only {size(free + outside)} was free{pieces}."
    if outside >= request + _SEGMENT_SLACK:
        yield (
            f"CUDA still had {size(outside)} free, so look for a limit such as "
            "torch.cuda.set_per_process_memory_fraction."
        )
    if device.pool_free_bytes > notable:
        yield (
            f"Private pools, such as those of CUDA graphs, kept another "
            f"{size(device.pool_free_bytes)} for themselves."
        )
    if device.pending_bytes > notable:
        yield f"{size(device.pending_bytes)} had been freed, but was waiting for another stream."
