"""Fits the times taken in Python to Kineto's: the boundaries of steps, and the edges of spans."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from profd.trace._model import Events, Ints, Mask
from profd.trace._nesting import enclosing
from profd.trace._queries import rows_by
from profd.trace._readers import limits
from profd.trace._readers.capture.spans import StepLine

# How far Kineto's clock and the wall clock may disagree.
SKEW_NS = 10_000


def fit_steps(steps: Sequence[StepLine], start: Ints, end: Ints, has_hook: Mask) -> list[StepLine]:
    """Move step boundaries out of the training thread's spans, so that steps hold whole operators.

    A boundary just after a span's start is put down to clock skew, and moves back to that start.
    `has_hook` marks the exceptions: spans inside which the agent's step hook is known to run.
    """
    times = sorted({time for step in steps for time in (step.start, step.end)})
    around = enclosing(start, end, np.array(times, np.int64), limits.NESTING_DEPTH)
    # The last boundary has no next one to limit its move, so it may move by one step's length at
    # most: a span that lasts longer is not part of the last step.
    longest = max((step.end - step.start for step in steps), default=0)
    moved: dict[int, int] = {}
    previous = 0
    for index, time in enumerate(times):
        limit = times[index + 1] if index + 1 < len(times) else time + longest
        ends, starts = [], []
        for span in around.get(index, ()):
            if start[span] < previous:
                continue
            if time - start[span] <= SKEW_NS and not has_hook[span]:
                starts.append(int(start[span]))
            elif end[span] < limit or (has_hook[span] and index + 1 == len(times)):
                ends.append(int(end[span]))
        moved[time] = previous = max(ends) if ends else min(starts, default=time)
    fitted = (replace(step, start=moved[step.start], end=moved[step.end]) for step in steps)
    return sorted(fitted, key=lambda step: step.start)


def snap_edges(timed: Events, recorded: Events) -> None:
    """Move the edges of spans `timed` in Python that cross `recorded` ones only by clock skew."""
    recorded_on = rows_by(recorded.track)
    for track, rows in rows_by(timed.track).items():
        if (others := recorded_on.get(track)) is None:
            continue
        start, other_start = timed.start[rows], recorded.start[others]
        other_end = other_start + recorded.duration[others]
        edges = np.concatenate((start, start + timed.duration[rows]))
        around = enclosing(other_start, other_end, edges, limits.NESTING_DEPTH)
        for index, row in enumerate(rows.tolist()):
            span = int(edges[index]), int(edges[index + len(rows)])
            crossed = set(around.get(index, ())) ^ set(around.get(index + len(rows), ()))
            neighbours = [(int(other_start[k]), int(other_end[k])) for k in crossed]
            for neighbour in sorted(neighbours, key=lambda other: other[1] - other[0]):
                span = _uncross(span, neighbour)
            timed.start[row], timed.duration[row] = span[0], span[1] - span[0]


def _uncross(span: tuple[int, int], other: tuple[int, int]) -> tuple[int, int]:
    """Move one edge of `span`, by at most the skew, to put it beside, around or inside `other`."""
    (start, end), (other_start, other_end) = span, other
    if other_start < start < other_end < end:
        choices = [(other_end, end), (other_start, end), (start, other_end)]
    elif start < other_start < end < other_end:
        choices = [(start, other_start), (start, other_end), (other_start, end)]
    else:
        return span
    change, best = min((abs(a - start) + abs(b - end), (a, b)) for a, b in choices)
    return best if change <= SKEW_NS else span
