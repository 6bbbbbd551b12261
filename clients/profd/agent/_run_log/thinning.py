"""Keeps the run log small, however long the run, without favouring any part of it."""

from __future__ import annotations

from bisect import bisect
from heapq import nlargest
from itertools import pairwise
from operator import attrgetter

from profd.agent._shared.samples import Edge, Seen, long_step_ns

MAX_SAMPLES, MAX_EDGES = 2400, 1200
_RECENT_SAMPLES, _RECENT_EDGES = 600, 400
"""These stay as they are: they explain incidents, and a running daemon reads them in time."""
_LONG_STEPS_KEPT = 150
_SAMPLES_OF_LONG_STEP = 3
_OTHER_SAMPLES, _OTHER_EDGES = 800, 100


def thin(samples: list[Seen], edges: list[Edge]) -> tuple[list[Seen], list[Edge]]:
    """The longest steps keep their edges and a few samples. The rest is kept at even times."""
    # A long step that kept its edges but lost its samples would pass for a stall.
    since = samples[-_RECENT_SAMPLES].time if len(samples) > _RECENT_SAMPLES else 0
    at = max(len(edges) - _RECENT_EDGES, bisect(edges, since, key=attrgetter("time")))
    at = min(at, len(edges) - 1)  # the agent goes on from the last
    older, recent = edges[:at], edges[at:]
    long = {
        a.step: b.time - a.time
        for a, b in pairwise(edges)
        if b.step == a.step + 1 and b.time - a.time > long_step_ns(b.typical)
    }
    kept = set(nlargest(_LONG_STEPS_KEPT, long, key=long.__getitem__))
    grid = _grid(edges[-1].time if edges else 0, _OTHER_EDGES)
    older = older[:1] + [
        edge
        for before, edge in pairwise(older)
        if {edge.step, edge.step - 1} & kept or edge.time // grid != before.time // grid
    ]
    grid = _grid(samples[-1].time if samples else 0, _OTHER_SAMPLES)
    thinned = samples[:-_RECENT_SAMPLES][:1]
    for seen in samples[1:-_RECENT_SAMPLES]:
        last, spacing = thinned[-1], grid
        if seen.step in kept:
            spacing = min(grid, long[seen.step] // _SAMPLES_OF_LONG_STEP)
        is_first = seen.step in kept and seen.step != last.step
        if is_first or seen.time // spacing != last.time // spacing:
            thinned.append(seen)
    thinned += samples[-_RECENT_SAMPLES:]
    noted = [s._replace(step_ns=long[s.step]) if s.step in long else s for s in thinned]
    return noted, older + recent


def _grid(length: int, most: int) -> int:
    """A power of two, so that each coarser grid keeps a part of what the last one kept."""
    return 1 << (length // most).bit_length()
