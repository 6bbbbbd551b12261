"""Fills the account with the training thread's time. docs/dev/findings.md has the method.

The trace divides the time exactly into a few parts, such as large operators and long gaps. The
stack samples that fall in a part share its time, and say whose it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import compress

import numpy as np

from profd._diagnosis import places
from profd._diagnosis.states import phase_of, sampled_state
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.device.runtime import RuntimeCalls
from profd.trace._analysis.intervals import EMPTY, Intervals, innermost
from profd.trace._analysis.operators import MOVES_MEMORY, usually_slow
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import WORK, Role
from profd.trace._analysis.serving import Stated
from profd.trace._analysis.slices import Slice, Stack, State, times_of
from profd.trace._analysis.thresholds import LARGE_OPERATOR_NS, LONG_GAP_NS
from profd.trace._model import Mask
from profd.trace._queries import sample_times

_MAX_SAMPLES = 3000
_PROBES = 400
_MAX_LONG_STEPS = 20
_PHASE_STATES = {
    "gc_ms": State.GC,
    "communication_ms": State.RANK,
    "input_ms": State.INPUT,
    "device_wait_ms": State.DEVICE,
}
_SURE_PHASES = {"input_ms", "backward_ms"}
"""Both a trace and a stack show these beyond doubt."""
_IN_ANY_PHASE = ("gc_ms", "communication_ms")


def working_samples(rank: RankTime) -> list[Stated]:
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
    times = sample_times([sample for sample, _ in found])
    kept = rank.steps.holding(times) >= 0
    if rank.facts.borrowed.samples:  # one from another step may have fallen into another phase
        pairs = zip(rank.phases_at(times), (phase_of(s.stack) for s, _ in found), strict=True)
        differs = [
            a != b and a not in _IN_ANY_PHASE and not _SURE_PHASES.isdisjoint((a, b))
            for a, b in pairs
        ]
        kept &= ~np.array(differs, np.bool_) | (rank.recorded.find(times) < 0)
    found = list(compress(found, kept))
    return found[:: -(-len(found) // _MAX_SAMPLES) or 1]


def host_parts(
    rank: RankTime, operators: Calls, runtime: RuntimeCalls | None, syncs: Calls
) -> dict[State, Intervals]:
    """The steps' time by state. Where two claims overlap, the earlier one gets the time."""
    window = Intervals.of(*rank.steps)
    claims = [(state, rank.phases[phase]) for phase, state in _PHASE_STATES.items()]
    work = rank.host.time(rank.host.having(*WORK) & rank.on_training_threads)
    if runtime:
        claims[:0] = [
            (State.START_UP, runtime.start_up.time()),
            (State.ALLOCATOR, runtime.allocations.time()),
            (State.COPY, runtime.copies.time()),
            (State.DEVICE, runtime.syncs.time() | runtime.between_reads()),
        ]
        claims.append((State.DEVICE, runtime.full_queue.time()))
        large = runtime.cpu_operators.time()
    else:
        large = operators.time(
            usually_slow(rank, operators, operators.self_time >= LARGE_OPERATOR_NS)
        )
        # The small calls inside a large one may be most of it.
        large -= operators.time(operators.duration < LARGE_OPERATOR_NS)
    if rank.by_events:
        claims.append((State.DEVICE, syncs.time() | (large & rank.by_events.busy)))
    recorded = rank.recorded if work else EMPTY
    gaps = recorded - work
    gaps = gaps.take(gaps.lengths >= LONG_GAP_NS)
    if rank.is_blind:
        claims.append((State.LAUNCHING, recorded - gaps))
    claims += [
        (State.ARITHMETIC, large),
        (State.UNSEEN, gaps if rank.thinned else EMPTY),
        (State.IDLE, rank.idle_gaps),
        (State.GAP, rank.random_gaps),
        (State.PYTHON, gaps),
        (State.CALLS, recorded),
        (State.RUNNING, window),
    ]
    parts: dict[State, Intervals] = defaultdict(lambda: EMPTY)
    for state, claim in claims:
        parts[state] |= window & claim
        window -= claim
    return {state: part for state, part in parts.items() if part}


class HostSlices:
    def __init__(self, rank: RankTime, operators: Calls, samples: list[Stated]) -> None:
        self._rank, self._operators, self._samples = rank, operators, samples
        self._times = sample_times([sample for sample, _ in samples])

    def divide(self, parts: dict[State, Intervals], exposed: Intervals, long: Mask) -> list[Slice]:
        """A slice is wholly exposed or not, and stands for time in one long step or in none."""
        start, end = self._rank.steps
        longest = np.flatnonzero(long)
        longest = longest[np.argsort(start[longest] - end[longest])]
        groups = [
            Intervals.of(start[at : at + 1], end[at : at + 1]) for at in longest[:_MAX_LONG_STEPS]
        ]
        rest = longest[_MAX_LONG_STEPS:]
        groups += [Intervals.of(start[rest], end[rest]), Intervals.of(start[~long], end[~long])]
        slices: list[Slice] = []
        for state, part in self._by_optimizer(parts):
            for time, shows in ((part & exposed, True), (part - exposed, False)):
                for group in groups if time else ():
                    slices += self.share_out(time & group, state, shows)
        self._describe(slices)
        return slices

    def _by_optimizer(self, parts: dict[State, Intervals]) -> Iterator[tuple[State, Intervals]]:
        """The optimizer's own Python is no other code's, though no sample fell in it."""
        for state, part in parts.items():
            inside = part & self._rank.phases["optimizer_ms"] if state is State.PYTHON else EMPTY
            if inside and not self._has_samples(inside) and self._has_samples(part):
                yield state, inside
                part -= inside
            yield state, part

    def _has_samples(self, part: Intervals) -> bool:
        return bool((part.find(self._times) >= 0).any())

    def share_out(
        self, part: Intervals, state: State, exposed: bool, sampled: bool = True
    ) -> Iterator[Slice]:
        """Among its samples or, if it has none, among probes that have no stack yet."""
        if not part:
            return
        rank, index = self._rank, part.find(self._times)
        inside = np.flatnonzero((index >= 0) & sampled)
        if len(inside):
            # A stretch that is shorter than the interval stands also for those that were missed.
            index, interval = index[inside], rank.total / len(self._samples)
            weights = np.maximum(part.lengths[index], interval) / np.bincount(index)[index]
            times = self._times[inside]
            found = [(self._samples[at][0].stack, self._samples[at][1]) for at in inside]
        else:
            times = part.spread(min(-(-_PROBES * part.total // rank.total), _PROBES))
            weights, found = np.ones(len(times)), [((), "")] * len(times)
        weights = weights * (part.total / len(rank.lengths) / weights.sum())
        steps = np.maximum(np.searchsorted(rank.steps.start, times, "right") - 1, 0)
        rows = zip(times.tolist(), steps.tolist(), weights.tolist(), found, strict=True)
        for time, step, ns, (stack, doing) in rows:
            yield Slice(time, step, ns, ns * exposed, state, stack, doing, sampled_stack=stack)

    def _describe(self, slices: list[Slice]) -> None:
        rank, calls, times = self._rank, self._operators, times_of(slices)
        running = innermost(calls.start, calls.start + calls.duration, times)
        operators = np.where(running >= 0, running, np.searchsorted(calls.start, times))
        names = [*(callee.name for callee in rank.callees), ""]
        callees = np.append(calls.callee, -1)[operators].tolist()
        for each, phase, callee in zip(slices, rank.phases_at(times), callees, strict=True):
            each.phase, each.operator = phase, names[callee]
            if each.state is State.RUNNING:
                each.operator = ""
                each.phase = phase_of(each.stack) if phase == "other_ms" else phase
            if rank.knows_idle and only_called_backward(each.stack):
                each.thread_state = ""  # it waits for autograd's thread, which does the work
            each.state = refine(each.state, each)


def only_called_backward(stack: Stack) -> bool:
    """A hook or a recomputation in backward has lines of its own."""
    return bool(stack) and "torch/autograd/" in stack[-1].file


def refine(part: State, each: Slice) -> State:
    if part is State.ARITHMETIC and each.operator.startswith("aten::"):
        part = State.MEMORY if MOVES_MEMORY.match(each.operator) else part
        return sampled_state(part, each.sampled_stack, each.thread_state, is_known=True)
    return sampled_state(part, each.sampled_stack, each.thread_state)


def calls_on(rank: RankTime, track: int) -> Calls:
    return rank.host.take((rank.host.track == track) & rank.host.having(Role.OPERATOR))
