"""Finds the moment of the timeline at which a finding's place, or a line, is best seen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from profd._diagnosis.frames import line_label, parse_frame, parse_place
from profd.plugins.builtin._html._samples import SampledThread
from profd.plugins.builtin._html._timeline import Drawn
from profd.trace import Trace, printable
from profd.trace._findings.wording import short_name
from profd.trace._model import Ints
from profd.trace._queries import rows_by

_MAX_TRACKS = 16

Moment = dict[str, Any]
"""A `track`, a `start`, a `length`, and the `name` of the span or bar that is drawn there."""


class Moments:
    def __init__(self, trace: Trace, drawn: Drawn, sampled: dict[int, SampledThread]) -> None:
        self._trace, self._drawn, self._sampled = trace, drawn, sampled
        self._stacks: dict[tuple[object, ...], dict[int, set[int]]] = defaultdict(dict)
        """For a line or a function: by track, the stacks that have it."""
        for track, thread in sampled.items():
            for at, stack in enumerate(thread.stacks):
                for frame in {*stack, *thread.places.chain(stack)}:
                    for key in (frame, frame[:2]):
                        self._stacks[key].setdefault(track, set()).add(at)
        self._spans: dict[object, list[Ints]] = defaultdict(list)
        """For each way to write a name, its spans."""
        for number, own in rows_by(trace.events.name[drawn.rows]).items():
            name = printable(trace.names[number])
            call = parse_frame(name)
            for alias in (line_label(call), call[:2]) if call else {name, short_name(name)}:
                self._spans[alias].append(drawn.rows[own])

    def find(self, where: str, rank: int | None = None) -> Moment | None:
        """The longest stretch at `where`, or else in its function. `rank` is a rank's number."""
        frame = parse_place(where)
        for found in (
            self._runs(frame),
            self._longest_spans(where),
            self._runs(frame and frame[:2]),
            self._longest_spans(frame[:2] if frame else where),
        ):
            wanted = (each for each in found if self._is_of(each["track"], rank))
            if own := list(islice(wanted, _MAX_TRACKS)):
                return max(own, key=lambda each: each["length"])
        return None

    def _is_of(self, track: int, rank: int | None) -> bool:
        return rank in (None, self._trace.ranks[self._trace.tracks[track].rank].number)

    def _runs(self, key: tuple[object, ...] | None) -> Iterator[Moment]:
        for track, stacks in self._stacks.get(key or (), {}).items():
            thread = self._sampled[track]
            has_it = np.isin(np.arange(len(thread.stacks)), list(stacks))
            first, last = thread.runs(has_it)
            best = np.where(has_it[thread.stack[first]], last - first, -1).argmax()
            start, end = thread.times[first[best]], thread.times[last[best]]
            commonest = np.bincount(thread.stack[first[best] : last[best] + 1]).argmax()
            yield self._moment(track, int(start), int(end - start), thread.functions[commonest])

    def _longest_spans(self, key: object) -> Iterator[Moment]:
        events = self._trace.events
        for rows in self._spans.get(key, ()):
            for track, own in rows_by(events.track[rows]).items():
                row = rows[own[events.duration[rows[own]].argmax()]]
                name = printable(self._trace.names[events.name[row]])
                yield self._moment(track, int(events.start[row]), int(events.duration[row]), name)

    def _moment(self, track: int, start: int, length: int, name: str) -> Moment:
        start -= self._drawn.origin
        return {"track": track, "start": start / 1e3, "length": length / 1e3, "name": name}
