"""Assigns each moment of the training thread to one phase."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from profd._diagnosis import libraries
from profd._diagnosis.libraries import shows
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.intervals import EMPTY, Intervals
from profd.trace._analysis.roles import WORK, Role
from profd.trace._analysis.thresholds import LONG_GAP_NS, MIN_STEPS, STALL_NS
from profd.trace._model import Ints, Mask, Sample
from profd.trace._queries import sample_times

_LIKELY_STALL_NS = 10_000_000
# Code that runs in one step of twenty still counts as recurring.
_RECURRING_SHARE = 0.05
TRAINING_PHASES = ("forward_ms", "backward_ms", "optimizer_ms")


class StepBounds(NamedTuple):
    """The start and end of each step of one rank."""

    start: Ints
    end: Ints

    def holding(self, times: Ints) -> Ints:
        """The index of the step that holds each time, or -1."""
        index = np.searchsorted(self.start, times, "right") - 1
        return np.where(times < self.end[index], index, -1)


class Breakdown(NamedTuple):
    phases: dict[str, Intervals]
    """By the field names of `Phases`."""
    stalls: Intervals
    """The gaps between operators that are long and recur, which the job's own code causes."""
    random_gaps: Intervals
    """Long gaps that do not recur, as when the thread loses its core or the GIL."""


def split_into_phases(
    calls: Calls,
    on_training_threads: Mask,
    steps: StepBounds,
    recorded: StepBounds,
    device_comm: Intervals,
    samples: Sequence[Sample],
) -> Breakdown:
    """Split the steps into phases. Only the `recorded` ones have their operators."""

    def time(*roles: Role) -> Intervals:
        return calls.time(calls.having(*roles) & on_training_threads)

    window = Intervals.of(*steps)
    is_work = calls.having(*WORK) & on_training_threads
    work, backward = calls.time(is_work), time(Role.BACKWARD)
    optimizer = _after_closures(calls, calls.having(Role.OPTIMIZER) & on_training_threads, backward)
    # A collection holds the GIL, whichever thread runs it.
    gc = calls.time(calls.having(Role.GC))
    sync, fetching = time(Role.SYNC), time(Role.LOADER, Role.DATA)
    # The host waits for a collective when it has nothing else to run.
    waiting = calls.time(calls.having(Role.COLLECTIVE)) - work - fetching - optimizer
    waiting |= _waits_inside_backward(calls, on_training_threads)
    communication = waiting | time(Role.COMM_CALL) | (sync & device_comm)

    gaps = window - (work | (gc | communication | fetching | optimizer))
    with_operators = Intervals.of(*recorded)
    gaps = Intervals.joined(gaps & with_operators, gaps - with_operators)
    long, known = gaps.lengths >= LONG_GAP_NS, with_operators.find(gaps.start) >= 0
    stalled = _recurs(gaps, long & known, calls, is_work, recorded) & known
    # torch has no span for starting a loader's workers, and none for the loader at all if the user
    # scope is not recorded. Stack samples show that time instead.
    loading = _mostly_loading(gaps, samples)
    fetching |= gaps.take((stalled | (long & ~known)) & loading)
    stalls = gaps.take(stalled & ~loading) if work else EMPTY

    passes, updates, afterwards = _backward_ranges(steps, work, backward, optimizer)
    # Where two of these overlap, the earlier one gets the time.
    claims = {
        "gc_ms": gc,
        "communication_ms": communication,
        "input_ms": fetching,
        "device_wait_ms": sync,
        "optimizer_ms": optimizer | (updates - stalls),
        "backward_ms": backward | (passes - stalls),
        "forward_ms": _first_to_last(work - fetching - optimizer, steps) - afterwards - stalls,
    }
    phases, rest = {}, window
    for name, claim in claims.items():
        phases[name], rest = rest & claim, rest - claim
    return Breakdown({**phases, "other_ms": rest}, stalls, gaps.take(long & known & ~stalled))


def _waits_inside_backward(calls: Calls, on_training_threads: Mask) -> Intervals:
    """FSDP's hooks call a collective from inside an autograd node, and wait for it there."""
    called = calls.time(calls.having(Role.COMM_CALL) & on_training_threads)
    if not called:
        return EMPTY
    running = calls.time(calls.having(Role.OPERATOR) & on_training_threads) | called
    idle = calls.time(calls.having(Role.COLLECTIVE)) - running
    previous = called.end[np.maximum(np.searchsorted(called.end, idle.start, "right") - 1, 0)]
    follows_call = (idle.start >= previous) & (idle.start - previous < LONG_GAP_NS)
    inside = calls.time(calls.having(Role.BACKWARD) & on_training_threads)
    return idle.take(follows_call & (idle.lengths >= LONG_GAP_NS)) & inside


def _after_closures(calls: Calls, chosen: Mask, backward: Intervals) -> Intervals:
    """The optimizer's own time. Lightning and LBFGS run forward and backward in `step` first."""
    start = calls.start[chosen]
    end = start + calls.duration[chosen]
    if backward:
        last = np.searchsorted(backward.end, end, "right") - 1
        start = np.where((last >= 0) & (backward.start[last] >= start), backward.end[last], start)
    return Intervals.of(start, end)


def _mostly_loading(gaps: Intervals, samples: Sequence[Sample]) -> Mask:
    """Mark the gaps with most samples in a loader. One is not enough: any gap may end in there."""
    gap = gaps.find(sample_times(samples))
    votes = np.array([1 if shows(s.stack, libraries.DATA) else -1 for s in samples], np.int64)
    return np.bincount(gap[gap >= 0], votes[gap >= 0], len(gaps)) > 0


def _recurs(gaps: Intervals, long: Mask, calls: Calls, is_work: Mask, steps: StepBounds) -> Mask:
    """Mark the gaps that recur at one place, which a busy machine's random delays do not."""
    callee = calls.callee[is_work].astype(np.int64)
    if not long.any() or not len(callee):
        return long
    # A gap's place is the pair of operators around it. Steps repeat, so the window's first operator
    # counts as following its last.
    places = np.roll(callee, 1) << 32 | callee
    at = np.searchsorted(calls.start[is_work], gaps.end[long]) % len(callee)
    long_places, long_place, times_long = np.unique(
        places[at], return_inverse=True, return_counts=True
    )
    index = np.minimum(np.searchsorted(long_places, places), len(long_places) - 1)
    times_seen = np.bincount(index[long_places[index] == places], minlength=len(long_places))
    count = len(steps.start)
    often = times_long >= np.maximum(_RECURRING_SHARE * times_seen, 2 if count >= MIN_STEPS else 1)
    result: Mask = gaps.lengths >= STALL_NS
    result[long] |= often[long_place]
    # A deep model has the same pair many times in a step, so a position in the step counts too.
    if count > 1:
        starts, step = calls.start[is_work], steps.holding(gaps.end[long] - 1)
        position = (
            np.searchsorted(starts, gaps.end[long]) - np.searchsorted(starts, steps.start)[step]
        )
        _, position, times = np.unique(position, return_inverse=True, return_counts=True)
        result[long] |= 2 * times[position] > count
    else:
        very_long = gaps.lengths[long] >= _LIKELY_STALL_NS
        result[long] |= very_long & (np.bincount(long_place, very_long)[long_place] >= MIN_STEPS)
    return result


def _first_to_last(time: Intervals, steps: StepBounds) -> Intervals:
    """In each step, from the first moment of `time` to the last."""
    start, end, found = _edges_by_step(time, steps)
    return Intervals.of(start[found], end[found])


def _edges_by_step(time: Intervals, steps: StepBounds) -> tuple[Ints, Ints, Mask]:
    """For each step: the first and last moment of `time` in it, and whether there is any."""
    if not time:
        return steps.end, steps.end, np.zeros(len(steps.end), np.bool_)
    first = np.searchsorted(time.end, steps.start, "right")
    last = np.searchsorted(time.start, steps.end, "left") - 1
    start = np.maximum(time.start[np.minimum(first, len(time) - 1)], steps.start)
    return start, np.minimum(time.end[last], steps.end), first <= last


def _backward_ranges(
    steps: StepBounds, work: Intervals, backward: Intervals, optimizer: Intervals
) -> tuple[Intervals, Intervals, Intervals]:
    """Three sets of time around backward passes.

    They are: the gaps between the nodes of one pass; from a step's last node to the end of its
    optimizer update; and from that node to the end of the step.
    """
    # Two autograd nodes belong to one pass unless an operator ran between them.
    start, end = backward.end[:-1], backward.start[1:]
    joined = work.within(start, end) == 0
    _, last_node, trained = _edges_by_step(backward, steps)
    _, last_update, updated = _edges_by_step(optimizer, steps)
    updated &= trained
    return (
        Intervals.of(start[joined], end[joined]),
        Intervals.of(last_node[updated], last_update[updated]),
        Intervals.of(last_node[trained], steps.end[trained]),
    )
