"""Completes the slices of steps for which the flight recorder kept no operators.

Their samples have a stack and a thread's state, but cannot tell an operator from the Python around
it. Steps repeat, so each takes that from a slice of a recorded step at the same line, or else in
the same phase.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, compress
from random import Random

import numpy as np

from profd._diagnosis import places
from profd._diagnosis.places import Places
from profd.trace._analysis.host_slices import only_called_backward
from profd.trace._analysis.intervals import EMPTY, Intervals
from profd.trace._analysis.phases import TRAINING_PHASES
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.slices import WORKING, Slice, State, times_of
from profd.trace._model import Ints, Mask

_KNOWN = (*WORKING, State.LAUNCHING)


def complete(slices: list[Slice], lines: Places, long: Mask, device_unseen: bool) -> None:
    """`long` marks the long steps, which may run a model that they do not train."""
    donors: dict[Hashable, list[Slice]] = defaultdict(list)
    unknown = [each for each in slices if each.state is State.RUNNING]
    for each in slices if unknown else ():
        if each.state in _KNOWN:
            for key in _keys(each, lines):
                donors[key].append(each)
        elif each.state is State.DEVICE and each.sampled_stack:
            donors[each.sampled_stack].append(each)
    weights = {key: list(accumulate(s.ns for s in own)) for key, own in donors.items()}
    chance = Random(0)
    for each in unknown:
        key = next((key for key in _keys(each, lines) if key in donors), None)
        if key is not None:
            [donor] = chance.choices(donors[key], cum_weights=weights[key])
            each.state, each.in_graph = donor.state, donor.in_graph
            if donor.state is State.DEVICE and not donor.exposed_ns and each.exposed_ns:
                each.state = State.BUSY  # the events have missed the kernels that it waits for
                continue
            if key == each.phase:
                each.in_graph &= each.phase == "backward_ms" or not long[each.step]
            else:
                each.operator, each.stack, each.phase = donor.operator, donor.stack, donor.phase
        if each.thread_state == "python" and each.state not in (State.CALLS, State.PYTHON):
            in_torch = each.phase != "other_ms" or places.package_of(each.stack[-1]) == "torch"
            each.state = State.RUNNING if in_torch else State.PYTHON
        if device_unseen and each.state is State.RUNNING:
            each.state = State.LAUNCHING
    _follow_backward(slices, unknown, chance)


def as_recorded(rank: RankTime, long: Mask, slices: Sequence[Slice]) -> Ints:
    """The slices' times. Where the device idles in an ordinary step with no operators, that of a
    recorded step stands in: the moment by which as much of that step's idle time has passed.
    """
    times, steps = times_of(slices), np.array([each.step for each in slices], np.int64)
    ordinary = ~long | rank.by_clock
    recorded = np.flatnonzero(rank.has_operators & ordinary)
    if not (rank.by_events and rank.by_events.idle and len(recorded)):
        return times
    idle, (start, end) = rank.by_events.idle, rank.steps
    per_step, twins = idle.within(start, end), recorded[steps % len(recorded)]
    passed = idle.within(start[steps], times) / np.maximum(per_step[steps], 1)
    moved = idle.reach(start[twins], (passed * per_step[twins]).astype(np.int64) + 1)
    moves = ~rank.has_operators[steps] & ordinary[steps] & (per_step[twins] > 0)
    return np.where(moves & (idle.find(times) >= 0), moved, times)


def complete_idle_time(
    rank: RankTime, long: Mask, slices: list[Slice], parts: dict[State, Intervals]
) -> None:
    """For those that `complete` has found no like of, as it cannot with few recorded steps."""
    unknown = [each for each in slices if each.state is State.RUNNING and each.exposed_ns]
    times = as_recorded(rank, long, unknown)
    for state in (State.CALLS, State.DEVICE):
        for each in compress(unknown, parts.get(state, EMPTY).find(times) >= 0):
            each.state = State.CALLS if each.thread_state == "python" else state
    for each in unknown:
        if each.state is State.RUNNING and each.phase in TRAINING_PHASES:
            each.state = State.CALLS


def _follow_backward(slices: list[Slice], completed: list[Slice], chance: Random) -> None:
    """With no graph to follow, backward is shared among the forward lines by their own time."""
    forward: dict[State, list[Slice]] = defaultdict(list)
    for each in slices:
        if each.in_graph and each.stack and each.phase != "backward_ms":
            forward[each.state].append(each)
    weights = {state: list(accumulate(s.ns for s in own)) for state, own in forward.items()}
    for each in completed:
        if only_called_backward(each.sampled_stack) and each.state in forward:
            [source] = chance.choices(forward[each.state], cum_weights=weights[each.state])
            each.stack, each.sure = source.stack, False


def _keys(each: Slice, lines: Places) -> Iterator[Hashable]:
    """The most telling first. Code outside torch is too varied to go by its phase."""
    if stack := each.sampled_stack:
        yield stack
        yield lines.chain(stack), places.calls_module(lines.below(stack))
    if each.phase != "other_ms":
        yield each.phase
