"""Gives every moment of a rank's steps to a line and a state. docs/slow.md has the method.

The trace divides the time exactly into a few parts, such as large operators and long gaps. The
stack samples that fall in a part share its time, and say whose it is.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from profd.model.summary import Line
from profd.trace._analysis import call_sites, places
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.graph import Graph
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.operators import LARGE_OPERATOR_NS, MOVES_MEMORY, usually_slow
from profd.trace._analysis.phases import LONG_GAP_NS
from profd.trace._analysis.places import Places, Stack
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._model import Frame, Ints, Sample, line_label

_MAX_SAMPLES = 3000
_MAX_LINES = 100
_ENCLOSING_SEARCHED = 200
_MAX_PROFILER_SHARE = 0.6
_COMPILER = re.compile(
    r"torch/(_dynamo/(convert_frame|output_graph)|_inductor/(compile_fx|codecache))\.py$"
)
DISTRIBUTED = re.compile(r"torch/distributed/")


class State(Enum):
    ARITHMETIC = "arithmetic"
    MEMORY = "moving memory"
    CALLS = "small operators"
    PYTHON = "Python"
    COMPILING = "compiling"
    GC = "garbage collection"
    SLEEP = "sleep or I/O"
    INPUT = "waiting for input"
    THREAD = "waiting for a thread"
    GIL = "waiting for the GIL"
    RANK = "waiting for a rank"
    DEVICE = "waiting for the device"
    CORE = "waiting for a core"
    IDLE = "idle"


OPERATORS = (State.ARITHMETIC, State.MEMORY, State.CALLS)
RUNNING = (*OPERATORS, State.PYTHON, State.COMPILING, State.GC)
_PHASE_STATES = {
    "gc_ms": State.GC,
    "communication_ms": State.RANK,
    "input_ms": State.INPUT,
    "device_wait_ms": State.DEVICE,
}


@dataclass(eq=False, slots=True)
class Slice:
    """The time that one stack sample stands for."""

    time: int
    step: int
    """An index into the rank's steps."""
    weight: float
    """Nanoseconds of the mean step."""
    state: State
    stack: Stack
    """In backward, that of the forward line which made the node, if it is known."""
    thread_state: str = ""
    phase: str = ""
    operator: str = ""
    """The innermost one that was running, or else the next to run."""
    in_graph: bool = False
    """Whether it is part of backward, or of a forward that backward went through."""
    sampled_stack: Stack = ()


def total(slices: Iterable[Slice]) -> float:
    return sum(each.weight for each in slices)


class Account:
    def __init__(self, rank: RankTime) -> None:
        self.rank = rank
        calls = rank.host
        self.operators = calls.take(
            calls.having(Role.OPERATOR, Role.BACKWARD) & rank.on_training_threads
        )
        self.graph = Graph(rank, self.operators)
        samples = _working_samples(rank)
        self.sample_count = len(samples)
        self.places = Places([sample.stack for sample, _ in samples])
        self.slices = self._divide(samples)
        self._follow_graph()
        self._remove_profiler()
        learning = (each for each in self.slices if each.in_graph)
        self.common_functions = {frame.function for each in learning for frame in each.stack}
        """The functions that the model's own passes run under."""

    def line(self, each: Slice) -> Frame | None:
        return self.places.line(each.stack)

    def scale(self, factor: float) -> None:
        for each in self.slices:
            each.weight *= factor

    def lines(self) -> tuple[Line, ...]:
        unscheduled = self.rank.facts.usage.unscheduled_share
        found: dict[Frame | None, Counter[State]] = defaultdict(Counter)
        for each in self.slices:
            lost = unscheduled if each.state in RUNNING else 0
            states = found[self.line(each)]
            states[each.state] += round(each.weight * (1 - lost))
            states[State.CORE] += round(each.weight * lost)
        longest = sorted(found.items(), key=lambda pair: -pair[1].total())[:_MAX_LINES]
        return tuple(
            Line(
                where=frame and line_label(frame),
                step_ms=states.total() / 1e6,
                states={state.value: time / 1e6 for state, time in (+states).most_common()},
            )
            for frame, states in longest
        )

    def _parts(self) -> dict[State, Intervals]:
        rank, calls = self.rank, self.operators
        parts = {state: rank.phases[phase] for phase, state in _PHASE_STATES.items()}
        rest = Intervals.of(*rank.steps)
        for part in parts.values():
            rest -= part
        large = usually_slow(rank, calls, calls.self_time >= LARGE_OPERATOR_NS)
        parts[State.ARITHMETIC] = rest & calls.time(large)
        if rank.device is None:  # the small calls inside a large one may be most of it
            parts[State.ARITHMETIC] -= calls.time(calls.duration < LARGE_OPERATOR_NS)
        gaps = rest - calls.time(calls.duration > 0)
        parts[State.PYTHON] = gaps.take(gaps.lengths >= LONG_GAP_NS)
        parts[State.CALLS] = rest - parts[State.ARITHMETIC] - parts[State.PYTHON]
        return parts

    def _divide(self, samples: list[tuple[Sample, str]]) -> list[Slice]:
        rank, steps = self.rank, len(self.rank.lengths)
        times = call_sites.sample_times([sample for sample, _ in samples])
        step, interval = rank.steps.holding(times), rank.total / max(len(samples), 1)
        phases = {name: time.find(times) >= 0 for name, time in rank.phases.items()}
        slices = []
        for state, part in self._parts().items():
            index = part.find(times)
            inside = np.flatnonzero(index >= 0)
            if part and not len(inside):
                slices.append(Slice(int(part.start[0]), -1, part.total / steps, state, ()))
            # A stretch that is shorter than the interval stands also for those that were missed.
            index = index[inside]
            weights = np.maximum(part.lengths[index], interval) / np.bincount(index)[index]
            weights *= part.total / steps / max(weights.sum(), 1)
            for at, weight in zip(inside.tolist(), weights.tolist(), strict=True):
                (sample, doing), phase = samples[at], next((n for n in phases if phases[n][at]), "")
                name = self._operator_at(sample)
                found = _refine(state, sample.stack, doing, name)
                slices.append(
                    Slice(
                        sample.time, int(step[at]), weight, found, sample.stack, doing, phase, name
                    )
                )
        for each in slices:
            each.sampled_stack = each.stack
        return slices

    def _operator_at(self, sample: Sample) -> str:
        calls = self.operators
        stop = int(np.searchsorted(calls.start, sample.time, "right"))
        recent = slice(max(stop - _ENCLOSING_SEARCHED, 0), stop)
        running = calls.start[recent] + calls.duration[recent] > sample.time
        if self.rank.has_pool:
            running &= calls.track[recent] == sample.track
        at = recent.start + int(np.flatnonzero(running)[-1]) if running.any() else stop
        return self.rank.callees[calls.callee[at]].name if at < len(calls) else ""

    def _follow_graph(self) -> None:
        working = [each for each in self.slices if each.state in (*OPERATORS, State.PYTHON)]
        backward = [each for each in working if each.phase == "backward_ms"]
        others = [each for each in working if each.phase != "backward_ms" and each.stack]
        fed = self.graph.feeds_backward(_times(others))
        forward = [each for each, feeds in zip(others, fed, strict=True) if feeds]
        for each in (*backward, *forward):
            each.in_graph = True
        # A hook or a recomputation in backward has lines of its own.
        backward = [each for each in backward if _only_called_backward(each.stack)]
        sources = self.graph.forward_samples(_times(backward), _times(forward))
        for each, source in zip(backward, sources.tolist(), strict=True):
            if source >= 0:
                each.stack = forward[source].stack

    def _remove_profiler(self) -> None:
        """Recording costs the same for each event, so it falls on the small ones."""
        states = (State.CALLS, State.PYTHON) if len(self.rank.python_rows) else (State.CALLS,)
        small = [each for each in self.slices if each.state in states]
        share = self.rank.profiler_cost() / len(self.rank.lengths) / max(total(small), 1)
        for each in small:
            each.weight *= 1 - min(share, _MAX_PROFILER_SHARE)


def _times(slices: list[Slice]) -> Ints:
    return np.array([each.time for each in slices], np.int64)


def _only_called_backward(stack: Stack) -> bool:
    return bool(stack) and "torch/autograd/" in stack[-1].file


def _working_samples(rank: RankTime) -> list[tuple[Sample, str]]:
    """The training thread's samples or, for a pool, those of whichever threads were at work."""
    tracks = {rank.thread}
    if rank.has_pool:
        tracks.update(np.unique(rank.host.track[rank.on_training_threads]).tolist())
    by_time = defaultdict(list)
    for sample, state in zip(rank.all_samples, rank.sample_states, strict=True):
        if sample.track in tracks and sample.stack:
            by_time[sample.time].append((sample, state))
    found = []
    for together in by_time.values():
        found += [pair for pair in together if not places.is_waiting(pair[0].stack)] or together[:1]
    if rank.serving:
        found = sorted([*rank.serving.working, *rank.serving.idle], key=lambda pair: pair[0].time)
    if not found:
        window = Intervals.of(*rank.steps)
        found = [(s, "") for s in call_sites.python_probes(rank.trace, rank.python_rows, window)]
    inside = rank.steps.holding(call_sites.sample_times([sample for sample, _ in found])) >= 0
    found = [pair for pair, kept in zip(found, inside, strict=True) if kept]
    return found[:: -(-len(found) // _MAX_SAMPLES) or 1]


def _refine(part: State, stack: Stack, doing: str, operator: str) -> State:
    """What the sample adds to the trace: whether the thread ran, or what it waited for."""
    if places.has_file(stack, _COMPILER):
        return State.COMPILING
    if doing == "gil" and part is not State.GC:
        return State.GIL
    if part not in (State.ARITHMETIC, State.CALLS, State.PYTHON):
        return part
    if part is State.ARITHMETIC and operator.startswith("aten::"):
        return State.MEMORY if MOVES_MEMORY.match(operator) else part
    if places.is_idle(stack):
        return State.IDLE
    if doing == "lock" or (doing not in ("python", "run") and places.is_waiting(stack)):
        return State.RANK if places.has_file(stack[-3:], DISTRIBUTED) else State.THREAD
    if doing in ("sleep", "io"):
        return State.SLEEP
    return State.PYTHON if doing == "python" and part is State.ARITHMETIC else part


def calls_on(rank: RankTime, track: int) -> Calls:
    return rank.host.take((rank.host.track == track) & rank.host.having(Role.OPERATOR))
