"""Finds the job's own code that ran during some time, from stack samples or Python spans."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from profd.trace._analysis.intervals import Intervals
from profd.trace._model import Frame, Ints, Sample, Trace, printable
from profd.trace._nesting import enclosing

_PYTHON_SPAN = re.compile(r"(.+)\(([0-9]{1,9})\): (.+)", re.DOTALL)
_PROBES = 200


class Site(NamedTuple):
    """A function, at the line where it was sampled most, with each sample's time and weight."""

    frame: Frame
    times: Ints
    weights: NDArray[np.float64]

    @property
    def total(self) -> float:
        return float(self.weights.sum())


def sample_times(samples: Sequence[Sample]) -> Ints:
    return np.array([sample.time for sample in samples], np.int64)


def by_time(samples: Sequence[Sample], during: Intervals, sparse: bool = False) -> list[Site]:
    """The sites in `during`, longest first, weighted in nanoseconds.

    The samples in one interval share that interval's length, which is known exactly. Counting
    samples would mislead, since they land only where a thread releases the GIL. If they are
    `sparse`, an interval that is shorter than their spacing stands also for those that they missed.
    """
    times = sample_times(samples)
    index = during.find(times)
    inside = np.flatnonzero(index >= 0)
    index = index[inside]
    gaps = np.diff(np.sort(times)).astype(float)
    spacing = sparse * (float(np.median(gaps)) if len(gaps) else during.total)
    weights = np.maximum(during.lengths[index], spacing) / np.bincount(index)[index]
    weights *= min(during.total / max(weights.sum(), 1), 1)
    return _sites([samples[at] for at in inside.tolist()], weights.tolist())


def by_count(samples: Sequence[Sample], interval: int) -> list[Site]:
    """The sites of these samples, most frequent first. Each sample stands for one interval."""
    return _sites(samples, [float(interval)] * len(samples))


def from_python_spans(trace: Trace, rows: Ints, during: Intervals) -> list[Site]:
    """The sites in `during`, from one thread's Python spans, probed at even distances in time."""
    if not len(rows) or not during:
        return []
    events = trace.events
    times = during.spread(_PROBES)
    start, duration = events.start[rows], events.duration[rows]
    probes = []
    for probe, spans in enclosing(start, start + duration, times).items():
        spans.sort(key=lambda span: -duration[span])
        frames = (parse_frame(trace.names[events.name[rows[span]]]) for span in spans)
        stack = tuple(filter(None, frames))
        probes.append(Sample(int(events.track[rows[0]]), int(times[probe]), stack))
    return _sites(probes, [during.total / _PROBES] * len(probes))


def _sites(samples: Sequence[Sample], weights: Sequence[float]) -> list[Site]:
    seen: dict[tuple[str, str], list[tuple[int, int, float]]] = defaultdict(list)
    for sample, weight in zip(samples, weights, strict=True):
        if frame := sample.site:
            seen[frame.function, frame.file].append((frame.line, sample.time, weight))
    sites = []
    for (function, file), hits in seen.items():
        lines, times, shares = zip(*hits, strict=True)
        frame = Frame(printable(function), printable(file), Counter(lines).most_common(1)[0][0])
        sites.append(Site(frame, np.array(times, np.int64), np.array(shares, np.float64)))
    return sorted(sites, key=lambda site: -site.total)


def parse_frame(name: str) -> Frame | None:
    match = _PYTHON_SPAN.fullmatch(name)
    return Frame(match[3], match[1], int(match[2])) if match else None
