"""Joins a thread's stack samples into runs: stretches of time in which it kept to one place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from profd._diagnosis.frames import function_label, parse_frame
from profd._diagnosis.places import Places, is_own
from profd.trace import Sample, Trace
from profd.trace._analysis.slices import Stack
from profd.trace._model import Ints
from profd.trace._queries import sample_times

_MAX_GAP_INTERVALS = 4


class SampledThread:
    def __init__(self, samples: list[Sample], edges: Sequence[int], are_spans: bool) -> None:
        """`edges` are the times at which the rank's steps begin and end."""
        samples = sorted(samples, key=lambda sample: sample.time)
        self.are_spans = are_spans
        """Whether the trace has the runs as spans already, as for a rank that was only sampled."""
        self.times = sample_times(samples)
        self.places = Places([sample.stack for sample in samples])
        numbers: dict[Stack, int] = {}
        self.stack = np.array([numbers.setdefault(s.stack, len(numbers)) for s in samples])
        """Each sample's index into `stacks`."""
        self.stacks = list(numbers)
        self.functions = [function_label(self.places.chain(stack)[-1]) for stack in self.stacks]
        frames = {frame for stack in self.stacks for frame in stack}
        self.own_functions = {function_label(frame) for frame in frames if is_own(frame)}
        # Nothing is known of the time across a long gap, and a call seldom spans two steps.
        gaps = np.diff(self.times)
        self._breaks = np.diff(np.searchsorted(np.sort(edges), self.times)) > 0
        self._breaks |= np.diff([sample.track for sample in samples]) != 0
        if not self._breaks.all():
            self._breaks |= gaps > _MAX_GAP_INTERVALS * np.median(gaps[~self._breaks])

    def runs(self, keys: np.ndarray) -> tuple[Ints, Ints]:
        """The first and the last sample of each run of one key. Each of `stacks` has a key."""
        key = keys[self.stack]
        last = np.flatnonzero(np.append(self._breaks | (key[1:] != key[:-1]), True))
        return np.append(0, last[:-1] + 1), last

    def bars(self, origin: int) -> Iterator[tuple[str, float, float]]:
        """The name, start and length of each run in one function."""
        first, last = self.runs(np.unique(self.functions, return_inverse=True)[1])
        starts, lengths = self.times[first] - origin, self.times[last] - self.times[first]
        names = (self.functions[at] for at in self.stack[first].tolist())
        return zip(names, (starts / 1e3).tolist(), (lengths / 1e3).tolist(), strict=True)


def is_own_call(name: str) -> bool:
    """Whether the name of a span is that of a Python call of the job's own code."""
    return bool((frame := parse_frame(name)) and is_own(frame))


def sampled_threads(trace: Trace, home: Ints) -> dict[int, SampledThread]:
    """By the track that they are drawn on, which `home` has for each track."""
    samples: dict[int, list[Sample]] = defaultdict(list)
    edges: dict[int, list[int]] = defaultdict(list)
    for sample in trace.samples:
        if sample.stack:
            samples[int(home[sample.track])].append(sample)
    for step in trace.steps:
        edges[step.rank] += (step.start, step.start + step.duration)
    found = {}
    for track, own in samples.items():
        rank = trace.tracks[track].rank
        found[track] = SampledThread(own, edges[rank], bool(trace.ranks[rank].sample_interval_ns))
    return found
