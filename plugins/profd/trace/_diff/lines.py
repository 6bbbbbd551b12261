"""Finds the source lines whose time changed."""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from importlib.util import decode_source
from pathlib import Path

from profd.model.diff import LineChange
from profd.trace._analysis.rank import RankTime
from profd.trace._diff.judging import Judge
from profd.trace._diff.measured import Measured
from profd.trace._diff.source_lines import Read, match_lines
from profd.trace._diff.tallies import LINE, Tally

_MAX_BYTES = 2 << 20


def compare(a: Measured, b: Measured, judge: Judge) -> tuple[LineChange, ...]:
    before, after = _lines(a), _lines(b)
    if not (before and after):  # a side that has no stacks has not stopped running those lines
        return ()
    keys_a, keys_b = match_lines(before, after, _reader(a.ranks[0]), _reader(b.ranks[0]))
    places: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, keys in enumerate((keys_a, keys_b)):
        for where, key in keys.items():
            places[key][side].append(where)
    found = []
    for old, new in places.values():
        in_a = sum((before[where] for where in old), a.tallies.empty)
        in_b = sum((after[where] for where in new), b.tallies.empty)
        change = judge.part((LINE, ""), in_a, in_b)
        if change.significance == "change":
            found.append(
                LineChange(
                    where=_most_changed(new, after, old, before),
                    change_ms=change.delta_ms,
                    a_ms=change.a_ms,
                    b_ms=change.b_ms,
                    noise_ms=change.noise_ms,
                )
            )
    return tuple(sorted(found, key=lambda line: -abs(line.change_ms)))


def _lines(side: Measured) -> dict[str, Tally]:
    return {name: tally for (kind, name), tally in side.tallies.by_key.items() if kind == LINE}


def _most_changed(
    new: list[str], after: dict[str, Tally], old: list[str], before: dict[str, Tally]
) -> str:
    """Several lines that could not be told apart go by the heaviest."""
    places, tallies = (new, after) if new else (old, before)
    return max(places, key=lambda where: float(tallies[where].ms.sum()))


def _reader(rank: RankTime) -> Read:
    age = rank.facts.goodput.wall_s
    if not age or rank.rank.host != socket.gethostname():
        return lambda _: ()
    return partial(read_if_older, int(rank.steps.start[0]) / 1e9 - age)


def read_if_older(started: float, file: str) -> Sequence[str]:
    """The lines of a Python file that nothing has written or replaced since this Unix time."""
    path = Path(file)
    try:
        if not (path.is_absolute() and path.suffix == ".py" and path.is_file()):
            return ()
        status = path.stat()
        if status.st_size > _MAX_BYTES or max(status.st_mtime, status.st_ctime) > started:
            return ()
        return decode_source(path.read_bytes()).split("\n")
    except (OSError, ValueError, SyntaxError):
        return ()
