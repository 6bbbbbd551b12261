"""The summary's tables of operators by shape and of collectives, with the rates that they reach."""

from __future__ import annotations

import click

from profd.cli._terminal.layout import shortened
from profd.cli._terminal.table import print_columns
from profd.model._text import duration, size
from profd.model.summary import Summary


def print_shapes(summary: Summary, rows: int) -> None:
    on_device = any(shape.on_device for shape in summary.shapes)
    shapes = [shape for shape in summary.shapes if shape.on_device == on_device][:rows]
    print_columns(
        {
            "Operator by shape": [shortened(f"{s.name} {s.inputs}") for s in shapes],
            ">Calls": [f"{shape.calls:,}" for shape in shapes],
            ">Kernels" if on_device else ">Total": [duration(s.time_us / 1e3) for s in shapes],
            ">Arithmetic": [_rate(shape.flops_per_s, "FLOP") for shape in shapes],
            ">Memory": [_rate(shape.bytes_per_s, "B") for shape in shapes],
            "Bound by": [shape.bound for shape in shapes],
            ">Of peak": [f"{s.peak_share:.0%}" if s.peak_share else None for s in shapes],
        }
    )
    if on_device and any(s.flops_per_s for s in shapes) and not any(s.peak_share for s in shapes):
        click.echo("For shares of the peak, give --peak-tflops and --peak-tb-per-s to `summary`.")


def print_collectives(summary: Summary, rows: int) -> None:
    found = summary.collectives[:rows]
    print_columns(
        {
            "Collective": [shortened(each.operation) for each in found],
            "Group": [shortened(each.group) or None for each in found],
            ">Ranks": [str(each.ranks) if each.ranks else None for each in found],
            ">Size": [size(each.size_bytes) if each.size_bytes else None for each in found],
            ">Calls": [f"{each.calls:,}" for each in found],
            ">On a rank": [duration(each.time_us / 1e3) for each in found],
            ">Waiting": [duration(c.waiting_us / 1e3) if c.waiting_us else None for c in found],
            ">Bus": [_rate(each.bus_bytes_per_s, "B") for each in found],
        }
    )


def _rate(count: float | None, unit: str) -> str | None:
    if not count:
        return None
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5:
            return f"{count:.3g} {prefix}{unit}/s"
        count /= 1000
    return f"{count:.3g} P{unit}/s"
