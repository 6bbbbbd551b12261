"""Keeps the stack samples until their step has ended, and then enters the time in the ledger."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from statistics import median_low
from typing import NamedTuple

from profd._diagnosis.goodput import evidence, kinds
from profd._diagnosis.goodput.division import Division, Examples, Point, split
from profd._diagnosis.goodput.labels import Labeller, Sample
from profd._diagnosis.goodput.ledger import Ledger
from profd.agent._shared.samples import Edge, Seen, long_step_ns
from profd.model import Activity, Gauge

_LONGEST_OPEN_NS = 5_000_000_000
"""A long step is entered in parts of at least this length, while it runs."""
_MAX_SAMPLES = 600
_FIRST_STEPS = 5
"""So many steps pass before any is judged to be long or ordinary."""


class Page(NamedTuple):
    """A `RunLog` message. Times are in nanoseconds since the agent started."""

    until: int
    samples: Sequence[Seen] = ()
    edges: Sequence[Edge] = ()
    total_wait: int = 0
    saving: frozenset[tuple[str, str]] = frozenset()
    """The job's functions whose code saves a file."""
    others_ran_model: bool = False
    gauges: tuple[Gauge, ...] = ()


class Account:
    def __init__(self, attached: bool = False) -> None:
        self.until = 0
        """It has heard of all the time before this."""
        self._ledger = Ledger()
        self._labeller = Labeller(attached)
        self._examples: Examples = {}
        self._samples: list[Sample] = []
        self._edges: list[Edge] = []
        self._settled = Point(0, 0, None, 0)
        """The ledger has all the time before this."""
        self._settled_wait = self._total_wait = 0
        self._last_sample = self._last_step = self._typical = 0

    def add(self, page: Page) -> None:
        self.until, self._total_wait = page.until, page.total_wait
        self._labeller.note(page.saving, page.others_ran_model, has_loader=page.total_wait > 0)
        self._read_samples(page.samples)
        self._labeller.foresee(self._samples)
        for edge in page.edges:
            if edge.step > self._last_step:
                self._edges.append(edge)
                self._last_step, self._typical = edge.step, edge.typical
        if 0 < self._last_step <= _FIRST_STEPS and len(self._samples) <= _MAX_SAMPLES:
            return
        division = Division(self._ledger, self._labeller, self._examples, learn=True)
        point, self._settled_wait, self._samples = self._ended_steps(division)
        is_long = self.until - point.step_began > long_step_ns(self._typical)
        is_old = is_long and self.until - point.time > _LONGEST_OPEN_NS
        if (is_old or len(self._samples) > _MAX_SAMPLES) and len(own := self._own(point)) > 1:
            division.part_of_step(point, own[-2].time, own[:-1], 0)
            point = point._replace(time=own[-2].time, total_wait=None)
            self._samples = self._samples[len(own) - 1 :]
        self._settled, self._edges, self._samples = point, [], self._samples[-10 * _MAX_SAMPLES :]

    def unsampled(self, starts: Sequence[tuple[int, int]], until: int) -> Page:
        """The time until a death, of which only some steps' numbers and starts are known."""
        starts = [start for start in starts if self.until < start[1] <= until]
        lengths = [later[1] - earlier[1] for earlier, later in pairwise(starts)]
        typical = self._typical or median_low(lengths or [0])
        edges = [Edge(step, time, self._total_wait, typical) for step, time in starts]
        return Page(max(until, self.until), edges=edges, total_wait=self._total_wait)

    def activities(self, step_source: str) -> list[Activity]:
        """They add up to `until`. It enters nothing in the ledger."""
        ledger = self._ledger.copy()
        division = Division(ledger, self._labeller, self._examples, learn=False)
        point, wait, samples = self._ended_steps(division)
        division.part_of_step(point, self.until, samples, self._total_wait - wait)
        trains = step_source in ("optimizer", "backward") or self._labeller.saw_update
        names = {
            kinds.INFERENCE: kinds.EVALUATION if trains else kinds.OTHER,
            kinds.ROLLOUT: kinds.ROLLOUT if trains else kinds.OTHER,
            kinds.FIRST_PASS: kinds.TRAINING if trains or self._last_step else kinds.OTHER,
            kinds.UNSTARTED: kinds.STARTUP if self._last_step else kinds.OTHER,
        }
        return ledger.activities(self.until, names)

    def _own(self, point: Point) -> list[Sample]:
        """The samples of that step, since the job may have gone on to the next."""
        return [sample for sample in self._samples if sample.step == point.step]

    def _read_samples(self, samples: Sequence[Seen]) -> None:
        """A sample stands for half the gap on each side, and for all the time by which it is late.

        It is late when C code has held the GIL, and the thread is then still on that code's line.
        """
        for seen in filter(attrgetter("stack"), samples):
            gap = seen.time - (self._last_sample or seen.time)
            half = max(gap - seen.held, 0) // 2
            if self._samples:
                last = self._samples[-1]
                self._samples[-1] = last._replace(weight=last.weight + half, until=last.time + half)
            shown = evidence.read(seen.stack)
            no_grad, weight = seen.no_grad and not shown.turns_grad_off, max(gap - half, 1)
            rest = no_grad, shown, seen.step_ns, seen.hidden
            self._samples.append(Sample(seen.step, seen.time, weight, seen.time, *rest))
            self._last_sample = seen.time

    def _ended_steps(self, division: Division) -> tuple[Point, int, list[Sample]]:
        """Returns where the running step began, the total wait until then, and its samples."""
        point, wait, samples = self._settled, self._settled_wait, self._samples
        later = (edge.typical for edge in self._edges if edge.step > _FIRST_STEPS)
        first = next(later, self._typical)
        division.typical = self._typical
        paces = groupby(self._edges, lambda e: e.typical if e.step > _FIRST_STEPS else first)
        for typical, group in paces:
            division.typical, marks = typical, [edge[:3] for edge in group]
            if point.total_wait is None:
                before, samples = split(samples, marks[0][1])
                division.part_of_step(point, marks[0][1], before, marks[0][2] - wait)
            else:
                marks.insert(0, (point.step, point.time, point.total_wait))
            step, time, wait = marks[-1]
            ended, samples = split(samples, time)
            division.whole_steps(marks, ended)
            point = Point(step, time, wait, time)
        return point, wait, samples
