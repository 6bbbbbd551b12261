"""Shares out each step's exact length among its labelled samples.

Ordinary steps are shared out together. Each long step is shared out alone, so the length of an
evaluation or a checkpoint comes from the step history, and the samples only have to name it.
"""

from bisect import bisect_right
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from profd._diagnosis.goodput import kinds
from profd._diagnosis.goodput.evidence import LOADER, UPDATE, Frame
from profd._diagnosis.goodput.kinds import INPUT, OTHER, TRAINING
from profd._diagnosis.goodput.labels import Label, Labeller, Sample, is_far_longer
from profd._diagnosis.goodput.ledger import Ledger
from profd.agent._shared.samples import long_step_ns

_ALWAYS_SAMPLED_NS = 500_000_000
_BRIEF_STEP_NS = 100_000_000
_EVALUATING = (kinds.EVALUATION, kinds.INFERENCE, kinds.ROLLOUT)
_HIDEABLE = (LOADER, INPUT, OTHER, kinds.LOGGING, kinds.CHECKPOINT)
_EXAMPLES = 8

Examples = dict[int, tuple[list[Label], ...]]
"""By size, the labels of a few long steps. They take turns to stand for those with no sample."""


class Point(NamedTuple):
    """A step's start, or a point inside it."""

    step: int
    time: int
    total_wait: int | None
    """The running total of waits for input. Inside a step it is None, as a wait may be open."""
    step_began: int


class Division:
    """Divides one span of time. Its changes to `labeller` and `examples` last only with `learn`."""

    def __init__(self, ledger: Ledger, labeller: Labeller, examples: Examples, learn: bool) -> None:
        self.typical = 0
        """The length of an ordinary step at the time that is being divided."""
        self._ledger = ledger
        self._labeller = labeller
        self._examples = examples if learn else dict(examples)
        self._learn = learn

    def whole_steps(self, marks: list[tuple[int, int, int]], samples: list[Sample]) -> None:
        """Each mark is a step's number, its start, and the total of waits for input until then."""
        limit, times = long_step_ns(self.typical), [mark[1] for mark in marks]
        long = {
            a[0]: at
            for at, (a, b) in enumerate(pairwise(marks))
            if b[0] == a[0] + 1 and b[1] - a[1] > limit
        }
        by_step = {step: list(group) for step, group in groupby(samples, attrgetter("step"))}
        labels = []
        for step, group in by_step.items():
            if step not in long:
                labels += self._label(group, group[0].step_ns, long=bool(group[0].step_ns))
        length, wait = times[-1] - times[0], marks[-1][2] - marks[0][2]
        for step, at in long.items():
            (_, start, before), (_, end, after) = marks[at][:3], marks[at + 1][:3]
            self._long_step(step, end, end - start, after - before, by_step.get(step, []))
            length, wait = length - (end - start), wait - (after - before)
        last, count = marks[-1][0] - 1, marks[-1][0] - marks[0][0] - len(long)
        self._share(labels, length, wait, last, times[-1], count)

    def part_of_step(self, start: Point, end: int, samples: list[Sample], wait: int) -> None:
        """For step 0, and a step that is still running or was. `wait` is used with no samples."""
        length, age = end - start.time, end - start.step_began
        long = bool(self.typical) and age > long_step_ns(self.typical)
        if not start.step:
            # Sampling begins only once torch is imported.
            unseen = max(length - sum(sample.weight for sample in samples), 0)
            unseen = length if not samples else unseen if start.time == start.step_began else 0
            kind = OTHER if self._labeller.attached else kinds.STARTUP
            self._ledger.add(kind, None, unseen, 0, start.time + unseen)
            length -= unseen
        if samples:
            labels = self._label(samples, age, long)
            self._share(labels, length, _sampled_wait(labels, length), start.step, end)
        elif start.step:
            self._unsampled(start.step, end, length, wait, age)

    def _long_step(
        self, step: int, end: int, length: int, wait: int, samples: list[Sample]
    ) -> None:
        size = (length // long_step_ns(self.typical)).bit_length()
        if len(samples) > 1:
            # Sampling speeds up in a long step, so its first and last would stand for far too much.
            samples = [_within(sample, end - length, end) for sample in samples]
        is_glimpsed = len(samples) < 2 or self.typical >= _BRIEF_STEP_NS
        if is_glimpsed and 2 * wait < length < _ALWAYS_SAMPLED_NS and size in self._examples:
            # The wait is known exactly, and a sample in it says nothing of the rest.
            samples = [sample for sample in samples if sample.evidence.sign != LOADER]
        if samples:
            labels = self._label(samples, length, long=True)
            if length < _ALWAYS_SAMPLED_NS:
                self._examples[size] = (labels, *self._examples.get(size, ()))[:_EXAMPLES]
        elif length < _ALWAYS_SAMPLED_NS and size in self._examples:
            *others, example = self._examples[size]
            self._examples[size] = (example, *others)
            labels = [
                label._replace(sample=label.sample._replace(step=step, time=end))
                for label in example
            ]
        else:
            self._unsampled(step, end, length, wait, length)
            return
        sampled = _sampled_wait(labels, length)
        if any(label.kind in _EVALUATING for label in labels):
            wait = min(wait, sampled)  # the rest was for the evaluation's own batches
        elif length >= _ALWAYS_SAMPLED_NS:
            wait = max(wait, sampled) if sampled > 2 * wait else wait  # as when workers shut down
        if not any(label.kind == TRAINING for label in labels) and length >= _ALWAYS_SAMPLED_NS:
            own = max(min(self.typical, length - wait), 0)
            self._ledger.add(TRAINING, None, own, step, end)
            length -= own
        if any(label.kind not in (TRAINING, LOADER) for label in labels):
            self._ledger.interrupt_training()
        self._share(labels, length, wait, step, end)

    def _unsampled(self, step: int, end: int, length: int, wait: int, age: int) -> None:
        wait = min(max(wait, 0), length)
        if is_far_longer(age - wait, self.typical):
            excess = min(age - self.typical, length) - wait
            self._ledger.add(OTHER, None, excess, step, end)
            self._ledger.interrupt_training()
            length -= excess
        self._share([], length, wait, step, end)

    def _label(self, samples: list[Sample], length: int, long: bool) -> list[Label]:
        labels = self._labeller.label(samples, length, self.typical, long)
        if self._learn:
            self._labeller.learn(labels, long)
        return labels

    def _share(
        self, labels: list[Label], length: int, wait: int, step: int, end: int, steps: int = 1
    ) -> None:
        wait = min(max(wait, 0), length)
        if any(label.sample.hidden for label in labels):
            labels, wait = _as_on_device(labels, wait)
        waiting: list[Frame | None] = [label.place for label in labels if label.kind == LOADER]
        for place in waiting or [None]:
            self._ledger.add(INPUT, place, wait / (len(waiting) or 1), step, end, steps)
        working = [label for label in labels if label.kind != LOADER]
        if not working:
            self._ledger.add(TRAINING, None, length - wait, step, end)
            return
        scale = (length - wait) / sum(label.sample.weight for label in working)
        for kind, place, sample in working:
            is_inner = kind == TRAINING and sample.evidence.sign != UPDATE
            shown = None if is_inner else place  # training goes by the function that updates
            self._ledger.add(kind, shown, sample.weight * scale, sample.step, sample.time)


def _as_on_device(labels: list[Label], wait: int) -> tuple[list[Label], int]:
    """While the device is busy nothing is lost: it is running what training has queued."""
    waiting = [label.sample for label in labels if label.kind == LOADER]
    samples = waiting or [label.sample for label in labels]
    exposed = sum(s.weight for s in samples if not s.hidden) / sum(s.weight for s in samples)
    return [
        label._replace(kind=TRAINING) if label.sample.hidden and label.kind in _HIDEABLE else label
        for label in labels
    ], int(wait * exposed)


def split(samples: list[Sample], time: int) -> tuple[list[Sample], list[Sample]]:
    """The samples until this time, and those after it."""
    at = bisect_right(samples, time, key=attrgetter("time"))
    return samples[:at], samples[at:]


def _sampled_wait(labels: list[Label], length: int) -> int:
    waiting = sum(label.sample.weight for label in labels if label.kind == LOADER)
    return length * waiting // sum(label.sample.weight for label in labels)


def _within(sample: Sample, start: int, end: int) -> Sample:
    covered = min(sample.until, end) - max(sample.until - sample.weight, start)
    return sample._replace(weight=max(covered, 1))
