"""Gathers the measurements of one rank, which the summary, the diff and the findings share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from profd.model.summary import PHASE_TITLES, Moment
from profd.trace._analysis import sampled
from profd.trace._analysis.calls import Callee, Calls
from profd.trace._analysis.device.time import DeviceTime
from profd.trace._analysis.device.unseen import UnseenDevice, timed_by_events
from profd.trace._analysis.facts import Facts
from profd.trace._analysis.intervals import EMPTY, Intervals
from profd.trace._analysis.phases import TRAINING_PHASES, StepBounds, split_into_phases
from profd.trace._analysis.roles import ON_DEVICE, Role
from profd.trace._analysis.serving import Serving, Stated
from profd.trace._model import CLOCK_STEPS_KEY, Ints, Kind, Mask, Step, Trace, printable
from profd.trace._queries import sample_times

# More than any recorder was seen to spend on one event. The rest of a slowdown has other causes.
_MAX_COST_PER_EVENT_NS = 10_000
_STEPS_BEFORE = 30
_PROBES, _MAX_INDEX_GAP = 40, 4
_STEPS_WITH_WAITS = 200
_HANDED_OVER = 0.05
"""A server's main thread may run so many of the operators, to prepare its pool's requests."""


class RankTime:
    """Where one rank's time goes, in nanoseconds. A rank with no steps counts as one long step."""

    def __init__(
        self,
        trace: Trace,
        index: int,
        callees: list[Callee],
        calls: Calls,
        steps: list[Step],
        has_operators: list[bool],
        samples: Sequence[Stated],
        unseen_device: UnseenDevice | None,
        step_threads: Collection[object],
        facts: Facts,
    ) -> None:
        """`step_threads` are the ids of further threads that have ended steps."""
        self.trace, self.callees, self._facts = trace, callees, facts
        self.index = index
        self.rank, self.label = trace.ranks[index], trace.rank_label(index)
        self.only_sampled = bool(self.rank.sample_interval_ns)
        self.unseen_device = unseen_device
        """Set if the rank uses a device that the trace does not show."""
        on_device = calls.having(*ON_DEVICE)
        on_host = ~on_device & (calls.role != Role.DELEGATE)
        self.all_samples = [sample for sample, _ in samples]
        self.sample_states = [state for _, state in samples]
        self.thread = self._training_thread(index, calls.track[on_host])
        self.samples = [sample for sample in self.all_samples if sample.track == self.thread]
        self.has_host = bool(steps or on_host.any() or (self.only_sampled and self.samples))

        self.numbers = [step.number for step in steps]
        self.steps = self._step_bounds(steps, calls.take(on_host) if on_host.any() else calls)
        """On the host."""
        self.has_operators = np.array(has_operators or [not self.only_sampled])
        """False for a step of which the flight recorder kept only scopes and samples."""
        recorded = StepBounds(*(edge[self.has_operators] for edge in self.steps))
        self.recorded = Intervals.of(*recorded)
        self.device = None
        if on_device.any() and not unseen_device:
            self.device = DeviceTime(trace, callees, calls, self.steps, self.numbers)
            roles = np.where(self.device.queues_only, np.uint8(Role.RUNTIME), calls.role)
            calls = replace(calls, role=roles)
        self.by_events = timed_by_events(trace, index, self.steps) if unseen_device else None
        self.knows_idle = bool(self.device or self.by_events)
        """Whether it has a device, and it is known when that waited."""
        self.is_blind = bool(unseen_device) and not self.by_events
        """Whether it has a device of which nothing is known."""
        self.calls = calls
        self.paced_steps = self.device.steps if self.device else self.steps
        """The steps on the device, if the host runs ahead of it."""
        self.runs_ahead = bool(steps) and self.paced_steps is not self.steps
        self.lengths = self.paced_steps.end - self.paced_steps.start
        self.total = max(int(self.lengths.sum()), 1)

        self._find_threads(on_host, step_threads)
        exposed = self.device.exposed if self.device else EMPTY
        self.phases, stalls, self.random_gaps = split_into_phases(
            self.host, self.on_training_threads, self.steps, recorded, exposed, self.samples
        )
        if interval := self.rank.sample_interval_ns:
            self.phases = sampled.phases_of(self.samples, interval)
        self.serving = self._serving(samples)
        """Set if the rank does not train, and spends time waiting for requests."""
        gaps = stalls | self.random_gaps
        self.idle_gaps = self.serving.idle_gaps(gaps) if self.serving else EMPTY

    def _find_threads(self, on_host: Mask, step_threads: Collection[object]) -> None:
        tracks, calls = self.trace.tracks, self.calls
        own = tracks[self.thread] if self.thread >= 0 else None
        self.in_other_process = np.array([not own or t.pid != own.pid for t in tracks], np.bool_)
        """Marks the tracks of DataLoader workers."""
        # Ascend's profiler lists the runtime's calls in a process of their own.
        runtimes = np.flatnonzero(np.bincount(calls.track[calls.having(Role.RUNTIME, Role.SYNC)]))
        twins = [at for at in runtimes.tolist() if own and tracks[at].tid == own.tid]
        self.in_other_process[twins] = False
        in_workers = on_host & self.in_other_process[calls.track]
        self.host = calls.take(on_host & ~in_workers) if (in_workers | ~on_host).any() else calls
        self.workers = calls.take(in_workers)
        threads = np.zeros(len(tracks) + 1, np.bool_)
        threads[self.host.track[self.host.role == Role.BACKWARD]] = threads[self.thread] = True
        threads[twins] = True
        for track in np.flatnonzero(np.bincount(self.host.track)).tolist() if step_threads else ():
            threads[track] |= tracks[track].tid in step_threads
        operators = self.host.track[self.host.role == Role.OPERATOR]
        # The thread that ends the steps has no work.
        most_own = _HANDED_OVER if self.by_clock else 0
        hands_over = bool(len(operators)) and bool(threads[operators].mean() <= most_own)
        threads[operators] |= hands_over
        self.has_pool = hands_over or bool(step_threads)
        self.on_training_threads = threads[self.host.track]
        """Marks the host's calls on the threads that take the steps, and on autograd's."""

    def _serving(self, samples: Sequence[Stated]) -> Serving | None:
        trains = self.phases["backward_ms"] or self.phases["optimizer_ms"]
        if not samples or trains or self.host.having(Role.BACKWARD, Role.OPTIMIZER).any():
            return None
        own = [(s, state) for s, state in samples if s.stack and not self.in_other_process[s.track]]
        tracks = set(self.host.track[self.host.role == Role.OPERATOR].tolist())
        return Serving(own, tracks | {self.thread} if self.only_sampled else tracks) or None

    def moment(self, time: int, span: str | None = None, step: int | None = None) -> Moment:
        """`step` is an index into its steps. By default it is the last to have begun."""
        if step is None:
            step = max(int(np.searchsorted(self.steps.start, time, "right")) - 1, 0)
        return Moment(
            rank_index=self.index,
            step=self.numbers[step] if self.numbers else None,
            offset_us=int(time - self.steps.start[step]) / 1e3,
            span=span,
        )

    def moment_of_span(self, row: int, step: int | None = None) -> Moment:
        """`row` is an index into the trace's events."""
        events = self.trace.events
        name = printable(self.trace.names[events.name[row]])
        return self.moment(int(events.start[row]), name, step)

    def phases_at(self, times: Ints) -> list[str]:
        """Empty for a time outside the steps."""
        names = np.full(len(times), "", object)
        for name, time in self.phases.items():
            names[time.find(times) >= 0] = name
        found: list[str] = names.tolist()
        return found

    def per_step(self, time: Intervals) -> Ints:
        """How much of `time` lies in each step."""
        return time.within(*self.paced_steps)

    @cached_property
    def phase_times(self) -> dict[str, Ints]:
        times = {name: self.phases[name].within(*self.steps) for name in PHASE_TITLES}
        if self.paced_steps is self.steps:
            return times
        # The host must wait for the device sooner or later, and each step is charged its share.
        waits = times.pop("device_wait_ms")
        scale = np.minimum(
            self.lengths / np.maximum(self.steps.end - self.steps.start - waits, 1), 1
        )
        times = {name: (each * scale).astype(np.int64) for name, each in times.items()}
        times["device_wait_ms"] = self.lengths - sum(times.values())
        return {name: times[name] for name in PHASE_TITLES}

    def mean_phases(self) -> dict[str, float]:
        """A step without operators is taken to divide its usual work as the recorded ones do."""
        times = {name: each.astype(float) for name, each in self.phase_times.items()}
        known, unknown = self.has_operators, ~self.has_operators
        if known.any() and unknown.any():
            usual = {name: times[name][known].mean() for name in (*TRAINING_PHASES[:2], "other_ms")}
            share = np.minimum(times["other_ms"][unknown] / max(sum(usual.values()), 1), 1)
            for name in TRAINING_PHASES[:2]:
                times[name][unknown] += share * usual[name]
                times["other_ms"][unknown] -= share * usual[name]
        return {name: float(each.mean()) for name, each in times.items()}

    @cached_property
    def collective_waits(self) -> Intervals:
        """When the rank lost time to collectives."""
        waiting = self.phases["communication_ms"]
        if self.device and self.device.comm:
            return self.device.exposed & self.device.window
        if self.unseen_device:  # the call of a device's collective only queues it
            return waiting & self.host.time(self.host.having(Role.COLLECTIVE))
        return waiting & self.starved if self.device or self.thinned else waiting

    @property
    def normal_step(self) -> float | None:
        """The median step before the capture, if it is known and the rank has steps."""
        normal_ms = self.rank.normal_step_ms
        if self.runs_ahead and normal_ms:  # most steps then took only as long as their launches
            before = self.facts.history.duration_us[-_STEPS_WITH_WAITS:]
            normal_ms = sum(before) / len(before) / 1e3 if before else None
        return normal_ms * 1e6 if normal_ms and normal_ms > 0 and self.numbers else None

    @property
    def by_clock(self) -> bool:
        """Whether its steps are only stretches of time, so that their number says nothing."""
        return bool(self.rank.metadata.get(CLOCK_STEPS_KEY))

    @cached_property
    def is_etdump(self) -> bool:
        """Whether ExecuTorch's runtime recorded all of it, so that torch's options do not apply."""
        callees = (self.callees[at] for at in np.unique(self.calls.callee).tolist())
        categories = {callee.category for callee in callees}
        return self.rank.options is None and {"executorch"} == categories - {"delegate"}

    @cached_property
    def thinned(self) -> bool:
        """Whether many kernels are missing, or operators, which torch numbers without gaps."""
        if self.device and self.device.lacks_kernels:
            return True
        if self.rank.options:
            return False
        rows = np.sort(self.host.row[self.host.role == Role.OPERATOR])
        if len(rows) < _PROBES:
            return False
        places = np.linspace(0, len(rows) - 2, _PROBES, dtype=np.int64)
        pairs = [[self.trace.args(row).get("Ev Idx") for row in rows[at : at + 2]] for at in places]
        gaps = [abs(b - a) > _MAX_INDEX_GAP for a, b in pairs if type(a) is type(b) is int]
        return 3 * sum(gaps) > _PROBES

    @cached_property
    def starved(self) -> Intervals:
        """When the device is known to have had nothing to run."""
        if self.by_events:
            return self.by_events.idle
        if self.device is None or self.thinned:
            return EMPTY
        return self.device.idle - self.device.queued - self.device.between_kernels

    @property
    def device_busy(self) -> Intervals:
        known = self.device or self.by_events
        return known.busy if known else EMPTY

    @property
    def busy_workers(self) -> float:
        """How many of its DataLoader workers run or wait for a core, by their samples."""
        pairs = zip(self.all_samples, self.sample_states, strict=True)
        states = [state for sample, state in pairs if self.in_other_process[sample.track]]
        return sum(state in ("run", "python") for state in states) / max(len(self.samples), 1)

    @cached_property
    def facts(self) -> Facts:
        facts = self._facts
        return structs.replace(facts, usage=facts.usage.of_pool()) if self.has_pool else facts

    @cached_property
    def before(self) -> tuple[float, float] | None:
        """A step before the capture, and a recorded one: both medians, or both means.

        A slowdown is believed only as far as the two agree. Steps that alternate between short and
        long have no steady median.
        """
        if self.normal_step is None or self.by_clock or self.facts.history.interrupted:
            return None
        recorded = self.lengths.mean() if self.runs_ahead else np.median(self.lengths)
        pairs = [(self.normal_step, max(float(recorded), 1))]
        earlier = self.facts.history.duration_us[-max(len(self.lengths), _STEPS_BEFORE) :]
        if sum(earlier):
            pairs.append((1e3 * sum(earlier) / len(earlier), self.total / len(self.lengths)))
        return min(pairs, key=lambda pair: max(pair) / min(pair))

    @property
    def slowdown(self) -> float | None:
        return self.before and self.before[1] / self.before[0]

    @cached_property
    def profiler_cost(self) -> float:
        """An estimate for all the steps, from the slowdown and the number of events."""
        events = len(self.host) + len(self.python_rows)
        excess = self.total * max(1 - 1 / (self.slowdown or 1), 0)
        return min(excess, events * _MAX_COST_PER_EVENT_NS)

    @cached_property
    def python_rows(self) -> Ints:
        """Those of a rank that was only sampled are made from its samples, and are left out."""
        trace = self.trace
        own = (trace.kinds == Kind.PYTHON) & (trace.events.track == self.thread)
        return np.flatnonzero(own & (not self.only_sampled))

    def longest(self, calls: Calls, times: NDArray[np.int64]) -> tuple[str, float]:
        """Add up `times` by the calls' names, and return the top name with its sum."""
        sums = np.bincount(calls.callee, times)
        return (self.callees[sums.argmax()].name, float(sums.max())) if len(calls) else ("", 0.0)

    def _step_bounds(self, steps: list[Step], calls: Calls) -> StepBounds:
        if steps:
            start = np.array([step.start for step in steps], np.int64)
            return StepBounds(start, start + np.array([step.duration for step in steps], np.int64))
        if self.samples and (interval := self.rank.sample_interval_ns):
            times = sample_times(self.samples)
            return StepBounds(times[:1], times[-1:] + interval)
        if not len(calls):
            return StepBounds(np.zeros(1, np.int64), np.zeros(1, np.int64))
        return StepBounds(calls.start[:1], (calls.start + calls.duration).max(keepdims=True))

    def _training_thread(self, index: int, host_tracks: NDArray[np.int32]) -> int:
        """The track that has the steps.

        With no steps, it is the busy track that starts first, since autograd's thread is busy too.
        """
        trace, pid = self.trace, self.rank.pid
        if self.only_sampled:
            own = [sample for sample in self.all_samples if trace.tracks[sample.track].pid == pid]
            main = next((s.track for s in own if trace.tracks[s.track].tid == pid), -1)
            return sampled.busiest_thread(own, main)
        steps = np.flatnonzero(trace.kinds == Kind.STEP)
        if len(steps := steps[trace.event_ranks[steps] == index]):
            return int(np.bincount(trace.events.track[steps]).argmax())
        if not len(host_tracks):
            return -1
        counts = np.bincount(host_tracks)
        return int(host_tracks[(counts >= counts.max() / 5)[host_tracks].argmax()])
