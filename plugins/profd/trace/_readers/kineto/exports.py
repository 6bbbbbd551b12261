"""Undoes what profd's own Chrome export does for viewers: it merges ranks, and adds lanes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from profd.trace._exported import KEY, MERGED_KEY, ExportedRank
from profd.trace._model import METADATA, Events, Rank, Sample
from profd.trace._queries import rows_by
from profd.trace._readers.builder import Builder, Interner, TrackKey
from profd.trace._readers.kineto.dialects import process_names
from profd.trace._readers.stream import Warn

_LANE = re.compile(r"(.*) \((?:Python frames|overlapping), lane [0-9]+\)", re.DOTALL)


def join_lanes(events: Events, builder: Builder) -> Events:
    """Put the spans of each added lane back on their thread."""
    keys = builder.tracks.keys_in_order
    is_name = (events.phase == METADATA) & (events.name == builder.names.get("thread_name", -1))
    rows = np.flatnonzero(is_name).tolist()
    names = {int(events.track[row]): str(builder.args(events, row).get("name")) for row in rows}
    lanes = {track: found[1] for track, name in names.items() if (found := _LANE.fullmatch(name))}
    if not lanes:
        return events
    by_name: dict[tuple[int | str, str], list[int]] = {}
    for track, (_, pid, tid) in enumerate(keys):
        by_name.setdefault((pid, names.get(track) or str(tid)), []).append(track)
    home = np.arange(len(keys), dtype=np.int32)
    for track, name in lanes.items():
        if len(threads := by_name.get((keys[track][1], name), [])) == 1:
            home[track] = threads[0]
    events = events.take(~is_name | (home[events.track] == events.track))
    events.track[:] = home[events.track]
    return events


def split_ranks(
    events: Events, metadata: dict[str, Any], builder: Builder
) -> Iterator[tuple[Events, dict[str, Any]]]:
    """Each rank's events and top-level keys. Add each rank to the builder before the next."""
    merged = metadata.get(MERGED_KEY)
    if not (isinstance(merged, dict) and all(isinstance(own, dict) for own in merged.values())):
        yield events, metadata
        return
    titles = {pid: name.partition(": ") for pid, name in process_names(events, builder).items()}
    places = {label: at for at, label in enumerate(merged)}
    names, tracks = builder.names.keys_in_order, builder.tracks.keys_in_order
    by_track = [places.get(titles[pid][0], -1) if pid in titles else -1 for _, pid, _ in tracks]
    if -1 in by_track:
        yield events, metadata
        return
    groups = rows_by(np.array(by_track, np.int32)[events.track])
    for at, own in enumerate(merged.values()):
        builder.names, builder.tracks = Interner[str](), Interner[TrackKey]()
        part = events.take(groups.get(at, np.empty(0, np.int64)))
        for column in (part.name, part.category, part.extra):
            used, index = np.unique(column, return_inverse=True)
            column[:] = np.array([builder.names[names[n]] for n in used.tolist()], np.int32)[index]
        used, index = np.unique(part.track, return_inverse=True)
        part.track[:] = np.array([builder.track(*tracks[n][1:]) for n in used], np.int32)[index]
        part.link[part.link >= 0] //= len(merged)
        for row in np.flatnonzero(part.name == builder.names.get("process_name", -1)).tolist():
            pid = builder.tracks.keys_in_order[part.track[row]][1]
            builder.add_args(part, row, {"name": titles[pid][2]})
        yield part, {**own, "baseTimeNanoseconds": metadata.get("baseTimeNanoseconds", 0)}


def with_exported_fields(rank: Rank, builder: Builder, warn: Warn) -> Rank:
    """The rank as it was before its export. This also gives the builder its stack samples."""
    if KEY not in rank.metadata:
        return rank
    metadata = dict(rank.metadata)
    try:
        noted = msgspec.convert(metadata.pop(KEY), ExportedRank)
        builder.samples = [
            Sample(builder.track(each.pid, each.tid), each.time, noted.stacks[each.stack])
            for each in noted.samples
        ]
    except (msgspec.ValidationError, UnicodeError, IndexError) as error:
        warn(f"its {KEY} key is damaged, so stack samples were left out ({error})")
        return rank
    builder.sample_states += [each.state for each in noted.samples]
    return replace(
        rank,
        metadata=metadata,
        number=noted.number,
        pid=noted.pid,
        host=noted.host,
        options=noted.options,
        normal_step_ms=noted.normal_step_ms,
        scopes=frozenset(noted.scopes),
        sample_interval_ns=noted.sample_interval_ns,
    )
