"""Sorts the host's calls by how they hold a device up: waits, copies, allocations and start-up."""

from __future__ import annotations

import re

import numpy as np

from profd.trace._analysis.calls import Calls, matching
from profd.trace._analysis.device import kernels
from profd.trace._analysis.device.launches import calls_around
from profd.trace._analysis.device.time import LONG_NS, DeviceTime
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.operators import usually_slow
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._analysis.thresholds import LARGE_OPERATOR_NS, LONG_GAP_NS, MIN_STEPS
from profd.trace._model import Mask

GRAPH_LAUNCH = re.compile(r"GraphLaunch")
_ALLOCATOR = re.compile(r"(Malloc|Free|HostAlloc|MemAlloc|Host(Unr|R)egister|Mem(Create|Map))")
_ATEN = re.compile(r"aten::")
_READS = re.compile(r"aten::(_local_scalar_dense|nonzero|equal|masked_select|_?unique\w*)$")
_SHORTEST_READ_NS = 4_000
"""A read from the host's own memory takes less."""
_DRAINED_NS = 500_000
_CPU_OPERATOR_NS = 100_000
_MIN_ALLOCATIONS = 4
_MAX_INNER_CALLS = 30


def waiting_operators(rank: RankTime, operators: Calls) -> Calls:
    """With no runtime calls in the trace: those that read from the device, or see it drain."""
    if not rank.by_events:
        return operators.take(slice(0))
    end = operators.start + operators.duration
    reads = matching(rank.callees, operators, _READS) & (operators.duration >= _SHORTEST_READ_NS)
    busy, idle = (each.within(operators.start, end) for each in rank.by_events)
    soon_idle = idle + rank.by_events.idle.within(end, end + _DRAINED_NS) > 0
    drains = (np.minimum(operators.self_time, busy) >= _DRAINED_NS) & soon_idle
    return operators.take(reads | drains)


class RuntimeCalls:
    def __init__(self, rank: RankTime, device: DeviceTime) -> None:
        self._rank, self._device = rank, device
        self._host = host = rank.host.take(rank.on_training_threads)
        launched = np.zeros(len(rank.calls), np.int64)
        found = device.launches.found
        np.maximum.at(launched, device.launches.call[found], device.calls.duration[found])
        order = np.argsort(rank.calls.row)
        launched = launched[order[np.searchsorted(rank.calls.row, host.row, sorter=order)]]
        idle = device.idle.within(host.start, host.start + host.duration)

        blocking = host.having(Role.SYNC)
        copies = blocking & (launched >= np.maximum(LARGE_OPERATOR_NS, idle // 10))
        self.copies, self.syncs = host.take(copies), host.take(blocking & ~copies)
        runtime = host.having(Role.RUNTIME)
        allocates = runtime & matching(rank.callees, host, _ALLOCATOR)
        slow = runtime & (np.minimum(host.self_time, idle) >= LONG_NS)
        first_use = self._one_off(slow & ~allocates & ~matching(rank.callees, host, GRAPH_LAUNCH))
        steady = self._is_steady(host.take(allocates), cold=bool(first_use.any()))
        self.allocations = host.take(allocates & steady)
        self.start_up = host.take(first_use | (slow & allocates & (not steady)))
        self.full_queue = host.take(runtime & (host.duration - 2 * idle >= LARGE_OPERATOR_NS))
        """Launches that waited for room while the device worked."""
        self.cpu_operators = host.take(self._cpu_operators())

        unanswered = device.idle & self.syncs.time()
        self.unseen = (device.idle - rank.starved - device.between_kernels) | unanswered.take(
            unanswered.lengths >= LONG_NS
        )
        """When the device ran nothing that was recorded, though it had been given work."""

    def between_reads(self) -> Intervals:
        """Short gaps from one copy to the host until the next, as in a loop over `.item()`."""
        device = self._device
        reads, idle = device.calls.take(device.named(kernels.TO_HOST)), device.idle
        between = np.isin(idle.start, reads.start + reads.duration) & np.isin(idle.end, reads.start)
        return idle.take(between & (idle.lengths < LONG_GAP_NS))

    def _one_off(self, slow: Mask) -> Mask:
        """A runtime's first call makes a context, and a kernel's first launch loads it."""
        host, steps = self._host, self._rank.steps
        found = slow.copy()
        for callee in np.unique(host.callee[slow]).tolist():
            own = host.callee == callee
            count = int((own & slow).sum())
            hit = len(np.unique(steps.holding(host.start[own & slow])))
            if hit >= max(2, len(steps.start) / 3) or count > max(MIN_STEPS, own.sum() / 4):
                found &= ~own
        return found

    def _is_steady(self, allocations: Calls, cold: bool) -> bool:
        """Whether they go on, as they do not once the caching allocator holds enough memory."""
        steps = self._rank.steps
        if len(steps.start) >= MIN_STEPS:
            later = np.unique(steps.holding(allocations.start))
            return bool((later > 0).sum() >= max(2, len(steps.start) / 5))
        middle = steps.start[0] // 2 + steps.end[-1] // 2
        late = int((allocations.start >= middle).sum())
        return not cold and late > 0 and len(allocations) >= _MIN_ALLOCATIONS

    def _cpu_operators(self) -> Mask:
        """Slow operators that call nothing of the device's."""
        rank, host = self._rank, self._host
        at = np.flatnonzero(host.having(Role.OPERATOR) & matching(rank.callees, host, _ATEN))
        operators, runtime = host.take(at), host.take(host.having(Role.RUNTIME, Role.SYNC))
        slow = np.append(operators.self_time >= _CPU_OPERATOR_NS, False)
        slow[calls_around(operators, runtime.track, runtime.start)] = False
        # One that makes hundreds of views is slow from their number, and not from arithmetic.
        ends = np.searchsorted(operators.start, operators.start + operators.duration)
        slow[:-1] &= ends - np.arange(len(operators)) <= _MAX_INNER_CALLS
        found = np.zeros(len(host), np.bool_)
        found[at] = usually_slow(rank, operators, slow[:-1])
        return found
