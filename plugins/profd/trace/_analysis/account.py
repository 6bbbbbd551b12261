"""One rank's account of time: the one thing that rules read, whatever recorded it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from profd._diagnosis import places
from profd._diagnosis.places import Places
from profd.trace._analysis import unrecorded
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.device.kernel_slices import kernel_slices
from profd.trace._analysis.device.runtime import RuntimeCalls, waiting_operators
from profd.trace._analysis.graph import Graph
from profd.trace._analysis.host_slices import (
    HostSlices,
    host_parts,
    only_called_backward,
    refine,
    working_samples,
)
from profd.trace._analysis.intervals import EMPTY, Intervals
from profd.trace._analysis.operator_stacks import OperatorStacks
from profd.trace._analysis.operators import named
from profd.trace._analysis.pace import Pace
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._analysis.slices import (
    OPERATORS,
    WORKING,
    Slice,
    State,
    heaviest,
    times_of,
    total,
    totals,
)
from profd.trace._analysis.thresholds import SIGNIFICANT, SIGNIFICANT_WITH_DEVICE
from profd.trace._model import Frame, Ints

_MAX_PROFILER_SHARE, _MAX_TRACER_SHARE = 0.6, 0.95
_SPORADIC_SHARE = 0.7
_IN_OPERATORS = (*OPERATORS, State.DEVICE, State.COPY, State.ALLOCATOR, State.LAUNCHING, State.RANK)


class Account:
    """The slices' exposed time adds up to the mean step."""

    def __init__(self, rank: RankTime, peers: Sequence[RankTime] = ()) -> None:
        self.rank, self.facts, self.peers, self.pace = rank, rank.facts, peers, Pace(rank)
        self.step = rank.total / len(rank.lengths)
        """The mean of all its steps."""
        self.significant = SIGNIFICANT_WITH_DEVICE if rank.knows_idle else SIGNIFICANT
        self.operators = rank.host.take(
            rank.host.having(Role.OPERATOR, Role.BACKWARD) & rank.on_training_threads
        )
        self.graph = Graph(rank, self.operators)
        self.runtime = RuntimeCalls(rank, rank.device) if rank.device else None
        self.syncs = self.runtime.syncs if self.runtime else waiting_operators(rank, self.operators)
        """The calls in which the host waits for the device."""
        samples = working_samples(rank)
        self.sample_count = len(samples)
        self.has_stacks = bool(samples or len(rank.python_rows))
        parts = host_parts(rank, self.operators, self.runtime, self.syncs) if rank.has_host else {}
        self.parts = parts
        """When the host was in each state, as far as the trace shows it without samples."""
        self.slices = self._fill(HostSlices(rank, self.operators, samples))
        self._find_stacks()
        self.places = Places(
            [s.sampled_stack for s in self.slices if s.sampled_stack and s.on_host]
        )
        unrecorded.complete(self.slices, self.places, self.pace.long, rank.is_blind)
        if rank.by_events:
            unrecorded.complete_idle_time(rank, self.pace.long, self.slices, parts)
        self._set_profiler_aside()
        self._open = self.slices

    def without(self, taken: Collection[Slice]) -> Account:
        """A view whose `select` leaves these out."""
        view = copy.copy(self)
        view._open = [each for each in self.slices if each not in taken]
        return view

    def select(self, *states: State, test: Callable[[Slice], object] = bool) -> list[Slice]:
        """The unexplained slices that are in one of these states, or any, and pass the test."""
        return [s for s in self._open if (not states or s.state in states) and test(s)]

    def during(self, calls: Calls | str, slices: Sequence[Slice]) -> list[Slice]:
        """Those that fall in these calls or in their backward. A pattern chooses calls by name."""
        calls = named(self.rank, calls) if isinstance(calls, str) else calls
        if not (len(calls) and slices):
            return []
        running, times = calls.time(), times_of(slices)
        inside = running.find(times) >= 0
        if self.graph:
            backward = np.array([each.phase == "backward_ms" for each in slices])
            inside |= backward & (running.find(self.graph.made_at(times)) >= 0)
        return list(compress(slices, inside))

    def as_recorded(self, slices: Sequence[Slice]) -> Ints:
        """Where to look among the operators for what the host did while the device idled."""
        return unrecorded.as_recorded(self.rank, self.pace.long, slices)

    def share(self, slices: Sequence[Slice]) -> float:
        """Of the mean step or, if that is more, of a usual one: a stall hides no other cause."""
        usual = total(each for each in slices if not self.pace.long[each.step])
        return max(total(slices) / self.job_step, usual / self._usual_time)

    def per_step(self, count: int) -> float:
        """For a number of calls, which only the steps with operators have."""
        return count / max(int(self.rank.has_operators.sum()), 1)

    def where(self, slices: Sequence[Slice]) -> Frame | None:
        """The heaviest line of the heaviest function."""
        sure = [each for each in slices if each.sure and each.stack]
        return self.places.heaviest((s.stack, s.exposed_ns or s.ns / 1e3) for s in sure or slices)

    def mention(self, *settings: str) -> Frame | None:
        """The job's line that names the first of these settings, if only one function does."""
        code = self.facts.code
        for setting in settings:
            rows = sorted(row for row in code.mentions if row[3] == setting)
            # Of several, it may be one that runs, or that has made a function which runs.
            near = [
                row
                for row in rows
                if any(
                    file == row[1] and f"{name}.".startswith(f"{row[0]}.")
                    for name, file in code.read
                )
            ]
            if len({row[:2] for row in near or rows}) == 1:
                return self.places.line((Frame(*(near or rows)[0][:3]),))
        return None

    def long_steps_holding(self, slices: Sequence[Slice]) -> set[int]:
        """The unusually long steps that this time makes long, if it is mostly in those."""
        rank, pace = self.rank, self.pace
        by_step = totals((each.step, each.exposed_ns * len(rank.lengths)) for each in slices)
        steps = {
            step
            for step, time in by_step.items()
            if pace.long[step] and 3 * time >= rank.lengths[step] - pace.usual
        }
        inside = sum(by_step[step] for step in steps)
        return steps if inside >= _SPORADIC_SHARE * sum(by_step.values()) else set()

    @cached_property
    def forward(self) -> Calls:
        """The outermost operators outside backward and the optimizer, in order."""
        calls, phases = self.operators.outermost(), self.rank.phases
        elsewhere = phases["backward_ms"] | phases["optimizer_ms"] | phases["input_ms"]
        return calls.take((calls.role == Role.OPERATOR) & (elsewhere.find(calls.start) < 0))

    @cached_property
    def in_optimizer(self) -> Intervals:
        return self.rank.host.time(self.rank.host.having(Role.OPTIMIZER))

    @cached_property
    def training_functions(self) -> set[tuple[str, str]]:
        """The functions that the model's own passes run under."""
        stacks = {each.stack for each in self.slices if each.in_graph}
        return {places.function_of(frame) for stack in stacks for frame in stack}

    @cached_property
    def job_step(self) -> float:
        """The mean step, without the time that later steps will not have."""
        return max(total(filter(is_the_jobs, self.slices)), 1)

    @cached_property
    def _usual_time(self) -> float:
        usual = (each for each in self.slices if not self.pace.long[each.step])
        return max(total(filter(is_the_jobs, usual)), 1)

    def _fill(self, host: HostSlices) -> list[Slice]:
        rank, device = self.rank, self.rank.device
        window = Intervals.of(*rank.steps)
        if rank.by_events:
            return self._fill_by_events(host, *rank.by_events)
        if device is None or self.runtime is None:
            return host.divide(self.parts, window, self.pace.long)
        unseen = self.runtime.unseen
        queued = device.between_kernels - unseen
        waiting = (device.idle - unseen - queued) & (window if rank.has_host else EMPTY)
        if not rank.numbers:  # the trace's edges are no gaps between launches
            end = (device.calls.start + device.calls.duration).max(keepdims=True)
            waiting -= self.parts.get(State.CALLS, EMPTY) - Intervals.of(
                device.calls.start[:1], end
            )
        slices = host.divide(self.parts, waiting, self.pace.long)
        rest = device.idle - unseen - queued - waiting
        for state, part in ((State.QUEUED, queued), (State.UNSEEN, unseen), (State.GAP, rest)):
            slices += host.share_out(part, state, exposed=True, sampled=False)
        return [*slices, *kernel_slices(rank, device)]

    def _fill_by_events(self, host: HostSlices, busy: Intervals, idle: Intervals) -> list[Slice]:
        """The time that the events cover stands for any that they do not."""
        known = busy | idle
        parts = {state: part & known for state, part in self.parts.items()}
        slices = host.divide(parts, idle, self.pace.long)
        slices += host.share_out(busy, State.BUSY, exposed=True, sampled=False)
        scale = self.rank.total / known.total
        for each in slices:
            each.ns, each.exposed_ns = each.ns * scale, each.exposed_ns * scale
        return slices

    def _find_stacks(self) -> None:
        """Backward counts for its forward line, and a kernel for the line that launched it."""
        rank, known = self.rank, OperatorStacks(self.rank, self.graph)
        slices = [s for s in self.slices if (s.phase or s.on_host) and s.state is not State.BUSY]
        times = times_of(slices)
        for each, feeds in zip(slices, self.graph.feeds_backward(times).tolist(), strict=True):
            each.in_graph = each.state in WORKING and (feeds or each.phase == "backward_ms")
        if len(rank.python_rows) or not self.sample_count:
            unsampled = [each for each in slices if not each.stack]
            for each, at in zip(unsampled, known.in_spans(times_of(unsampled)), strict=True):
                each.stack = each.sampled_stack = known.stacks[at]
                each.state = refine(each.state, each) if each.on_host else each.state
        backward = heaviest((s.stack, 1) for s in slices if only_called_backward(s.stack)) or ()
        moved = [each for each in slices if self._follows_operator(each)]
        for each, at, away in zip(moved, *known.at(times_of(moved)), strict=True):
            if each.phase == "backward_ms" and not (at and self.graph):
                each.stack = each.stack or backward
            elif at:
                each.stack, each.sure = known.stacks[at], not away
            each.sampled_stack = each.sampled_stack or each.stack
        for each in slices:  # DDP's hooks launch these, and no forward line
            if each.state is State.RANK and not each.on_host and self._in_backward(each):
                each.stack = each.sampled_stack or backward

    def _follows_operator(self, each: Slice) -> bool:
        if each.state is State.RANK and self._in_backward(each):
            return False
        if each.phase == "backward_ms":
            own = each.on_host and any(frame.file for frame in each.stack)
            return each.state in WORKING and (not own or only_called_backward(each.stack))
        return not each.on_host or (not each.stack and each.state in _IN_OPERATORS)

    def _in_backward(self, each: Slice) -> bool:
        return self.backward.holds(each.time)

    @cached_property
    def backward(self) -> Intervals:
        return self.operators.time(self.operators.role == Role.BACKWARD)

    def _set_profiler_aside(self) -> None:
        """Recording costs the same for each event, so it falls on the small ones."""
        traced = len(self.rank.python_rows)
        states = (State.CALLS, State.PYTHON) if traced else (State.CALLS,)
        small = [each for each in self.slices if each.state in states and each.exposed_ns]
        time = total(small)
        most = (_MAX_TRACER_SHARE if traced else _MAX_PROFILER_SHARE) * time
        if cost := min(self.rank.profiler_cost / len(self.rank.lengths), most):
            for each in small:
                each.ns = each.exposed_ns = each.ns * (1 - cost / time)
            usual = int(self.pace.long.argmin())
            self.slices.append(Slice(small[0].time, usual, cost, cost, State.PROFILER, ()))


def is_the_jobs(each: Slice) -> bool:
    """Whether the job's later steps will have this time too, when nothing records them."""
    return each.state not in (State.PROFILER, State.START_UP, State.UNSEEN)
