"""A frame of a Python stack, and how its place is written."""

from __future__ import annotations

import re
from typing import NamedTuple

from profd.agent._shared.paths import is_library

_PLACE = re.compile(r"(.+?) \((.+):([0-9]{1,9})\)", re.DOTALL)
_PYTHON_SPAN = re.compile(r"(.+)\(([0-9]{1,9})\): (.+)", re.DOTALL)


class Frame(NamedTuple):
    function: str
    file: str
    line: int

    @property
    def in_library(self) -> bool:
        return is_library(self.file, may_be_cut=True)


Stack = tuple[Frame, ...]
"""Outermost first."""


def line_label(frame: Frame) -> str:
    """As in "train (/job/train.py:12)". A scope has no file, and goes by its name."""
    return f"{frame.function} ({frame.file}:{frame.line})" if frame.file else frame.function


def parse_place(where: str) -> Frame | None:
    """The reverse of `line_label`."""
    found = _PLACE.fullmatch(where)
    return found and Frame(found[1], found[2], int(found[3]))


def same_function(one: str, other: str) -> bool:
    """Of two places as `line_label` writes them."""
    a, b = parse_place(one), parse_place(other)
    return a is not None and b is not None and a[:2] == b[:2]


def name_of(place: Frame | None) -> str:
    """For use in a sentence. A lambda and a script's top level go by their line: "train.py:12"."""
    if place is None:
        return "This code"
    name = place.function.rpartition("<locals>.")[2]
    return f"{place.file.rpartition('/')[2]}:{place.line}" if name.endswith(">") else name


def parse_frame(name: str) -> Frame | None:
    """From the name of a Python call's span."""
    match = _PYTHON_SPAN.fullmatch(name)
    return Frame(match[3], match[1], int(match[2])) if match else None


def function_label(frame: Frame) -> str:
    """As in "train (train.py)". It stays the same after an edit, and in another checkout."""
    return f"{frame.function} ({frame.file.rpartition('/')[2]})"


def printable(text: str) -> str:
    """`text` with each lone surrogate replaced by its escape, so that it encodes as UTF-8."""
    return text.encode("utf-8", "backslashreplace").decode()
