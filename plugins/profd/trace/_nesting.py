"""Finds which span lies inside which, and gives extra lanes to those that overlap otherwise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from profd.trace._errors import TraceError
from profd.trace._model import FLOWS, Ints, Kind, Mask, Trace

# A span tries only this many of the newest lanes. Trying all of them would be quadratic.
_MAX_LANES_TRIED = 64


@dataclass(frozen=True)
class Layout:
    """Two more columns for `Trace.events`. On one lane, any two spans nest or do not overlap."""

    lane: NDArray[np.int32]
    """0 is the track itself. The end of a flow is on the lane of the span that starts there."""
    parent: Ints
    """The row of the innermost span around this one on its lane, or -1."""


def lay_out(trace: Trace, rows: Ints | None = None) -> Layout:
    """Find the lane and the parent of the spans in `rows`, or of all spans."""
    events = trace.events
    layout = Layout(np.zeros(len(events), np.int32), np.full(len(events), -1, np.int64))
    for track in _by_track(trace, trace.rows() if rows is None else rows):
        if _try_one_lane(trace, track, layout, 0):
            continue
        # Python frames are timed by another clock than operators, so they move to their own lanes
        # as a group.
        frames = trace.kinds[track] == Kind.PYTHON
        lanes = 0
        for group in (track[~frames], track[frames]):
            if len(group):
                lanes += (
                    1
                    if _try_one_lane(trace, group, layout, lanes)
                    else _pack_into_lanes(trace, group, layout, lanes)
                )
    _move_flows(trace, layout)
    return layout


def enclosing(start: Ints, end: Ints, times: Ints, max_depth: int) -> dict[int, list[int]]:
    """For the index of each time, the indices of the spans that hold it strictly inside.

    The result could be quadratic in size, so `max_depth` limits the mean number around a time.
    """
    order = np.argsort(times, kind="stable")
    first = np.searchsorted(times[order], start, "right")
    last = np.searchsorted(times[order], end, "left")
    if np.maximum(last - first, 0).sum() > max_depth * len(times) + len(start):
        raise TraceError(
            f"Its spans nest over {max_depth:,} deep, which is the limit. Check that the job "
            "closes its scopes."
        )
    around: dict[int, list[int]] = defaultdict(list)
    for span in np.flatnonzero(last > first).tolist():
        for time in order[first[span] : last[span]].tolist():
            around[time].append(span)
    return around


def _by_track(trace: Trace, rows: Ints) -> Iterator[Ints]:
    """Each track's spans, outer ones before those that they hold."""
    events = trace.events
    # Files are nearly in order of time, so that sort is quick. Sorting by length is not, and only
    # spans that start together need it.
    rows = rows[np.lexsort((events.start[rows], events.track[rows]))]
    track, start = events.track[rows], events.start[rows]
    same = (start[1:] == start[:-1]) & (track[1:] == track[:-1])
    if same.any():
        at = np.flatnonzero(np.append(same, False) | np.append(False, same))
        tied = rows[at]
        not_step = trace.kinds[tied] != Kind.STEP
        rows[at] = tied[np.lexsort((not_step, -events.duration[tied], start[at], track[at]))]
    if len(rows):
        yield from np.split(rows, np.flatnonzero(np.diff(track)) + 1)


def _try_one_lane(trace: Trace, rows: Ints, layout: Layout, lane: int) -> bool:
    """Put all of `rows` on `lane` if they nest, and return whether they do."""
    count = len(rows)
    index = np.arange(count)
    start = trace.events.start[rows]
    end = start + trace.events.duration[rows]
    # A span's depth is the number of earlier ones that have not ended when it starts. Empty spans
    # hold nothing, so they are not counted.
    nonempty = end > start
    depth = np.cumsum(nonempty) - nonempty - np.searchsorted(np.sort(end[nonempty]), start, "right")
    # Its parent is the latest earlier span that is one level up.
    keys = np.sort((depth * count + index)[nonempty])
    inner = np.flatnonzero(depth > 0)
    parent = keys[np.searchsorted(keys, (depth[inner] - 1) * count + inner) - 1] % count
    if (end[inner] > end[parent]).any():
        return False
    layout.lane[rows] = lane
    layout.parent[rows[inner]] = rows[parent]
    return True


def _pack_into_lanes(trace: Trace, rows: Ints, layout: Layout, first_lane: int) -> int:
    """Give each span the first lane on which it nests, and return the number of lanes."""
    start = trace.events.start[rows]
    end = start + trace.events.duration[rows]
    leaves_first_lane = _crosses_a_step(start, end, trace.kinds[rows] == Kind.STEP)
    stacks: list[list[tuple[int, int]]] = [[]]
    lanes, parents = [], []
    for row, begin, finish, lowest in zip(
        rows.tolist(), start.tolist(), end.tolist(), leaves_first_lane.tolist(), strict=True
    ):
        for lane in range(max(lowest, len(stacks) - _MAX_LANES_TRIED), len(stacks)):
            stack = stacks[lane]
            while stack and stack[-1][0] <= begin:
                stack.pop()
            if not stack or finish <= stack[-1][0]:
                break
        else:
            lane, stack = len(stacks), []
            stacks.append(stack)
        lanes.append(first_lane + lane)
        parents.append(stack[-1][1] if stack else -1)
        stack.append((finish, row))
    layout.lane[rows], layout.parent[rows] = lanes, parents
    return len(stacks)


def _crosses_a_step(start: Ints, end: Ints, is_step: Mask) -> Mask:
    """Mark the spans that cross a step's edge. Steps keep the first lane, so these must move."""
    if not is_step.any():
        return is_step
    step_start, step_end = start[is_step], end[is_step]

    def crosses(time: Ints) -> Mask:
        step = np.maximum(np.searchsorted(step_start, time, "left") - 1, 0)
        inside = (step_start[step] < time) & (time < step_end[step])
        result: Mask = inside & ((start < step_start[step]) | (end > step_end[step]))
        return result

    return (crosses(start) | crosses(end)) & ~is_step


def _move_flows(trace: Trace, layout: Layout) -> None:
    events = trace.events

    def places(rows: Ints) -> Iterator[tuple[int, int]]:
        return zip(events.track[rows].tolist(), events.start[rows].tolist(), strict=True)

    moved = np.flatnonzero((layout.lane > 0) & (trace.kinds != Kind.PYTHON))
    if len(moved):
        lane_at = dict(zip(places(moved), layout.lane[moved].tolist(), strict=True))
        flows = np.flatnonzero(np.isin(events.phase, FLOWS))
        layout.lane[flows] = [lane_at.get(place, 0) for place in places(flows)]
