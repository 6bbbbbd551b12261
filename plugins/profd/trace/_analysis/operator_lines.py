"""Says from which line each operator was called, and how sure that is."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from profd.trace._analysis import call_sites
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.device.source_lines import SourceLines
from profd.trace._analysis.places import Places
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK
from profd.trace._model import Ints, Sample, line_label
from profd.trace._queries import rows_by

_NEAR_NS = 20_000_000
"""A stack sample that is further from an operator says nothing about it."""


class OperatorLines:
    """Python stays on one line while an outermost operator runs, so one sample in it is proof.

    Few operators are ever sampled. But steps repeat, so a sample in the same operator of any step
    with the same operators will do. Backward counts for the line that made the node.
    """

    def __init__(self, rank: RankTime, labels: dict[str | None, int]) -> None:
        """It numbers lines in `labels`, where None must be 0."""
        self._rank, self._labels = rank, labels
        self._work = rank.calls.take(rank.calls.having(*WORK))
        self._samples: dict[int, list[Sample]] = defaultdict(list)
        for sample in rank.all_samples:
            self._samples[sample.track] += [sample] * bool(sample.stack)

    def at(self, track: np.ndarray, time: Ints) -> tuple[Ints, Ints]:
        """Each line's number, and how many nanoseconds away it was sampled: zero if it is sure."""
        rank, calls = self._rank, rows_by(self._work.track)
        line, away = np.zeros((2, len(time)), np.int64)
        if not (rank.all_samples or len(rank.python_rows)):
            return line, away
        source_lines = SourceLines(rank)
        training = np.isin(track, rank.host.track[rank.on_training_threads])
        made = np.where(training, source_lines.in_forward(time), time)
        track = np.where(made == time, track, rank.thread).astype(np.int32)
        for number, own in rows_by(track).items():
            if self._samples[number] and number in calls:
                work = self._work.take(calls[number])
                line[own], away[own] = self._from_samples(made[own], work, self._samples[number])
        if len(rank.python_rows):  # they have only each function's first line, but are never wrong
            unsure = training & ((away > 0) | (line == 0))
            numbers = np.array([self._number(label) for label in source_lines.labels])
            line[unsure], away[unsure] = numbers[source_lines.at(time[unsure])], 0
        return line, away

    def _from_samples(self, time: Ints, work: Calls, samples: list[Sample]) -> tuple[Ints, Ints]:
        outermost = work.time(work.duration > 0)
        sampled = outermost.find(call_sites.sample_times(samples))
        if not len(inside := np.flatnonzero(sampled >= 0)):
            return time * 0, time * 0
        places = Places([sample.stack for sample in samples])
        position = self._positions(outermost.start, work)
        known, first = np.unique(position[sampled[inside]], return_index=True)
        frames = (places.line(samples[at].stack) for at in inside[first].tolist())
        numbers = np.array([self._number(frame and line_label(frame)) for frame in frames])

        operator = np.minimum(np.searchsorted(outermost.end, time), len(position) - 1)
        later = np.searchsorted(known, position[operator])
        pair = np.clip((later, later - 1), 0, len(known) - 1)
        other = np.clip(operator + known[pair] - position[operator], 0, len(position) - 1)
        start, end = outermost.start, outermost.end
        gap = np.maximum(np.maximum(start[other] - end[operator], start[operator] - end[other]), 1)
        away = np.where(other == operator, 0, gap)
        away[position[other] != known[pair]] = _NEAR_NS + 1  # it is in a step of another kind
        near = away.min(axis=0) <= _NEAR_NS
        return near * numbers[np.where(away[0] <= away[1], *pair)], near * away.min(axis=0)

    def _positions(self, start: Ints, work: Calls) -> Ints:
        """A number for each outermost operator, which its twins in steps of the same kind share."""
        step = np.searchsorted(self._rank.steps.start, start, "right")
        ordinal = np.arange(len(start)) - np.searchsorted(step, step)
        callee = work.callee[np.searchsorted(work.start, start)]
        signature = np.bincount(step), np.bincount(step, (callee + 1.0) * (ordinal + 1))
        kind = np.unique(signature, axis=1, return_inverse=True)[1].ravel()
        positions: Ints = (kind[step].astype(np.int64) << 32) + ordinal
        return positions

    def _number(self, label: str | None) -> int:
        return self._labels.setdefault(label, len(self._labels))
