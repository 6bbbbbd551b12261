"""Shows a snapshot of CUDA's caching allocator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click
import msgspec

from profd.cli._terminal.layout import line_width, print_paragraph
from profd.cli._terminal.table import print_table
from profd.model import DeviceMemory, MemorySnapshot
from profd.model._text import size

_SITES_SHOWN = 10
_FRAGMENTED_SHARE = 0.15


def snapshot_json(snapshot: MemorySnapshot) -> dict[str, Any]:
    return {"finding": " ".join(_sentences(snapshot)), **msgspec.to_builtins(snapshot)}


def print_snapshot(snapshot: MemorySnapshot) -> None:
    print_paragraph(" ".join(_sentences(snapshot)))
    if snapshot.devices:
        click.echo()
        headings = (
            ">Device",
            ">Reserved",
            ">Allocated",
            ">Fragmented",
            ">Largest free",
            ">Segments",
        )
        print_table(headings, map(_device_cells, snapshot.devices))
    if any(site.where for site in snapshot.sites):
        click.echo()
        rows = (
            (
                size(s.bytes),
                f"{s.blocks:,}",
                size(s.grown_bytes) if s.grown_bytes else None,
                s.where or "(no stack)",
            )
            for s in snapshot.sites[:_SITES_SHOWN]
        )
        print_table(
            (">In use", ">Blocks", ">Grew by", "Allocated at"), rows, max_width=line_width()
        )
        if rest := snapshot.sites[_SITES_SHOWN:]:
            click.echo(f"And {len(rest):,} more: --json lists them.")


def _device_cells(device: DeviceMemory) -> list[object]:
    sizes = (
        device.reserved_bytes,
        device.allocated_bytes,
        device.fragmented_bytes,
        device.largest_free_bytes,
    )
    return [device.device, *map(size, sizes), f"{device.segments:,}"]


def _sentences(snapshot: MemorySnapshot) -> Iterator[str]:
    devices, lines = snapshot.devices, [site for site in snapshot.sites if site.where]
    allocated = sum(device.allocated_bytes for device in devices)
    yield (
        f"Tensors hold {size(allocated)} of the "
        f"{size(sum(d.reserved_bytes for d in devices))} that torch has reserved."
    )
    if (grown := max(lines, key=lambda site: site.grown_bytes, default=None)) and grown.grown_bytes:
        yield (
            f"{grown.where} gained {size(grown.grown_bytes)} over the history, and never "
            "gave it back."
        )
    if lines and lines[0].bytes:
        yield (
            f"{lines[0].where} allocated the most: {lines[0].bytes / max(allocated, 1):.0%} of it."
        )
    elif allocated:
        yield "No block has a stack. torch.cuda.memory._record_memory_history() gives them one."
    for device in devices:
        if device.failed_bytes:
            yield (
                f"Device {device.device} ran out of memory for {size(device.failed_bytes)}, "
                "and its "
                f"largest free block has {size(device.largest_free_bytes)}."
            )
    if any(d.fragmented_bytes > _FRAGMENTED_SHARE * d.reserved_bytes for d in devices):
        yield (
            f"{size(sum(d.fragmented_bytes for d in devices))} is free but fragmented: try "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
