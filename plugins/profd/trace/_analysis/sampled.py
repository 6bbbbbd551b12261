"""What stack samples alone say of a process: its busiest thread, and the phases of its time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from profd.model.summary import PHASE_TITLES
from profd.trace._analysis import places
from profd.trace._analysis.call_sites import sample_times
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.phases import TRAINING_PHASES
from profd.trace._analysis.slices import Stack
from profd.trace._model import Sample

_PHASE_BY_FILE = re.compile(
    r"/torch/(?:(?P<input_ms>utils/data/)|(?P<optimizer_ms>optim/)"
    r"|(?P<backward_ms>autograd/(?:__init__|graph)\.py)"
    r"|(?P<forward_ms>nn/|_dynamo/|_inductor/|_functorch/))"
)
_COLLECTIVES_FILE = "/torch/distributed/distributed_c10d.py"
_WAITS_FOR_PROCESS = re.compile(r"/(subprocess|connection|popen_fork)\.py$")


@lru_cache(maxsize=4096)
def phase_of(stack: Stack) -> str:
    """The field of `Phases` that a sample counts for, by the torch files on its stack.

    A framework may run a whole step as its optimizer's closure, so the optimizer is tried last.
    """
    if any(frame.file.endswith(_COLLECTIVES_FILE) for frame in stack):
        return "communication_ms"
    matches = (_PHASE_BY_FILE.search(frame.file) for frame in stack)
    phases = [match.lastgroup or "" for match in matches if match]
    # A loader's transforms are modules too, and backward may run a forward again.
    outer = [phase for phase in phases if phase in ("input_ms", "backward_ms")]
    if "optimizer_ms" in phases and not any("/torch/nn/" in frame.file for frame in stack):
        outer.append("optimizer_ms")
    return (outer or phases[-1:] or ["other_ms"])[0]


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
    waits = (places.is_waiting(s) or places.has_file(s[-1:], _WAITS_FOR_PROCESS) for s in stacks)
    return (
        sum(phase_of(stack) in TRAINING_PHASES for stack in stacks),
        len(stacks) - sum(waits),
        sum(before != after for before, after in pairwise(stacks)),
    )
