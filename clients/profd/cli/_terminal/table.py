"""Prints tables that fit the terminal."""

from __future__ import annotations

import shutil
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from profd.cli._terminal.output import safe, styled

_MIN_TEXT_WIDTH = 12


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    key_columns: int = 1,
    max_width: int | None = None,
) -> None:
    """A heading that starts with ">" marks a column of numbers, which are never truncated.

    A table wider than `max_width` has its widest text truncated. Columns that still do not fit go
    into further tables, each of which repeats the first `key_columns`. By default, `max_width` is
    the terminal's width, and a pipe has no limit.
    """
    numeric = [heading.startswith(">") for heading in headings]
    lines = [[safe(heading.lstrip(">")) for heading in headings]]
    lines += [["-" if cell is None else safe(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    if max_width is None:
        max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    text_floor = max(max_width // 4, _MIN_TEXT_WIDTH)
    minimum = [w if n else min(w, text_floor) for w, n in zip(widths, numeric, strict=True)]
    parts = [list(range(key_columns))]
    for column in range(key_columns, len(widths)):
        too_wide = _total(minimum[c] for c in (*parts[-1], column)) > max_width
        # A column with no heading belongs to the one before it.
        if too_wide and len(parts[-1]) > key_columns and lines[0][column]:
            parts.append(list(range(key_columns)))
        parts[-1].append(column)
    for part in parts:
        fitted = {c: min(widths[c], max(max_width, minimum[c])) for c in part}
        while _total(fitted.values()) > max_width and (
            shrinkable := [c for c in part if fitted[c] > minimum[c]]
        ):
            fitted[max(shrinkable, key=fitted.__getitem__)] -= 1
        if part is not parts[0]:
            click.echo()
        for number, line in enumerate(lines):
            text = "  ".join(_fit(line[c], fitted[c], numeric[c]) for c in part).rstrip()
            click.echo(text if number else styled(text, bold=True))


def print_columns(
    columns: Mapping[str, Sequence[str | None]], caption: str = "", **layout: Any
) -> None:
    """Print a table below an empty line, leaving out the columns that are empty."""
    if columns := {title: cells for title, cells in columns.items() if any(cells)}:
        click.echo(caption and f"\n{caption}")
        print_table(list(columns), zip(*columns.values(), strict=True), **layout)


def _total(widths: Iterable[int]) -> int:
    return sum(width + 2 for width in widths) - 2


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _fit(text: str, width: int, align_right: bool) -> str:
    if _width(text) > width:
        text = text[: width - 1]
        while _width(text) >= width:
            text = text[:-1]
        text += "…"
    padding = " " * (width - _width(text))
    return padding + text if align_right else text + padding
