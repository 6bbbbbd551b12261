"""Finds what to select on the timeline for a finding, a line, a row of a table or a death."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from profd._diagnosis.frames import line_label, parse_frame, parse_place
from profd.model.summary import Finding, Moment, Verdict
from profd.plugins.builtin._html._samples import SampledThread
from profd.plugins.builtin._html._timeline import Drawn
from profd.trace import Kind, Trace, printable
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK, role_of
from profd.trace._findings.wording import short_name
from profd.trace._model import Ints
from profd.trace._queries import rows_by

_MAX_TRACKS = 16
_Window = tuple[int, int]
_ALL_TIME = (-(2**63), 2**63 - 1)

Target = dict[str, Any]
"""A `track`, a `start`, a `length`, and the `name` of the span or bar that is drawn there."""


class Moments:
    def __init__(
        self,
        trace: Trace,
        ranks: Sequence[RankTime],
        drawn: Drawn,
        sampled: dict[int, SampledThread],
    ) -> None:
        self._trace, self._drawn, self._sampled = trace, drawn, sampled
        self._ranks, self._steps = ranks, drawn.rows[trace.kinds[drawn.rows] == Kind.STEP]
        self._stacks: dict[object, dict[int, set[int]]] = defaultdict(dict)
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
            for alias in {name, *((line_label(call), call[:2]) if call else [short_name(name)])}:
                self._spans[alias].append(drawn.rows[own])

    def of_line(self, where: str, rank: int | None = None) -> Target | None:
        """The longest stretch at `where`, or else in its function. `rank` is an index."""
        return self._longest(where, rank, _ALL_TIME)

    def of_span(self, moment: Moment | None) -> Target | None:
        """None if the moment has no span, or if that is too short to be drawn."""
        if moment is None:
            return None
        events, time = self._trace.events, self._step(moment)[0] + round(moment.offset_us * 1e3)
        for rows in self._spans.get(moment.span, ()):
            if len(own := self._of_rank(rows[events.start[rows] == time], moment.rank_index)):
                return self._span(own[events.duration[own].argmax()])
        return None

    def of_finding(self, found: Finding | Verdict) -> Target | None:
        """Its moment's span, or else its place in the moment's step, or else that step."""
        moment, where = found.moment, found.where
        if moment is None:
            own = (
                r.index
                for r in self._ranks
                if found.rank is not None and r.rank.number == found.rank
            )
            return self.of_line(where, next(own, None)) if where else None
        if span := self.of_span(moment):
            return span
        rank, step = moment.rank_index, self._step(moment)
        # A finding recurs, so another step may show it. A verdict's stall came only once.
        for window in (step, _ALL_TIME) if isinstance(found, Finding) else (step,):
            stretch = self._longest(where, rank, window) if where else None
            if stretch and stretch["length"]:  # a single sample's bar has none
                return stretch
        steps = self._of_rank(self._steps, rank)
        steps = steps[self._trace.events.start[steps] == step[0]]
        return self._span(steps[0]) if len(steps) else stretch

    def last(self, pid: int) -> Target | None:
        """The last operator of a process's last step, or else its last scope, or else that step."""
        trace, events = self._trace, self._trace.events
        for rank in (each for each in self._ranks if each.rank.pid == pid):
            rows = self._of_rank(self._drawn.rows, rank.index)
            rows = rows[events.end[rows] > rank.steps.start[-1]]
            rows = rows[~rank.in_other_process[events.track[rows]]]
            rows = rows[np.lexsort((events.duration[rows], -events.start[rows]))]
            calls, steps = (rows[trace.kinds[rows] == kind] for kind in (Kind.HOST, Kind.STEP))
            for row in chain(filter(self._is_operator, calls), calls, steps):
                return self._span(row)
        return None

    def _is_operator(self, row: int) -> bool:
        names, events = self._trace.names, self._trace.events
        name, category = names[events.name[row]], names[events.category[row]]
        return role_of(name, category, Kind.HOST, frozenset()) in WORK

    def _step(self, moment: Moment) -> _Window:
        rank = self._ranks[moment.rank_index]
        at = 0 if moment.step is None else rank.numbers.index(moment.step)
        return int(rank.steps.start[at]), int(rank.steps.end[at])

    def _of_rank(self, rows: Ints, rank: int | None) -> Ints:
        return rows if rank is None else rows[self._trace.event_ranks[rows] == rank]

    def _longest(self, where: str, rank: int | None, window: _Window) -> Target | None:
        frame = parse_place(where)
        for found in (
            self._runs(frame, rank, window),
            self._longest_spans(where, rank, window),
            self._runs(frame and frame[:2], rank, window),
            self._longest_spans(frame[:2] if frame else where, rank, window),
        ):
            if own := list(islice(found, _MAX_TRACKS)):
                return max(own, key=lambda each: each["length"])
        return None

    def _runs(self, key: object, rank: int | None, window: _Window) -> Iterator[Target]:
        for track, stacks in self._stacks.get(key, {}).items():
            if rank not in (None, self._trace.tracks[track].rank):
                continue
            thread = self._sampled[track]
            has_it = np.isin(np.arange(len(thread.stacks)), list(stacks))
            first, last = thread.runs(has_it)
            start, end = thread.times[first], thread.times[last]
            wanted = has_it[thread.stack[first]] & (start < window[1]) & (end >= window[0])
            if wanted.any():
                at = np.where(wanted, end - start, -1).argmax()
                name = thread.functions[
                    np.bincount(thread.stack[first[at] : last[at] + 1]).argmax()
                ]
                yield self._target(track, int(start[at]), int(end[at] - start[at]), name)

    def _longest_spans(self, key: object, rank: int | None, window: _Window) -> Iterator[Target]:
        events = self._trace.events
        for every in self._spans.get(key, ()):
            rows = self._of_rank(every, rank)
            start = events.start[rows]
            rows = rows[(start < window[1]) & (start + events.duration[rows] > window[0])]
            for own in rows_by(events.track[rows]).values():
                yield self._span(rows[own[events.duration[rows[own]].argmax()]])

    def _span(self, row: int) -> Target:
        events = self._trace.events
        name = printable(self._trace.names[events.name[row]])
        return self._target(
            int(events.track[row]), int(events.start[row]), int(events.duration[row]), name
        )

    def _target(self, track: int, start: int, length: int, name: str) -> Target:
        start -= self._drawn.origin
        return {"track": track, "start": start / 1e3, "length": length / 1e3, "name": name}
