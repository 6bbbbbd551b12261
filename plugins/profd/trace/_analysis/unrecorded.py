"""Completes the slices of steps for which the flight recorder kept no operators.

Their samples have a stack and a thread's state, but cannot tell an operator from the Python around
it. Steps repeat, so each takes that from a slice of a recorded step at the same line, or else in
the same phase.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import accumulate
from random import Random

from profd._diagnosis import places
from profd._diagnosis.places import Places
from profd.trace._analysis.host_slices import only_called_backward
from profd.trace._analysis.slices import WORKING, Slice, State
from profd.trace._model import Mask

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
