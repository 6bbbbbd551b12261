"""Compares two traces step by step, so that the spread of their steps shows what is noise."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import inf, sqrt
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from profd.model import Invalid, NotFound
from profd.model.diff import Change, Diff, Side, Significance
from profd.model.summary import PHASE_TITLES, Finding
from profd.trace._analysis.calls import read_calls
from profd.trace._analysis.phases import MIN_STEPS
from profd.trace._analysis.rank import RankTime, rank_times
from profd.trace._analysis.roles import ON_DEVICE, OP_KINDS
from profd.trace._analysis.sampled_rank import SampledRank, active_ranks, sampled_ranks
from profd.trace._diff import findings, memory, tails
from profd.trace._findings.failures import Failures
from profd.trace._findings.ranking import answer
from profd.trace._findings.sampled import judge_samples
from profd.trace._findings.unrecorded_steps import operator_warnings
from profd.trace._findings.unseen_device import device_warnings
from profd.trace._model import Trace, function_label, loaded, printable
from profd.trace._summary import summarize

R = TypeVar("R", RankTime, SampledRank)

# A change must exceed this many standard errors. Hundreds of names are compared at once, so the
# usual two would flag several by chance.
_STANDARD_ERRORS = 4
# Two runs of one job differ by this share, however steady the steps of each are.
_DRIFT = 0.1
_MIN_SHARE_OF_STEP = 0.01
_MIN_STEPS_FOR_RANGES = 5
_FROM_SCOPES = [PHASE_TITLES[name] for name in ("input_ms", "optimizer_ms", "gc_ms")]
_SLICES = 10
_COSTLY_OPTIONS = (
    "scopes",
    "activities",
    "shapes",
    "stacks",
    "memory",
    "flops",
    "modules",
    "workers",
)


@dataclass
class _Tally:
    """One name's milliseconds, summed over steps. Steps in which it does not occur add nothing."""

    total: float = 0.0
    squares: float = 0.0
    calls: int | None = None
    steps_present: int = 0
    min_ms: float = inf
    max_ms: float = 0.0

    def add(self, nanoseconds: NDArray[np.float64] | NDArray[np.int64]) -> None:
        self.total += float(nanoseconds.sum()) / 1e6
        self.squares += float(np.square(nanoseconds / 1e6).sum())
        self.steps_present += len(nanoseconds)
        self.min_ms = min(self.min_ms, float(nanoseconds.min()) / 1e6)
        self.max_ms = max(self.max_ms, float(nanoseconds.max()) / 1e6)

    def always_above(self, other: _Tally, steps: int) -> bool:
        return self.steps_present == steps and self.min_ms > (1 + _DRIFT) * other.max_ms

    def variance_of_mean(self, steps: int) -> float:
        return max(self.squares - self.total**2 / steps, 0) / (steps - 1) / steps


class _TracedSide:
    """One side of a diff that has operators."""

    def __init__(self, trace: Trace, wanted: int | None) -> None:
        callees, _, calls = read_calls(trace)
        self.ranks = _select(rank_times(trace, callees, calls), wanted)
        self.steps = sum(len(rank.lengths) for rank in self.ranks)
        self.numbered_steps = sum(len(rank.numbers) for rank in self.ranks)
        self.has_enough_steps = min(len(rank.numbers) for rank in self.ranks) >= MIN_STEPS
        self.tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
        for rank in self.ranks:
            self.tallies["step", "step"].add(rank.lengths)
            for name, times in rank.phase_times.items() if rank.has_host else ():
                self.tallies["phase", PHASE_TITLES[name]].add(times)
            for site in rank.hotspots:
                step = np.maximum(rank.steps.holding(site.times), 0)
                self.tallies["function", function_label(site.frame)].add(
                    np.bincount(step, site.weights)
                )
            self._add_calls(rank)
        self.failures = Failures()
        self.verdict = answer(self.ranks, self.failures).verdict
        self.lengths = tails.step_lengths(self.ranks)

    def _add_calls(self, rank: RankTime) -> None:
        calls, steps = rank.calls, len(rank.lengths)
        # Workers can run outside the steps, so a call counts for the last step that began before
        # it, or before its launch.
        start = calls.start.copy()
        if rank.device:
            start[calls.having(*ON_DEVICE)] = rank.device.launches.start
        step = np.maximum(np.searchsorted(rank.steps.start, start, "right") - 1, 0)
        cells, cell = np.unique(calls.callee.astype(np.int64) * steps + step, return_inverse=True)
        times = np.bincount(cell, calls.self_time).astype(np.float64)
        counts = np.bincount(calls.callee, calls.counted)
        used, first = np.unique(cells // steps, return_index=True)
        for at, own in zip(used, np.split(times, first[1:]), strict=False):
            tally = self.tallies[OP_KINDS[rank.callees[at].role], rank.callees[at].name]
            tally.add(own)
            tally.calls = (tally.calls or 0) + int(counts[at])


class _SampledSide:
    """One side that has only samples. Slices of the window act as steps, each scaled to 1 s."""

    def __init__(self, ranks: list[SampledRank], wanted: int | None) -> None:
        self.ranks = active_ranks(_select(ranks, wanted))
        self.verdict = judge_samples(self.ranks)
        self.steps = self.numbered_steps = 0
        self.lengths = tails.step_lengths([])
        self.tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
        for rank in self.ranks:
            for part in filter(len, np.array_split(np.arange(len(rank.samples)), _SLICES)):
                self.steps += 1
                sites = filter(None, (rank.samples[at].site for at in part))
                counts = Counter({("step", "step"): len(part)})
                counts.update(("phase", PHASE_TITLES[rank.phases[at]]) for at in part)
                counts.update(("function", printable(function_label(site))) for site in sites)
                for key, count in counts.items():
                    self.tallies[key].add(np.array([1e9 * count / len(part)]))
        if not self.steps:
            raise NotFound("One of the captures holds no sample. Sample the job again.")
        self.has_enough_steps = self.steps >= _SLICES


def diff(a: Trace, b: Trace, rank_a: int | None = None, rank_b: int | None = None) -> Diff:
    """What takes longer or shorter in a step of `b` than in one of `a`.

    A rank is given by its number, or else its pid. Without one, the steps of all ranks are pooled.
    """
    sampled_a, sampled_b = sampled_ranks(loaded(a)), sampled_ranks(loaded(b))
    if bool(sampled_a) != bool(sampled_b):
        raise Invalid(
            "One side has only stack samples, and the other has operators, so their times do not "
            "compare. Take both with --sample, or both without."
        )
    before = _SampledSide(sampled_a, rank_a) if sampled_a else _TracedSide(a, rank_a)
    after = _SampledSide(sampled_b, rank_b) if sampled_b else _TracedSide(b, rank_b)
    keys = dict.fromkeys([*before.tallies, *after.tallies])
    step, *rest = (_compare(key, before, after) for key in keys)
    tail = tails.compare(before.lengths, after.lengths)
    by_tail = (
        tail and tail.significance == "change" and tails.explains(before.lengths, after.lengths)
    )
    if by_tail or tails.have_shifted(before.lengths, after.lengths):
        step = _compare(("step", "step"), before, after, is_certain=True)
    if lopsided := _has_operators(before) != _has_operators(after):
        rest = [each for each in rest if each.kind == "phase" and each.name in _FROM_SCOPES]
    changes = sorted(
        (change for change in rest if change.kind != "phase"),
        key=lambda change: (change.significance != "change", -abs(change.delta_ms)),
    )
    warnings = [printable(text) for text in dict.fromkeys((*a.warnings, *b.warnings))]
    if not (sampled_a or (before.numbered_steps and after.numbered_steps)):
        warnings.append("a trace with no steps is compared whole, as if it were one step")
    for letter, side in (("A", before), ("B", after)):
        if isinstance(side, _TracedSide):
            warnings += [f"in {letter}, {text}" for text in device_warnings(side.ranks)]
            warnings += [f"in {letter}, {text}" for text in operator_warnings(side.ranks)]
            warnings += [f"in {letter}, {text}" for text in side.failures.warnings]
    if lopsided:
        warnings.append("so only the step, and the phases that scopes show, are compared")
    if unequal := _unequal_options(before, after):
        warnings.append(f"the captures differ in {unequal}, and so in the profiler's own cost")
    found = findings.compare(_findings(a, before, rank_a), _findings(b, after, rank_b))
    for letter, side, status in (("A", before, "new"), ("B", after, "gone")):
        if not side.has_enough_steps and any(each.status == status for each in found):
            warnings.append(f"{letter} is so short that it may have a cause and not show it")
    return Diff(
        a=_side(before),
        b=_side(after),
        step=step,
        phases=tuple(change for change in rest if change.kind == "phase"),
        changes=tuple(changes),
        warnings=tuple(warnings),
        sampled=bool(sampled_a),
        tail=tail,
        memory=memory.compare(
            memory.measure(a, [each.rank for each in before.ranks]),
            memory.measure(b, [each.rank for each in after.ranks]),
        ),
        findings=found,
    )


def _side(side: _TracedSide | _SampledSide) -> Side:
    return Side(steps=side.numbered_steps, verdict=side.verdict, tail=tails.measure(side.lengths))


def _findings(trace: Trace, side: _TracedSide | _SampledSide, wanted: int | None) -> list[Finding]:
    """The trace's findings, without those that blame a rank that was not chosen."""
    chosen = {None, *(each.rank.number for each in side.ranks)}
    return [each for each in summarize(trace).findings if wanted is None or each.rank in chosen]


def _has_operators(side: _TracedSide | _SampledSide) -> bool:
    return isinstance(side, _TracedSide) and side.ranks[0].without_operators is not side.ranks[0]


def _compare(
    key: tuple[str, str],
    before: _TracedSide | _SampledSide,
    after: _TracedSide | _SampledSide,
    is_certain: bool = False,
) -> Change:
    """`is_certain` says that the spread of the steps is itself the change, and is no noise."""
    a, b = before.tallies.get(key, _Tally()), after.tallies.get(key, _Tally())
    a_ms, b_ms = a.total / before.steps, b.total / after.steps
    noise: float | None = None
    significance: Significance = "unknown"
    if before.has_enough_steps and after.has_enough_steps:
        error = sqrt(a.variance_of_mean(before.steps) + b.variance_of_mean(after.steps))
        # As in Student's t, a spread that comes from few steps is itself uncertain.
        error *= 1 + 2 / (min(before.steps, after.steps) - 1)
        # A few very slow steps inflate the error. If the two sides' ranges do not even overlap, the
        # change is real whatever the error.
        disjoint = a.always_above(b, before.steps) or b.always_above(a, after.steps)
        if is_certain or (disjoint and min(before.steps, after.steps) >= _MIN_STEPS_FOR_RANGES):
            error = 0
        step_ms = max(side.tallies["step", "step"].total / side.steps for side in (before, after))
        noise = max(
            _STANDARD_ERRORS * error, _DRIFT * max(a_ms, b_ms), _MIN_SHARE_OF_STEP * step_ms
        )
        significance = "change" if abs(b_ms - a_ms) > noise else "noise"
    change = Change(
        kind=key[0],
        name=key[1],
        a_ms=a_ms,
        b_ms=b_ms,
        delta_ms=b_ms - a_ms,
        noise_ms=noise,
        significance=significance,
    )
    if a.calls is None and b.calls is None:
        return change
    a_calls, b_calls = (a.calls or 0) / before.steps, (b.calls or 0) / after.steps
    return replace(change, a_calls=a_calls, b_calls=b_calls)


def _select(ranks: list[R], wanted: int | None) -> list[R]:
    if wanted is None:
        return ranks
    chosen = [rank for rank in ranks if rank.rank.number == wanted]
    if chosen := chosen or [rank for rank in ranks if rank.rank.pid == wanted]:
        return chosen
    labels = ", ".join(rank.label for rank in ranks[:16]) + (", …" if len(ranks) > 16 else "")
    raise NotFound(f"The trace has no rank {wanted}. It has {labels}.")


def _unequal_options(before: _TracedSide | _SampledSide, after: _TracedSide | _SampledSide) -> str:
    a, b = before.ranks[0].rank.options, after.ranks[0].rank.options
    if a is None or b is None:
        return ""
    return ", ".join(
        f"--{name}" for name in _COSTLY_OPTIONS if getattr(a, name) != getattr(b, name)
    )
