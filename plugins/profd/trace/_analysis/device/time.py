"""When a rank's device computes, communicates, copies or idles, and for which of its steps."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property

import numpy as np

from profd.trace._analysis.calls import Callee, Calls, matching
from profd.trace._analysis.device import kernels
from profd.trace._analysis.device.launches import Launches
from profd.trace._analysis.device.steps import begins_cycle, follow_device
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.phases import StepBounds
from profd.trace._analysis.roles import ON_DEVICE, Role
from profd.trace._model import Ints, Mask, Trace

LONG_NS = 1_000_000
"""Far more than a runtime needs to launch a kernel, or to notice that one has ended."""
_ASYNC = re.compile(r"Async")
_SHORT_CALL_NS = 50_000
_MAX_UNANSWERED_SHARE = 0.2


class DeviceTime:
    """When one rank's device worked. `exposed` is communication with no compute beside it."""

    def __init__(
        self,
        trace: Trace,
        callees: list[Callee],
        calls: Calls,
        host_steps: StepBounds,
        numbers: list[int],
    ) -> None:
        self._callees = callees
        self.calls = work = calls.take(calls.having(*ON_DEVICE))
        self.launches = launches = Launches(trace, calls, work)
        self.operators = calls.take(calls.having(Role.OPERATOR, Role.BACKWARD, Role.COMM_CALL))
        self.operator = launches.inside(self.operators)
        """For each of `calls`, the index of the one of `operators` that launched it, or -1."""
        self.calls = work = replace(work, role=self._roles())
        self.queues_only = self._copies_that_do_not_block(calls)
        """Marks the rank's calls that could wait for the device, and did not."""
        self.busy = work.time(work.having(*ON_DEVICE))
        self.compute = work.time(work.having(Role.KERNEL))
        self.comm = work.time(work.having(Role.COMM_KERNEL))
        self.exposed = self.comm - self.compute

        first, last = work.start[:1], (work.start + work.duration).max(keepdims=True)
        cycles = begins_cycle(host_steps, numbers)
        launching = calls.having(Role.RUNTIME) & matching(callees, calls, kernels.LAUNCH)
        self.lacks_kernels = launches.unanswered_share(launching) > _MAX_UNANSWERED_SHARE
        """Kernels were launched and not recorded, as when the tracer's buffers run out."""
        if numbers and self.lacks_kernels:
            self.steps = host_steps
        elif numbers:
            waits = calls.time(calls.having(Role.SYNC) & ~self.queues_only)
            self.steps = follow_device(host_steps, cycles, work, launches, waits)
        else:
            self.steps = StepBounds(
                np.minimum(host_steps.start, first), np.maximum(host_steps.end, last)
            )
        self.window = Intervals.of(*self.steps)
        self.idle = self.window - self.busy
        """Within the steps."""
        unrecorded = Intervals.of(self.steps.end[:-1][cycles[1:]], self.steps.start[1:][cycles[1:]])
        self.span = (Intervals.of(first, last) - (unrecorded - self.busy)).total

    def named(self, pattern: re.Pattern[str]) -> Mask:
        return matching(self._callees, self.calls, pattern)

    @cached_property
    def queued(self) -> Intervals:
        """Long gaps before a kernel whose launch was over: the host was not what it lacked."""
        calls, idle = self.calls, self.idle
        following = np.minimum(np.searchsorted(calls.start, idle.end), len(calls) - 1)
        start = np.maximum(idle.start, self.launches.end[following])
        chosen = (calls.start[following] == idle.end) & (idle.end - start >= LONG_NS)
        return Intervals.of(start[chosen], idle.end[chosen])

    @cached_property
    def between_kernels(self) -> Intervals:
        """Short gaps before a kernel that was already queued when the one before it ended."""
        calls, idle = self.calls, self.idle
        following = np.minimum(np.searchsorted(calls.start, idle.end), len(calls) - 1)
        queued = self.launches.found[following] & (self.launches.end[following] <= idle.start)
        return idle.take(queued & (calls.start[following] == idle.end) & (idle.lengths < LONG_NS))

    @cached_property
    def own_time(self) -> Ints:
        """Each call's part of the busy time in the steps, so that overlaps count only once.

        Compute comes first, then collectives, then copies. Within those, the earlier call does.
        """
        calls, rest = self.calls, self.window
        times = np.zeros(len(calls), np.int64)
        for role in ON_DEVICE:
            chosen = calls.role == role
            start = calls.start[chosen]
            end = np.maximum.accumulate(start + calls.duration[chosen])
            times[chosen] = rest.within(np.maximum(start, np.append(start[:1], end[:-1])), end)
            rest -= calls.time(chosen)
        return times

    def _roles(self) -> np.ndarray:
        """A kernel of an unknown family is a collective if a collective's operator launches it."""
        work, roles = self.calls, self.calls.role.copy()
        collective = matching(self._callees, self.operators, kernels.COLLECTIVE_OPERATOR)
        inside = np.append(collective, False)[self.operator] & (roles == Role.KERNEL)
        inside &= ~self.named(kernels.TORCH_KERNEL) & ~self.named(kernels.PRODUCT)
        roles[np.isin(work.callee, work.callee[inside])] = Role.COMM_KERNEL
        return roles

    def _copies_that_do_not_block(self, calls: Calls) -> Mask:
        work, launches = self.calls, self.launches
        waited = (launches.end >= work.start + work.duration) & (
            launches.end - launches.start >= _SHORT_CALL_NS
        )
        blocks = self.named(kernels.PAGEABLE) | (waited & self.named(kernels.HOST_COPY))
        found = np.zeros(len(calls), np.bool_)
        found[launches.call[launches.found & ~blocks]] = True
        return found & calls.having(Role.SYNC) & matching(self._callees, calls, _ASYNC)
