"""Says in which line, or else in which scope, the training thread was at any time."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from profd.trace._analysis import call_sites
from profd.trace._analysis.graph import Graph
from profd.trace._analysis.intervals import Intervals, innermost
from profd.trace._analysis.places import Places, package_of
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._model import Frame, Ints, line_label, printable

_TRUNK_SHARE = 0.9


class SourceLines:
    """Backward counts for the line that made the node, if the trace has the flows between them."""

    def __init__(self, rank: RankTime) -> None:
        self._rank = rank
        self._labels: dict[str | None, int] = {None: 0}
        self.has_stacks = bool(len(rank.python_rows) or rank.samples)
        read = self._from_samples if rank.samples else self._from_scopes
        edges, owners = self._from_python_spans() if len(rank.python_rows) else read()
        self._edges = np.append(np.iinfo(np.int64).min, edges)
        self._owners = np.append(0, owners)
        self.labels = list(self._labels)

    def at(self, times: Ints) -> Ints:
        """An index into `labels` for each time. The first label is None."""
        found: Ints = self._owners[
            np.searchsorted(self._edges, self.in_forward(times), "right") - 1
        ]
        return found

    def in_forward(self, times: Ints) -> Ints:
        """Each time, or for one in backward, the time at which its node was made."""
        backward = self._backward.find(times) >= 0
        if backward.any() and self._graph:
            times = times.copy()
            times[backward] = self._graph.made_at(times[backward])
        return times

    def totals(self, times: Ints, weights: Ints) -> np.ndarray:
        return np.bincount(self.at(times), weights, len(self.labels))

    def during(self, time: Intervals) -> np.ndarray:
        """How much of this time falls to each label."""
        cuts = np.concatenate((self._edges[1:], self._backward.start, self._backward.end))
        starts = np.unique(np.append(time.start, cuts[time.find(cuts) >= 0]))
        ends = np.minimum(
            np.append(starts[1:], np.iinfo(np.int64).max), time.end[time.find(starts)]
        )
        return self.totals(starts, ends - starts)

    def heaviest(self, totals: np.ndarray, min_share: float = 0.25) -> str | None:
        top = int(totals[1:].argmax()) + 1 if len(totals) > 1 else 0
        return self.labels[top] if totals[top] >= min_share * totals.sum() > 0 else None

    @cached_property
    def _backward(self) -> Intervals:
        return self._rank.host.time(self._rank.host.having(Role.BACKWARD))

    @cached_property
    def _graph(self) -> Graph:
        host = self._rank.host
        return Graph(self._rank, host.take(host.having(Role.OPERATOR, Role.BACKWARD)))

    def _number(self, label: str | None) -> int:
        return self._labels.setdefault(label and printable(label), len(self._labels))

    def _from_samples(self) -> tuple[Ints, Ints]:
        samples = sorted(self._rank.samples, key=lambda sample: sample.time)
        places = Places([sample.stack for sample in samples])
        lines = (places.line(sample.stack) for sample in samples)
        times = call_sites.sample_times(samples)
        edges = np.append(np.iinfo(np.int64).min, times[:-1] + np.diff(times) // 2)
        return edges, np.array(
            [self._number(line and line_label(line)) for line in lines], np.int64
        )

    def _from_scopes(self) -> tuple[Ints, Ints]:
        rank = self._rank
        chosen = rank.host.having(Role.SCOPE, Role.MODULE, Role.OPTIMIZER, Role.DATA)
        scopes = rank.host.take(chosen & (rank.host.track == rank.thread))
        end = scopes.start + scopes.duration
        edges = np.unique(np.append(scopes.start, end))
        labels = [self._number(rank.callees[at].name) for at in scopes.callee.tolist()]
        return edges, np.array([*labels, 0], np.int64)[innermost(scopes.start, end, edges)]

    def _from_python_spans(self) -> tuple[Ints, Ints]:
        """The job's innermost function. Below one that only starts a framework, the framework's."""
        rank, events = self._rank, self._rank.trace.events
        names, name = np.unique(events.name[rank.python_rows], return_inverse=True)
        frames = [call_sites.parse_frame(rank.trace.names[at]) for at in names.tolist()]
        labels = np.array([self._number(each and line_label(each)) for each in frames], np.int64)
        start = events.start[rank.python_rows]
        end = start + events.duration[rank.python_rows]
        own = np.array([bool(each and not each.in_library) for each in frames])[name]
        usable = own | np.array([bool(each and _in_framework(each)) for each in frames])[name]
        edges = np.unique(np.append(start[usable], end[usable]))

        def find(chosen: np.ndarray) -> Ints:
            spans = np.flatnonzero(chosen)
            return np.append(spans, -1)[innermost(start[spans], end[spans], edges)]

        span = find(own)
        length = int(rank.steps.end[-1] - rank.steps.start[0])
        in_trunk = (span < 0) | ((end - start)[span] >= _TRUNK_SHARE * length)
        return edges, np.append(labels[name], 0)[np.where(in_trunk, find(usable), span)]


def _in_framework(frame: Frame) -> bool:
    return package_of(frame) not in ("", "torch")
