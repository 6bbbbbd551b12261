"""One rank's account and facts, as the detectors see them, and the finding that each may make."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

import numpy as np

from profd.model.summary import Finding, Verdict, VerdictKind
from profd.trace._analysis.account import Account, Slice, State, total
from profd.trace._analysis.operators import named
from profd.trace._analysis.pace import Pace
from profd.trace._analysis.phases import MIN_STEPS
from profd.trace._analysis.places import function_of
from profd.trace._analysis.rank import RankTime
from profd.trace._findings.cause import MIN_SAMPLES
from profd.trace._findings.wording import how_to_record, time_text
from profd.trace._model import Frame, line_label, printable

K = TypeVar("K", bound=Hashable)

MIN_GAIN = 0.15
"""A finding must promise this share of the mean step."""
DISTORTED = 1.3
"""A window whose steps are this much slower than the job's own is scaled back."""
_SPORADIC_SHARE = 0.7
FEW_SAMPLES = 20


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A finding, and the kind of verdict that it gives if it comes first."""

    cause: str
    kind: VerdictKind
    headline: str
    advice: str
    saves: float
    """Nanoseconds of the mean step."""
    where: str | None = None
    rank: int | None = None
    evidence: tuple[str, ...] = ()
    period: float | None = None
    """Set if it comes only in one of so many steps."""

    def finding(self) -> Finding:
        return Finding(
            cause=self.cause,
            headline=printable(self.headline),
            where=self.where and printable(self.where),
            rank=self.rank,
            saves_ms=self.saves / 1e6,
            evidence=tuple(map(printable, self.evidence)),
            advice=printable(self.advice),
        )

    def verdict(self) -> Verdict:
        found = self.finding()
        return Verdict(
            kind=self.kind,
            rank=found.rank,
            where=found.where,
            headline=found.headline,
            evidence=found.evidence,
            advice=found.advice,
        )


class Evidence:
    """Detectors run in order. Time that one has explained is not offered to the later ones."""

    def __init__(self, rank: RankTime, peers: Sequence[RankTime] = ()) -> None:
        self.rank, self.facts, self.peers = rank, rank.facts, peers
        self.account, self.pace = Account(rank), Pace(rank)
        self.places = self.account.places
        self.found: list[Candidate] = []
        self.once: list[Candidate] = []
        """Stalls that have happened only once, each with all of its time in `saves`."""
        self.caveats = list(self._scale_to_normal())
        self.caveats += self._thin()
        self._open = list(self.account.slices)
        self.step = max(total(self.account.slices), 1)
        """The mean step of the window, without the profiler's cost."""
        self.mean_step = self.step
        """The job's mean step: the rare costs found so far count only as often as they come."""

    def select(self, *states: State, test: Callable[[Slice], object] = bool) -> list[Slice]:
        """The unexplained slices that are in one of these states, or any, and pass the test."""
        return [s for s in self._open if (not states or s.state in states) and test(s)]

    def during(self, operators: str, slices: Sequence[Slice]) -> list[Slice]:
        """Those that fall in a call whose name matches, or in the backward of one."""
        calls, graph = named(self.rank, operators), self.account.graph
        if not (len(calls) and slices):
            return []
        running = calls.time(calls.duration > 0)
        times = np.array([each.time for each in slices], np.int64)
        inside = running.find(times) >= 0
        if graph:
            backward = np.array([each.phase == "backward_ms" for each in slices])
            inside |= backward & (running.find(graph.made_at(times)) >= 0)
        return list(compress(slices, inside))

    def share(self, slices: Iterable[Slice]) -> float:
        return total(slices) / self.mean_step

    def share_text(self, time: float) -> str:
        step = self.mean_step if time <= self.mean_step else self.step
        return f"{time_text(time)} of the {time_text(step)} step ({time / step:.0%})"

    def where(self, slices: Iterable[Slice]) -> str | None:
        """The heaviest line of the heaviest function."""
        lines = [(line, each.weight) for each in slices if (line := self.account.line(each))]
        return heaviest_line(lines)

    def report(
        self,
        slices: Sequence[Slice],
        gain: float,
        *,
        cause: str,
        kind: VerdictKind,
        what: str,
        headline: str,
        advice: str,
        where: str | None = None,
        evidence: Sequence[str] = (),
        min_samples: int = MIN_SAMPLES,
    ) -> bool:
        """Make a finding that would save this part of the slices' time, if that is enough.

        `what` begins the sentence that says how long they take, as in "Collections take".
        """
        if len(slices) < min_samples or not slices:
            return False
        time, period = total(slices), None
        facts = [f"{what} {self.share_text(time)}."]
        if steps := self._long_steps_holding(slices):
            each = time * len(self.rank.lengths) / len(steps)
            recurrence = self.pace.recurrence(each)
            if recurrence.times < 2:
                number = self.rank.numbers[min(steps)]
                once = f"{what} {time_text(each)} in step {number}, and no other step is as long."
                self.once.append(
                    Candidate(
                        cause=cause,
                        kind="unclear",
                        headline=headline,
                        advice=advice,
                        saves=each,
                        where=where,
                        evidence=(once,),
                    )
                )
                self.claim(slices)
                self.mean_step = max(self.mean_step - time, 1)
                return False
            period = (
                recurrence.period
                if len(steps) < 2 * MIN_STEPS
                else len(self.rank.lengths) / len(steps)
            )
            time = each / period
            rhythm = "every" if recurrence.regular else "about one step in"
            facts = [
                f"{what} {time_text(each)} at a time, {rhythm} {recurrence.period:.0f}"
                f"{' steps' * recurrence.regular}. That is {time_text(time)} of the mean step."
            ]
        mean_step = max(self.mean_step - total(slices) + time, 1)
        added = self.add(
            Candidate(
                cause=cause,
                kind=kind,
                headline=headline,
                advice=advice,
                saves=gain * time,
                where=where,
                evidence=(*facts, *evidence),
                period=period,
            ),
            mean_step,
        )
        if added:
            self.claim(slices)
            self.mean_step = mean_step
        return added

    def add(self, candidate: Candidate, mean_step: float | None = None) -> bool:
        if enough := candidate.saves >= MIN_GAIN * (mean_step or self.mean_step):
            self.found.append(candidate)
        return enough

    def claim(self, slices: Iterable[Slice]) -> None:
        taken = set(slices)
        self._open = [each for each in self._open if each not in taken]

    def is_sporadic(self, slices: Sequence[Slice]) -> bool:
        return bool(self._long_steps_holding(slices))

    def _long_steps_holding(self, slices: Sequence[Slice]) -> set[int]:
        """The unusually long steps that this time makes long, if it is mostly in those."""
        rank = self.rank
        by_step = totals((s.step, s.weight * len(rank.lengths)) for s in slices if s.step >= 0)
        steps = {
            step
            for step, time in by_step.items()
            if self.pace.long[step] and 3 * time >= rank.lengths[step] - self.pace.usual
        }
        inside = sum(by_step[step] for step in steps)
        return (
            steps if rank.numbers and inside >= _SPORADIC_SHARE * sum(by_step.values()) else set()
        )

    def _scale_to_normal(self) -> Iterable[str]:
        rank, slowdown = self.rank, self.rank.slowdown
        if not slowdown or slowdown < DISTORTED or self.pace.long.any() != self.pace.long.all():
            return
        if self.pace.growth() or len(rank.lengths) < MIN_STEPS:
            return
        normal = rank.total / len(rank.lengths) / slowdown
        self.account.scale(min(normal / max(total(self.account.slices), 1), 1))
        self.pace.long[:] = False
        yield (
            f"The recorded steps took {slowdown:.1f} times as long as those before, so the window "
            "is distorted. Its times are scaled back, and are less sure."
        )

    def _thin(self) -> Iterable[str]:
        steps, samples = len(self.rank.lengths), self.account.sample_count
        if (steps < MIN_STEPS and not self.rank.by_clock) or samples < FEW_SAMPLES:
            earlier = len(self.pace.before)
            history = f", besides the lengths of {earlier:,} earlier steps" if earlier else ""
            yield (
                f"The evidence is thin: {steps} step{'s' * (steps != 1)} and {samples:,} stack "
                f"sample{'s' * (samples != 1)}{history}. "
                f"{how_to_record(self.rank, 'longer')} to be sure."
            )
        if not self.facts.timed_samples:
            yield (
                "Without profd's native library, samples favour lines that release the GIL, so "
                "the time of Python code may be put on a torch call beside it, and a short wait "
                "may count as Python."
            )


def totals(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    """The sum for each key, largest first."""
    sums: dict[K, float] = defaultdict(float)
    for key, weight in pairs:
        sums[key] += weight
    return dict(sorted(sums.items(), key=lambda pair: -pair[1]))


def heaviest_line(lines: Sequence[tuple[Frame, float]]) -> str | None:
    function = next(iter(totals((function_of(line), weight) for line, weight in lines)), None)
    inside = totals(pair for pair in lines if function_of(pair[0]) == function)
    return next(map(line_label, inside), None)


def heaviest_operator(slices: Iterable[Slice]) -> tuple[str, float]:
    times: Counter[str] = Counter()
    for each in slices:
        times[each.operator] += round(each.weight)
    return times.most_common(1)[0] if times else ("", 0)


def function_in(where: str | None) -> str:
    return (where or "").partition(" (")[0].rpartition("<locals>.")[2]


def name_in(where: str | None) -> str:
    """For use in a sentence. A lambda and a script's top level go by their line: "train.py:12"."""
    name, place = function_in(where), (where or "").partition(" (")[2]
    if name.endswith(">") and place:
        return place.removesuffix(")").rpartition("/")[2]
    return name or "This code"
