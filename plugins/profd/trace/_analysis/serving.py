"""Tells when a server was only waiting for requests, and what its threads did otherwise.

Its time between operators is mostly idle, and each request may have a thread of its own. So the
stacks of all threads are read together, as the sampler took them in one round.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np

from profd._diagnosis import libraries, places
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.slices import Stack
from profd.trace._model import Sample
from profd.trace._queries import sample_times

_SAME_ROUND = 0.4
_MIN_IDLE_SHARE = 0.05

Stated = tuple[Sample, str]
"""A sample, and its thread's state."""


class Serving:
    def __init__(self, samples: Sequence[Stated], operator_tracks: Collection[int]) -> None:
        """`samples` are those of one process, and each has a stack."""
        samples = sorted(samples, key=lambda pair: pair[0].time)
        by_track = defaultdict(list)
        for sample, _ in samples:
            by_track[sample.track].append(sample.time)
        longest = max(by_track.values(), key=len, default=[])
        self.spacing = float(np.median(np.diff(longest))) if longest[1:] else 0.0
        """The usual nanoseconds from one round to the next."""
        serves, is_idle = cache(_serves), places.is_idle
        # Any other thread, such as a monitor that sleeps, says nothing of the requests.
        tracks = {*operator_tracks, *(s.track for s, _ in samples if serves(s.stack))}
        self._listens = any(is_idle(s.stack) and serves(s.stack) for s, _ in samples)
        self.working: list[Stated] = []
        self.idle: list[Stated] = []
        """One sample of each round in which no thread had work."""
        times = sample_times([sample for sample, _ in samples])
        starts = np.flatnonzero(np.diff(times) > _SAME_ROUND * self.spacing) + 1
        for part in np.split(np.arange(len(samples)), starts):
            own = [samples[at] for at in part.tolist() if samples[at][0].track in tracks]
            idle = [pair for pair in own if is_idle(pair[0].stack)]
            busy = [pair for pair in own if not is_idle(pair[0].stack)]
            active = [p for p in busy if _is_active(p[0].stack)]
            if active or not idle:
                self.working += active or busy[:1]
            else:
                self.idle.append(idle[0])
        self.idle_share = len(self.idle) / (len(starts) + 1)

    def __bool__(self) -> bool:
        """Whether the process waits for work at all."""
        return self._listens or (len(self.idle) > 1 and self.idle_share >= _MIN_IDLE_SHARE)

    def idle_gaps(self, gaps: Intervals) -> Intervals:
        """A gap that no sample fell in is taken to be like the others of about its length."""
        votes = np.zeros(len(gaps))
        for vote, pairs in ((1, self.idle), (-1, self.working)):
            gap = gaps.find(sample_times([sample for sample, _ in pairs]))
            votes += vote * np.bincount(gap[gap >= 0], minlength=len(gaps))
        size = np.log2(np.maximum(gaps.lengths, 1)).astype(np.int64)
        alike = np.bincount(size, np.sign(votes))[size]
        return gaps.take(np.where(votes != 0, votes, alike) > 0)


def _serves(stack: Stack) -> bool:
    return places.calls_module(stack) or libraries.shows(stack, libraries.SERVER)


def _is_active(stack: Stack) -> bool:
    return libraries.shows(stack, libraries.DATA) or not places.is_waiting(stack)
