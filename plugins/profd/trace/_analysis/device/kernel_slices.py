"""Fills the account with a device's own time. A kernel is a slice of the line that launched it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profd.trace._analysis.device.time import DeviceTime
from profd.trace._analysis.operators import MOVES_MEMORY
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import ON_DEVICE, Role
from profd.trace._analysis.slices import Slice, State
from profd.trace._model import Ints

_MAX_SLICES = 3000
_STATES = {Role.KERNEL: State.ARITHMETIC, Role.COMM_KERNEL: State.RANK, Role.COPY: State.MEMORY}


def kernel_slices(rank: RankTime, device: DeviceTime) -> Iterator[Slice]:
    """They have no stacks yet."""
    steps, launches = len(rank.lengths), device.launches
    for role in ON_DEVICE:
        chosen, times = _thinned(device.own_time * (device.calls.role == role))
        launched = launches.start[chosen]
        step = np.maximum(np.searchsorted(rank.steps.start, launched, "right") - 1, 0).tolist()
        phases = rank.phases_at(launched)
        for n, (at, time) in enumerate(zip(chosen.tolist(), (times / steps).tolist(), strict=True)):
            operator = device.operator[at]
            name = rank.callees[device.operators.callee[operator]].name if operator >= 0 else ""
            state = _STATES[role]
            if state is State.ARITHMETIC and MOVES_MEMORY.match(name):
                state = State.MEMORY
            phase = phases[n] if launches.found[at] else ""
            yield Slice(int(launched[n]), step[n], time, time, state, (), "", phase, name, at)


def _thinned(times: Ints) -> tuple[Ints, np.ndarray]:
    """Some of the calls, and the time that each stands for. Each long call is among them."""
    if np.count_nonzero(times) <= _MAX_SLICES:
        return np.flatnonzero(times), times[times > 0]
    each = times.sum() / _MAX_SLICES
    marks = (np.arange(_MAX_SLICES) + np.random.default_rng(0).random(_MAX_SLICES)) * each
    chosen, counts = np.unique(np.searchsorted(np.cumsum(times), marks), return_counts=True)
    return chosen, counts * each
