"""Prints the model's tree."""

from __future__ import annotations

from collections.abc import Sequence

from profd.cli._terminal.layout import shortened
from profd.cli._terminal.table import print_columns
from profd.model._text import duration
from profd.model.summary import Layer, Summary

_ROWS_PER_ROW = 6
"""A tree needs more rows than a ranking."""


def print_layers(summary: Summary, rows: int) -> None:
    """The longest, which have their parents among them."""
    longest = sorted(summary.layers, key=lambda each: (-_ms(each), each.depth))
    chosen = {id(each) for each in longest[: _ROWS_PER_ROW * rows]}
    shown, names, parents = [], [], list[str]()
    for layer in summary.layers:
        parents[layer.depth :] = [layer.name]
        if id(layer) in chosen:
            name = layer.name.removeprefix(f"{parents[-2]}.") if parents[1:] else layer.name
            kind = f" ({layer.kind})" * (layer.kind not in ("", name))
            shown.append(layer)
            names.append("  " * layer.depth + shortened(name + kind))

    def times(field: str) -> list[str | None]:
        return [None if (ms := getattr(each, field)) is None else duration(ms) for each in shown]

    on_device = any(each.host_forward_ms is not None for each in shown)
    columns: dict[str, Sequence[str | None]] = {
        "Layer, in a step": names,
        ">Calls": [f"{each.calls:,.1f}".removesuffix(".0") for each in shown],
        ">GPU forward" if on_device else ">Forward": times("forward_ms"),
        ">GPU backward" if on_device else ">Backward": times("backward_ms"),
        ">Host forward": times("host_forward_ms"),
        ">Host backward": times("host_backward_ms"),
    }
    print_columns(columns)


def _ms(layer: Layer) -> float:
    return layer.forward_ms + (layer.backward_ms or 0)
