"""Ties backward to forward: which forward operators made the nodes that backward ran."""

from __future__ import annotations

import re

import numpy as np

from profd.trace._analysis.calls import Calls
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._model import FLOWS, Ints, Mask

_SEQUENCE = re.compile(rb'"Sequence number": ?([0-9]{1,18})')
_LAUNCH_FLOWS = ("ac2g", "async_gpu", "async_cpu_to_gpu", "async")
_NEAR_NS = 200_000


class Graph:
    """It is read from the trace's flows, each from a forward operator to its node."""

    def __init__(self, rank: RankTime, operators: Calls) -> None:
        self._rank, self._operators = rank, operators
        events, tracks = rank.trace.events, np.unique(operators.track)
        flows = np.flatnonzero((events.phase == FLOWS[0]) | (events.phase == FLOWS[2]))
        flows = flows[np.isin(events.track[flows], tracks)]
        kinds = np.unique(events.category[flows]).tolist()
        launches = [at for at in kinds if rank.trace.names[at] in _LAUNCH_FLOWS]
        flows = flows[~np.isin(events.category[flows], launches)]  # their ids may be the same
        begins = events.phase[flows] == FLOWS[0]
        made, ran = flows[begins], flows[~begins]
        _, left, right = np.intersect1d(events.link[made], events.link[ran], return_indices=True)
        order = np.argsort(events.start[ran[right]])
        self._ran_at, self._made_at = (
            events.start[ran[right]][order],
            events.start[made[left]][order],
        )
        self._made_on = events.track[made[left]][order]
        self._made = np.sort(self._made_at)
        self._forward = operators.time(operators.role == Role.OPERATOR)
        self._backward = operators.time(operators.role == Role.BACKWARD)

    def __len__(self) -> int:
        """The nodes that were both made and run in the trace."""
        return len(self._made)

    def feeds_backward(self, times: Ints) -> Mask:
        """Mark the times in, or just beside, a forward operator whose node was run."""
        if not self:
            return np.zeros(len(times), np.bool_)
        start, end = _span_at(self._forward, times)
        inside = end > start
        start = np.where(inside & (end - start > _NEAR_NS), start, start - _NEAR_NS)
        end = np.where(inside & (end - start > 2 * _NEAR_NS), end, end + _NEAR_NS)
        found: Mask = np.searchsorted(self._made, end, "right") > np.searchsorted(self._made, start)
        return found & (self._backward.find(times) < 0)

    def made_at(self, backward: Ints) -> Ints:
        """For each time in backward, when the node that runs then was made."""
        node_start, _ = _span_at(self._backward, backward)
        # A node's flow ends just after the engine's span around it has begun.
        following = np.minimum(np.searchsorted(self._ran_at, node_start), len(self._ran_at) - 1)
        before = np.maximum(np.searchsorted(self._ran_at, backward, "right") - 1, 0)
        node = np.where(self._ran_at[following] - backward < _NEAR_NS // 10, following, before)
        made: Ints = self._made_at[np.maximum(node, before)]
        return made

    def makers(self, nodes: Calls) -> tuple[np.ndarray, Ints]:
        """The track on which each of these nodes was made, and when.

        One that no operator made, such as AccumulateGrad, goes with the node before it.
        """
        own = np.searchsorted(self._ran_at, nodes.start)
        has_own = own < np.searchsorted(self._ran_at, nodes.start + nodes.duration)
        at = np.maximum(np.where(has_own, own, own - 1), 0)
        return self._made_on[at], self._made_at[at]

    def makes_node(self, time: int) -> bool:
        """Whether the operator at this time added to an autograd graph, which numbers its nodes."""
        calls, trace = self._operators, self._rank.trace
        if not self._forward:
            return False
        at = min(int(np.searchsorted(self._forward.end, time)), len(self._forward) - 1)
        edges = np.searchsorted(calls.start, (self._forward.start[at], self._forward.end[at]))

        def number_from(first: int) -> int:
            rows = first + np.flatnonzero(calls.role[first : first + 30] == Role.OPERATOR)
            found = (_SEQUENCE.search(trace.raw_args(row)) for row in calls.row[rows].tolist())
            return next((int(match[1]) for match in found if match), -1)

        return 0 <= number_from(edges[0]) < number_from(edges[1])


def _span_at(spans: Intervals, times: Ints) -> tuple[Ints, Ints]:
    """The interval that holds each time, or else that time twice."""
    if not spans:
        return times, times
    index = spans.find(times)
    return np.where(index < 0, times, spans.start[index]), np.where(
        index < 0, times, spans.end[index]
    )
