"""What stack samples alone say of a process: its busiest thread, and the phases of its time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from profd._diagnosis import libraries, places
from profd._diagnosis.libraries import shows
from profd._diagnosis.states import phase_of
from profd.model.summary import PHASE_TITLES
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.phases import TRAINING_PHASES
from profd.trace._model import Sample
from profd.trace._queries import sample_times


def phases_of(samples: Sequence[Sample], interval: int) -> dict[str, Intervals]:
    """Each of one thread's samples stands for the time until the next."""
    start = sample_times(samples)
    end = np.append(start[1:], start[-1:] + interval)
    phases = np.array([phase_of(sample.stack) for sample in samples], str)
    return {name: Intervals.of(start[phases == name], end[phases == name]) for name in PHASE_TITLES}


def busiest_thread(samples: Sequence[Sample], main: int) -> int:
    """Its track. Of equally busy ones it is `main`, and -1 if there are no samples."""
    by_track = defaultdict(list)
    for sample in samples:
        by_track[sample.track].append(sample)
    return max(by_track, key=lambda track: (activity(by_track[track]), track == main), default=-1)


def activity(samples: Sequence[Sample]) -> tuple[int, int, int]:
    """How many of a thread's samples train, do not wait, and differ from the one before."""
    stacks = [sample.stack for sample in samples]
    waits = (places.is_waiting(s) or shows(s[-1:], libraries.WAITS_FOR_PROCESS) for s in stacks)
    return (
        sum(phase_of(stack) in TRAINING_PHASES for stack in stacks),
        len(stacks) - sum(waits),
        sum(before != after for before, after in pairwise(stacks)),
    )
