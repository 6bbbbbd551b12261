"""Tells which line of one program is which of another, after an edit or in another checkout."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from difflib import SequenceMatcher
from functools import cache
from os.path import basename

from profd._diagnosis.frames import Frame, parse_place

Read = Callable[[str], Sequence[str]]
"""Gives a file's lines, or none if it cannot be read."""

_MIN_LIKENESS = 0.5


def match_lines(
    a: Collection[str], b: Collection[str], read_a: Read, read_b: Read
) -> tuple[dict[str, object], dict[str, object]]:
    """A key for each place of each side. Places that stand for the same code have the same key.

    Lines that replace each other share one. So do all the lines of a function, unless both
    versions of its file can be read.
    """
    text_a, text_b = _stripped(read_a), _stripped(read_b)
    frames_a, frames_b = ({where: parse_place(where) for where in side} for side in (a, b))
    files_a, files_b = ({f.file for f in side.values() if f} for side in (frames_a, frames_b))
    of_a: dict[str, Callable[[Frame], object]] = {}
    of_b: dict[str, Callable[[Frame], object]] = {}
    for old, new in _counterparts(files_a, files_b, text_a, text_b):
        of_a[old], of_b[new] = _keys(new, text_a(old), text_b(new))
    keys_a, keys_b = (
        {where: keys[f.file](f) if f and f.file in keys else where for where, f in frames.items()}
        for frames, keys in ((frames_a, of_a), (frames_b, of_b))
    )
    return keys_a, keys_b


def _stripped(read: Read) -> Read:
    """A block that moves under `with` or `if` is still the same code."""
    return cache(lambda file: [line.strip() for line in read(file)])


def _counterparts(a: set[str], b: set[str], text_a: Read, text_b: Read) -> list[tuple[str, str]]:
    """By path, else by the longest common end of the paths, else by their text."""

    def likeness(pair: tuple[str, str]) -> float:
        old, new = pair
        if basename(old) == basename(new):
            parts = zip(old.split("/")[::-1], new.split("/")[::-1], strict=False)
            return 1 + next((at for at, (x, y) in enumerate(parts) if x != y), len(old))
        lines = text_a(old), text_b(new)
        return SequenceMatcher(None, *lines).quick_ratio() if all(lines) else 0

    found = [(file, file) for file in a & b]
    a, b = a - b, b - a
    scored = sorted(((likeness((x, y)), x, y) for x in a for y in b), reverse=True)
    for score, old, new in scored:
        if score >= _MIN_LIKENESS and old in a and new in b:
            found.append((old, new))
            a, b = a - {old}, b - {new}
    return found


def _keys(
    file: str, old: Sequence[str], new: Sequence[str]
) -> tuple[Callable[[Frame], object], Callable[[Frame], object]]:
    blocks_a: dict[int, object] = {}
    blocks_b: dict[int, object] = {}
    for tag, i, i_end, j, j_end in SequenceMatcher(None, old, new).get_opcodes() if old else ():
        is_by_line = tag != "replace" or i_end - i == j_end - j
        for blocks, first, end in ((blocks_a, i, i_end), (blocks_b, j, j_end)):
            for line in range(first, end):
                blocks[line + 1] = (i, j, line - first if is_by_line else 0)

    def key_in(blocks: dict[int, object]) -> Callable[[Frame], object]:
        return lambda frame: (file, (new and blocks.get(frame.line)) or frame.function)

    return key_in(blocks_a), key_in(blocks_b)
