"""Selects the spans that take time, and gives each its role and its self time."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profd.trace._analysis.device.unknown import unknown_spans
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.roles import Role, role_of
from profd.trace._model import Ints, Kind, Mask, Trace, printable
from profd.trace._nesting import lay_out

_MAX_NAME_READ = 2000


class Callee(NamedTuple):
    """One distinct operator, scope or kernel."""

    name: str
    category: str
    role: Role


@dataclass(frozen=True)
class Calls:
    """Columns of equal length, in order of rank and then of time."""

    row: Ints
    """An index into `Trace.events`."""
    callee: NDArray[np.int32]
    """An index into the list of callees that `read_calls` returns."""
    role: NDArray[np.uint8]
    track: NDArray[np.int32]
    start: Ints
    duration: Ints
    self_time: Ints
    counted: Mask
    """False inside an operator that only redispatches to itself: torch counts the two as one."""

    def __len__(self) -> int:
        return len(self.row)

    def take(self, chosen: Mask | Ints | slice) -> Calls:
        return Calls(*(getattr(self, column.name)[chosen] for column in fields(self)))

    def having(self, *roles: Role) -> Mask:
        """Mark the calls that have one of these roles."""
        wanted = np.zeros(len(Role), np.bool_)
        wanted[list(roles)] = True
        return wanted.take(self.role)

    def outermost(self) -> Calls:
        """Those that take time, and lie in no other."""
        end = self.start + self.duration
        ended = np.maximum.accumulate(end)
        # Of those that start together, the longest holds the others, in whichever order they come.
        first = np.flatnonzero(
            (self.start >= np.append(self.start[:1], ended[:-1])) & (end > self.start)
        )
        last = np.searchsorted(self.start, self.start[first], "right") - 1
        return self.take(np.unique(np.searchsorted(ended, ended[last])))

    def time(self, chosen: Mask | slice = slice(None)) -> Intervals:
        """When any of the chosen calls was running."""
        start = self.start[chosen]
        return Intervals.of(start, start + self.duration[chosen])


def matching(callees: list[Callee], calls: Calls, pattern: re.Pattern[str]) -> Mask:
    """Mark the calls whose names have this pattern."""
    used, index = np.unique(calls.callee, return_inverse=True)
    return np.array([_has(pattern, callees[at].name) for at in used.tolist()], np.bool_)[index]


@lru_cache(maxsize=1 << 14)
def _has(pattern: re.Pattern[str], name: str) -> bool:
    """Every rank has the same kernels, whose names run to thousands of characters."""
    return pattern.search(name, 0, _MAX_NAME_READ) is not None


def read_calls(trace: Trace) -> tuple[list[Callee], Calls, list[Calls]]:
    """The distinct callees, the calls of the whole trace, and the calls of each rank."""
    events = trace.events
    rows = trace.rows(Kind.HOST, Kind.LAUNCH, Kind.DEVICE, Kind.DELEGATE)
    rows = np.setdiff1d(rows, unknown, True) if len(unknown := unknown_spans(trace)) else rows
    rows = rows[np.lexsort((events.start[rows], trace.event_ranks[rows]))]
    callees, callee = _callees(trace, rows)
    role = np.array([each.role for each in callees], np.uint8)[callee]
    duration = events.duration[rows]
    self_time, counted = duration.copy(), np.ones(len(rows), np.bool_)

    # Kernels on one stream can overlap, but none calls another.
    inner, outer = _nesting(trace, rows, trace.kinds[rows] != Kind.DEVICE)
    self_time -= np.bincount(outer, duration[inner], len(rows)).astype(np.int64)
    counted[inner] = (callee[outer] != callee[inner]) | (np.bincount(outer)[outer] > 1)
    # Operators take nearly all of a module's time, so a module's self time leaves out only the
    # modules inside it.
    if (modules := role == Role.MODULE).any():
        inner, outer = _nesting(trace, rows, modules)
        self_time[modules] = (duration - np.bincount(outer, duration[inner], len(rows)))[modules]

    calls = Calls(
        rows, callee, role, events.track[rows], events.start[rows], duration, self_time, counted
    )
    edges = np.searchsorted(trace.event_ranks[rows], np.arange(len(trace.ranks) + 1))
    return callees, calls, [calls.take(slice(*edges[at : at + 2])) for at in range(len(edges) - 1)]


def _callees(trace: Trace, rows: Ints) -> tuple[list[Callee], NDArray[np.int32]]:
    name, category = trace.events.name[rows], trace.events.category[rows]
    callee = np.empty(len(rows), np.int32)
    scopes = frozenset[str]().union(*(rank.scopes for rank in trace.ranks))
    callees: list[Callee] = []
    number = np.empty(len(trace.names), np.int32)
    # There are few categories, and a pass for each is quicker than a sort.
    for group in np.flatnonzero(np.bincount(category)).tolist():
        here = np.flatnonzero(category == group)
        used = np.flatnonzero(np.bincount(name[here]))
        number[used] = len(callees) + np.arange(len(used))
        callee[here] = number[name[here]]
        kind, title = Kind(trace.kinds[rows[here[0]]]), trace.names[group]
        callees += [
            Callee(printable(text), printable(title), role_of(text, title, kind, scopes))
            for text in (trace.names[at] for at in used.tolist())
        ]
    return callees, callee


def _nesting(trace: Trace, rows: Ints, chosen: Mask) -> tuple[Ints, Ints]:
    """Each chosen call that lies in another, and its parent, as two arrays of indices in `rows`."""
    parent = lay_out(trace, rows[chosen]).parent[rows]
    position = np.empty(len(trace.events), np.int64)
    position[rows] = np.arange(len(rows))
    inner = np.flatnonzero(parent >= 0)
    return inner, position[parent[inner]]
