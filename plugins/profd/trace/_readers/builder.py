"""Collects events, names and tracks from the readers, and builds one `Trace` of them.

Names and arguments are masked here, whatever their source.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from profd.model._secrets import JsonMasker, mask, mask_json
from profd.trace._model import (
    METADATA,
    SPAN,
    STEP_PREFIX,
    Events,
    Ints,
    Rank,
    Sample,
    Trace,
    Track,
    parse_args,
)

K = TypeVar("K")
TrackKey = tuple[int, int | str, int | str]

# Unix time stays below this until 2116, and the sum of two such times fits in 64 bits.
MAX_NS = 2**62 - 1


class Interner(dict[K, int]):
    """Gives each distinct key the next number when it is first looked up."""

    def __init__(self) -> None:
        self.keys_in_order: list[K] = []

    def __missing__(self, key: K) -> int:
        self[key] = number = len(self.keys_in_order)
        self.keys_in_order.append(key)
        return number


class Row(NamedTuple):
    """One event, for a reader that makes events singly. `Builder.table` turns rows into columns."""

    name: str
    category: str
    track: int
    start: int
    duration: int
    args: Mapping[str, Any] | None = None
    phase: int = SPAN


class Builder:
    """Builds a trace, one rank at a time.

    `names`, `tracks` and `samples` belong to the rank that is being read, and `add_rank` renumbers
    them for the whole trace. Readers loop over the names and tracks, so sharing them between ranks
    would make reading quadratic in the number of ranks.
    """

    def __init__(self, for_summary: bool = False) -> None:
        # Allocate and free one large block. After that, glibc reuses smaller blocks instead of
        # mapping each anew, which halves the page faults of reading and analysing. The block itself
        # is never touched.
        np.empty(30 << 20, np.uint8)
        self.for_summary = for_summary
        """Readers may leave out arguments that only an export would show."""
        self.names = Interner[str]()
        self.tracks = Interner[TrackKey]()
        self.arguments = bytearray()
        self.ranks: list[Rank] = []
        self.samples: list[Sample] = []
        self.sample_states: list[str] = []
        """One for each sample of the whole trace."""
        self.warnings: dict[str, None] = {}
        self.backends: set[str] = set()
        self._masker = JsonMasker()
        self._all_names = Interner[str]()
        self._all_tracks: list[TrackKey] = []
        self._all_samples: list[Sample] = []
        self._parts = [self.table([])]

    def track(self, pid: int | str, tid: int | str) -> int:
        """The number of this thread's track in the rank that is being read."""
        if isinstance(pid, str) or isinstance(tid, str):
            pid, tid = (mask(each) if isinstance(each, str) else each for each in (pid, tid))
        return self.tracks[len(self.ranks), pid, tid]

    def warn(self, message: str) -> None:
        self.warnings[mask(message)] = None

    def args(self, events: Events, row: int) -> dict[str, Any]:
        at = int(events.args_at[row])
        return parse_args(self.arguments[at : at + int(events.args_size[row])])

    def add_args(self, events: Events, row: int, more: Mapping[str, Any]) -> None:
        [raw] = self._masker.values([_encode({**self.args(events, row), **more})])
        events.args_at[row], events.args_size[row] = len(self.arguments), len(raw)
        self.arguments += raw

    def keep_arguments(self, values: Sequence[Any]) -> tuple[Ints, NDArray[np.int32]]:
        """Takes each event's arguments as JSON. Returns the columns `args_at` and `args_size`."""
        values = self._masker.values(values)
        size = np.fromiter(map(len, values), np.int32, len(values))
        at = len(self.arguments) + np.cumsum(size, dtype=np.int64) - size
        self.arguments += b"".join(values)
        return at, size

    def table(self, rows: Sequence[Row]) -> Events:
        args = [b"" if row.args is None else _encode(row.args) for row in rows]
        at, size = self.keep_arguments(args)
        return Events(
            phase=np.array([row.phase for row in rows], np.uint8),
            name=np.array([self.names[row.name] for row in rows], np.int32),
            category=np.array([self.names[row.category] for row in rows], np.int32),
            track=np.array([row.track for row in rows], np.int32),
            start=np.array([row.start for row in rows], np.int64),
            duration=np.array([row.duration for row in rows], np.int64),
            link=np.full(len(rows), -1, np.int64),
            extra=np.full(len(rows), self.names[""], np.int32),
            args_at=at,
            args_size=size,
        )

    def add_rank(self, rank: Rank, events: Events) -> None:
        """Finish the current rank with these events, and start the next."""
        names = np.array([self._all_names[_mask_name(name)] for name in self.names], np.int32)
        for column in (events.name, events.category, events.extra):
            column[:] = names[column]
        first = len(self._all_tracks)
        events.track[:] += first
        self._all_tracks += self.tracks
        self._all_samples += [s._replace(track=s.track + first) for s in self.samples]
        self.sample_states += [""] * (len(self._all_samples) - len(self.sample_states))
        self.names, self.tracks, self.samples = Interner[str](), Interner[TrackKey](), []
        self.ranks.append(replace(rank, scopes=frozenset(map(_mask_name, rank.scopes))))
        self._parts.append(events)

    def finish(self, base_ns: int | None = None) -> Trace:
        """Build the trace. `base_ns` defaults to the whole second before the first event."""
        events = Events.join(self._parts[1:] or self._parts)
        self._parts.clear()
        if base_ns is None:
            starts = events.start[events.phase != METADATA]
            base_ns = int(starts.min()) // 10**9 * 10**9 if len(starts) else 0
        used = np.flatnonzero(np.bincount(events.track))
        renumber = np.full(len(self._all_tracks), -1, np.int32)
        renumber[used] = np.arange(len(used))
        tracks = self._named_tracks(events, used.tolist())
        events.track[:] = renumber[events.track]
        samples = [s._replace(track=int(renumber[s.track])) for s in self._all_samples]
        return Trace(
            events=events,
            names=self._all_names.keys_in_order,
            tracks=tracks,
            ranks=self.ranks,
            samples=[sample for sample in samples if sample.track >= 0],
            base_ns=base_ns,
            warnings=tuple(self.warnings),
            arguments=self.arguments,
            sample_states=list(compress(self.sample_states, (s.track >= 0 for s in samples))),
        )

    def _named_tracks(self, events: Events, used: list[int]) -> list[Track]:
        keys = self._all_tracks
        processes: dict[tuple[int, int | str], str] = {}
        threads: dict[TrackKey, str] = {}
        for row in np.flatnonzero(events.phase == METADATA).tolist():
            what, key = self._all_names.keys_in_order[events.name[row]], keys[events.track[row]]
            if what == "process_name":
                processes[key[:2]] = str(self.args(events, row).get("name", ""))
            elif what == "thread_name":
                threads[key] = str(self.args(events, row).get("name", ""))
        return [
            Track(*key, process_name=processes.get(key[:2], ""), name=threads.get(key, ""))
            for key in (keys[track] for track in used)
        ]


def step_row(track: int, number: int, start: int, end: int) -> Row:
    return Row(f"{STEP_PREFIX}{number}", "user_annotation", track, start, end - start, {})


def process_name_row(track: int, name: str) -> Row:
    return Row("process_name", "", track, 0, 0, {"name": name}, METADATA)


def thread_name_row(track: int, name: str) -> Row:
    return Row("thread_name", "", track, 0, 0, {"name": name}, METADATA)


def _mask_name(name: str) -> str:
    if name.startswith('"'):  # the texts of `Events.extra` are JSON
        return mask_json(name.encode(errors="surrogatepass")).decode(errors="surrogatepass")
    return mask(name)


def _encode(args: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(args, allow_nan=False).encode()
    except ValueError:
        # Strict JSON has no NaN or Infinity, so they become strings.
        return json.dumps(json.loads(json.dumps(args), parse_constant=str)).encode()
