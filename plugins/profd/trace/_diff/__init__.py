"""Compares two traces step by step, so that the spread of their steps shows what is noise."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from math import inf, sqrt

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from profd._diagnosis.frames import function_label
from profd.model import Invalid, NotFound
from profd.model.diff import Change, Diff, Side, Significance
from profd.model.summary import PHASE_TITLES
from profd.trace._analysis.account import Account
from profd.trace._analysis.calls import read_calls
from profd.trace._analysis.lines import host_code, with_stacks
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.ranks import active_ranks, rank_times
from profd.trace._analysis.roles import ON_DEVICE, OP_KINDS
from profd.trace._analysis.sampled import phase_of
from profd.trace._analysis.slices import times_of
from profd.trace._analysis.thresholds import MIN_STEPS
from profd.trace._diff import findings, memory, tails
from profd.trace._findings import caveats
from profd.trace._findings.answer import Accounts, answer
from profd.trace._findings.failures import Failures
from profd.trace._model import Ints, Mask, Trace, loaded, printable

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


class _Side:
    """The steps of the chosen ranks, pooled. If it has only samples, slices of it act as steps."""

    def __init__(self, trace: Trace, wanted: int | None) -> None:
        callees, _, calls = read_calls(trace)
        every_rank = rank_times(trace, callees, calls)
        self.ranks = active_ranks(_select(every_rank, wanted))
        self.sampled = bool(self.ranks) and all(rank.only_sampled for rank in self.ranks)
        self.numbered_steps = sum(len(rank.numbers) for rank in self.ranks)
        self.has_operators = any(rank.has_operators.any() for rank in self.ranks)
        self.steps = self._detailed_steps = 0
        self.tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
        for rank in self.ranks:
            (self._add_samples if self.sampled else self._add_steps)(rank)
        if not self.steps:
            raise NotFound("One of the captures holds no sample. Sample the job again.")
        self.has_enough_steps = min(len(rank.numbers) for rank in self.ranks) >= MIN_STEPS
        self.has_enough_steps |= self.sampled and self.steps >= _SLICES
        self.failures = Failures()
        made: Accounts = {}
        self.verdict, found, *_ = answer(self.ranks, self.failures, made)
        for account in with_stacks(self.ranks, made):
            self.failures.attempt("the functions", partial(self._add_functions, account), None)
        if wanted is not None:  # whether a rank is late shows only beside the others
            chosen = {None, *(rank.rank.number for rank in self.ranks)}
            found = answer(every_rank, self.failures, {}).findings
            found = tuple(each for each in found if each.rank in chosen)
        self.findings = found
        self.lengths = tails.step_lengths(self.ranks)

    def steps_of(self, kind: str) -> int:
        """All steps have a length, but only those with operators have the rest."""
        return self.steps if kind == "step" else self._detailed_steps

    def _add_samples(self, rank: RankTime) -> None:
        """Each slice is scaled to 1 s."""
        for part in _stretches(rank):
            self.steps = self._detailed_steps = self.steps + 1
            samples = [rank.samples[at] for at in part]
            counts = Counter({("step", "step"): len(part)})
            counts.update(("phase", PHASE_TITLES[phase_of(sample.stack)]) for sample in samples)
            for key, count in counts.items():
                self.tallies[key].add(np.array([1e9 * count / len(part)]))

    def _add_steps(self, rank: RankTime) -> None:
        detailed = self._detailed(rank)
        self.steps += len(rank.lengths)
        self._detailed_steps += int(detailed.sum())
        self.tallies["step", "step"].add(rank.lengths)
        for name, times in rank.phase_times.items() if rank.has_host else ():
            self.tallies["phase", PHASE_TITLES[name]].add(times[detailed])
        self._add_calls(rank, detailed)

    def _add_functions(self, account: Account) -> None:
        rank, steps = account.rank, len(account.rank.lengths)
        starts, scale, kept = rank.steps.start, np.full(steps, steps), self._detailed(rank)
        if self.sampled:
            starts = np.array([rank.samples[part[0]].time for part in _stretches(rank)])
            scale = 1e9 / np.maximum(np.diff(starts, append=rank.steps.end[-1]), 1)
            kept = np.ones(len(starts), np.bool_)
        for line, slices in host_code(account).items():
            step = np.maximum(np.searchsorted(starts, times_of(slices), "right") - 1, 0)
            times = np.bincount(step, [each.ns for each in slices], len(starts)) * scale
            if kept.any():
                self.tallies["function", function_label(line)].add(times[kept])

    def _detailed(self, rank: RankTime) -> Mask:
        return rank.has_operators if self.has_operators else np.ones_like(rank.has_operators)

    def _add_calls(self, rank: RankTime, detailed: Mask) -> None:
        calls, steps = rank.calls, len(rank.lengths)
        # Workers can run outside the steps, so a call counts for the last step that began before
        # it, or before its launch.
        start = calls.start.copy()
        if rank.device:
            start[calls.having(*ON_DEVICE)] = rank.device.launches.start
        step = np.maximum(np.searchsorted(rank.steps.start, start, "right") - 1, 0)
        calls, step = calls.take(detailed[step]), step[detailed[step]]
        cells, cell = np.unique(calls.callee.astype(np.int64) * steps + step, return_inverse=True)
        times = np.bincount(cell, calls.self_time).astype(np.float64)
        counts = np.bincount(calls.callee, calls.counted)
        used, first = np.unique(cells // steps, return_index=True)
        for at, own in zip(used, np.split(times, first[1:]), strict=False):
            tally = self.tallies[OP_KINDS[rank.callees[at].role], rank.callees[at].name]
            tally.add(own)
            tally.calls = (tally.calls or 0) + int(counts[at])


def _stretches(rank: RankTime) -> list[Ints]:
    """The indices of the samples of each slice."""
    return list(filter(len, np.array_split(np.arange(len(rank.samples)), _SLICES)))


def diff(a: Trace, b: Trace, rank_a: int | None = None, rank_b: int | None = None) -> Diff:
    """What takes longer or shorter in a step of `b` than in one of `a`.

    A rank is given by its number, or else its pid. Without one, the steps of all ranks are pooled.
    """
    before, after = _Side(loaded(a), rank_a), _Side(loaded(b), rank_b)
    if before.sampled != after.sampled:
        raise Invalid(
            "One side has only stack samples, and the other has operators, so their times do not "
            "compare. Take both with --sample, or both without."
        )
    keys = dict.fromkeys([*before.tallies, *after.tallies])
    step, *rest = (_compare(key, before, after) for key in keys)
    tail = tails.compare(before.lengths, after.lengths)
    by_tail = (
        tail and tail.significance == "change" and tails.explains(before.lengths, after.lengths)
    )
    if by_tail or tails.have_shifted(before.lengths, after.lengths):
        step = _compare(("step", "step"), before, after, is_certain=True)
    if lopsided := before.has_operators != after.has_operators:
        rest = [each for each in rest if each.kind == "phase" and each.name in _FROM_SCOPES]
    changes = sorted(
        (change for change in rest if change.kind != "phase"),
        key=lambda change: (change.significance != "change", -abs(change.delta_ms)),
    )
    warnings = [printable(text) for text in dict.fromkeys((*a.warnings, *b.warnings))]
    if not (before.sampled or (before.numbered_steps and after.numbered_steps)):
        warnings.append("a trace with no steps is compared whole, as if it were one step")
    for letter, side in (("A", before), ("B", after)):
        lacks = (*caveats.warnings(side.ranks), *side.failures.warnings)
        warnings += [f"in {letter}, {text}" for text in lacks]
    if lopsided:
        warnings.append("so only the step, and the phases that scopes show, are compared")
    if unequal := _unequal_options(before, after):
        warnings.append(f"the captures differ in {unequal}, and so in the profiler's own cost")
    found = findings.compare(before.findings, after.findings)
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
        sampled=before.sampled,
        tail=tail,
        memory=memory.compare(
            memory.measure(a, [each.rank for each in before.ranks]),
            memory.measure(b, [each.rank for each in after.ranks]),
        ),
        findings=found,
    )


def _side(side: _Side) -> Side:
    return Side(steps=side.numbered_steps, verdict=side.verdict, tail=tails.measure(side.lengths))


def _compare(
    key: tuple[str, str],
    before: _Side,
    after: _Side,
    is_certain: bool = False,
) -> Change:
    """`is_certain` says that the spread of the steps is itself the change, and is no noise."""
    a, b = before.tallies.get(key, _Tally()), after.tallies.get(key, _Tally())
    a_steps, b_steps = before.steps_of(key[0]), after.steps_of(key[0])
    a_ms, b_ms = a.total / a_steps, b.total / b_steps
    noise: float | None = None
    significance: Significance = "unknown"
    if before.has_enough_steps and after.has_enough_steps and min(a_steps, b_steps) > 1:
        error = sqrt(a.variance_of_mean(a_steps) + b.variance_of_mean(b_steps))
        # As in Student's t, a spread that comes from few steps is itself uncertain.
        error *= 1 + 2 / (min(a_steps, b_steps) - 1)
        # A few very slow steps inflate the error. If the two sides' ranges do not even overlap, the
        # change is real whatever the error.
        disjoint = a.always_above(b, a_steps) or b.always_above(a, b_steps)
        if is_certain or (disjoint and min(a_steps, b_steps) >= _MIN_STEPS_FOR_RANGES):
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
    a_calls, b_calls = (a.calls or 0) / a_steps, (b.calls or 0) / b_steps
    return replace(change, a_calls=a_calls, b_calls=b_calls)


def _select(ranks: list[RankTime], wanted: int | None) -> list[RankTime]:
    if wanted is None:
        return ranks
    chosen = [rank for rank in ranks if rank.rank.number == wanted]
    if chosen := chosen or [rank for rank in ranks if rank.rank.pid == wanted]:
        return chosen
    labels = ", ".join(rank.label for rank in ranks[:16]) + (", …" if len(ranks) > 16 else "")
    raise NotFound(f"The trace has no rank {wanted}. It has {labels}.")


def _unequal_options(before: _Side, after: _Side) -> str:
    a, b = before.ranks[0].rank.options, after.ranks[0].rank.options
    if a is None or b is None:
        return ""
    return ", ".join(
        f"--{name}" for name in _COSTLY_OPTIONS if getattr(a, name) != getattr(b, name)
    )
