"""Samples the training thread's stack for the watcher, and keeps each sample with its step."""

from collections import deque
from time import monotonic_ns
from typing import NamedTuple

from profd.agent._process import stacks, threads
from profd.agent._recorders.sampling import gil_delay
from profd.agent._steps.history import History

_KEPT = 400
_LATE_NS = 40_000_000


class Sample(NamedTuple):
    step: int
    stack: stacks.Stack
    time: int
    """The nanoseconds that it stands for."""
    delay_cause: str = ""
    """Why the link thread could not run in that time, from `gil_delay`; empty if it could."""


class Sampler:
    def __init__(self, history: History) -> None:
        self._history = history
        self._recent: list[Sample] = []
        self._baseline: deque[Sample] = deque(maxlen=_KEPT // 2)
        self._last = monotonic_ns()
        self._reading = gil_delay.read(threads.listed())

    def sample(self, due: int) -> None:
        """Take a sample for the time since the last. `due` is when it was due, or 0 after a gap."""
        step, training = self._history.count, self._history.thread
        now, reading = monotonic_ns(), gil_delay.read(threads.listed())
        if due and now - due > _LATE_NS:
            self._note_delay(*gil_delay.cause(self._reading, reading, now - due, training), now)
        elif due and (stack := stacks.stack_of(training)) and self._history.count == step:
            self._recent.append(Sample(step, stack, now - self._last))
        self._last, self._reading = now, reading
        if len(self._recent) > _KEPT:
            self._thin()

    def of_steps(self, first: int, last: int) -> list[Sample]:
        return [sample for sample in self._recent if first <= sample.step <= last]

    def baseline(self) -> list[Sample]:
        return list(self._baseline)

    def baseline_step_ns(self) -> int:
        """The mean duration of the steps that the baseline comes from."""
        if not (samples := self._baseline):
            return 0
        return sum(map(_time, samples)) // (samples[-1].step - samples[0].step + 1)

    def discard(self, first: int, last: int) -> None:
        """Keep the samples of these steps out of the baseline."""
        self._recent = [sample for sample in self._recent if not first <= sample.step <= last]

    def add_to_baseline(self, before: int) -> None:
        """The steps before this one were normal, unless they have been discarded."""
        if self._recent and self._recent[0].step < before:
            self._baseline.extend(s for s in self._recent if s.step < before and s.stack)
            self._recent = [sample for sample in self._recent if sample.step >= before]

    def _note_delay(self, cause: str, holder: int, end: int) -> None:
        """Charge a delay to the steps that it overlaps, and to the thread that held the GIL.

        That thread releases the GIL right after its C call, or else as its next function begins.
        The training thread may have run again before us, and be several steps further on.
        """
        stack = stacks.stack_of(holder, before_entry=True)
        running, began = self._history.running()
        spans = [(s.number, s.end - s.duration, s.end) for s in self._history.steps(20)]
        for number, start, stop in (*spans, (running, began, end)):
            if (overlap := min(stop, end) - max(start, self._last)) > _LATE_NS:
                moved_on = cause == gil_delay.OWN_GIL and number != running
                self._recent.append(Sample(number, () if moved_on else stack, overlap, cause))

    def _thin(self) -> None:
        """Merge equal samples. If too many remain, the longer of each pair absorbs the other."""
        merged: dict[Sample, int] = {}
        for sample in self._recent:
            key = sample._replace(time=0)
            merged[key] = merged.get(key, 0) + sample.time
        samples = [sample._replace(time=time) for sample, time in merged.items()]
        if len(samples) > _KEPT // 2:
            pairs = zip(samples[::2], samples[1::2], strict=False)
            samples = [max(pair, key=_time)._replace(time=sum(map(_time, pair))) for pair in pairs]
        self._recent = samples


def _time(sample: Sample) -> int:
    return sample.time
