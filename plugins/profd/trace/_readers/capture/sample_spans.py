"""Turns stack samples into spans, so that a capture with only samples still has a timeline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from profd._diagnosis.frames import function_label
from profd.trace._model import Sample
from profd.trace._readers.builder import Row


def spans_from_samples(samples: Sequence[Sample], interval: int) -> Iterator[Row]:
    """One span for each run of samples in one function. A run may cover many calls."""
    ordered = sorted(samples, key=attrgetter("track", "time"))
    for track, own in groupby(ordered, attrgetter("track")):
        yield from sorted(_runs(track, list(own), interval), key=lambda r: (r.start, -r.duration))


def _runs(track: int, samples: list[Sample], interval: int) -> Iterator[Row]:
    names: list[str] = []
    starts: list[int] = []
    end = 0
    for sample in [*samples, Sample(track, samples[-1].time + interval, ())]:
        stack = [function_label(frame) for frame in sample.stack]
        kept = 0
        while sample.time <= end and kept < min(len(names), len(stack)):
            if names[kept] != stack[kept]:
                break
            kept += 1
        for name, start in zip(names[kept:], starts[kept:], strict=True):
            yield Row(name, "python_function", track, start, min(end, sample.time) - start, {})
        names, starts = stack, starts[:kept] + [sample.time] * (len(stack) - kept)
        end = sample.time + interval
