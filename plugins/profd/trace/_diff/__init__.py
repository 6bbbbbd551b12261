"""Compares two traces, and tells a change in the job from noise and from its machine."""

from __future__ import annotations

from math import exp

from msgspec.structs import replace

from profd.model import Invalid
from profd.model.diff import Change, Diff, Side
from profd.model.summary import PHASE_TITLES
from profd.trace._diff import caveats, findings, lines, memory, tails
from profd.trace._diff.judging import Judge
from profd.trace._diff.measured import Measured
from profd.trace._diff.readings import Kept, Readings
from profd.trace._diff.tallies import LINE, STEP
from profd.trace._model import Trace, loaded, printable

_FROM_SCOPES = [("phase", PHASE_TITLES[name]) for name in ("input_ms", "optimizer_ms", "gc_ms")]


def diff(a: Trace, b: Trace, rank_a: int | None = None, rank_b: int | None = None) -> Diff:
    """What takes longer or shorter in a step of `b` than in one of `a`.

    A rank is given by its number, or else its pid. Without one, the steps of all ranks are pooled.
    """
    before, after = Measured(loaded(a), rank_a), Measured(loaded(b), rank_b)
    if before.sampled != after.sampled:
        raise Invalid(
            "One side has only stack samples, and the other has operators, so their times do not "
            "compare. Take both with --sample, or both without."
        )
    readings = Readings(before, after)
    judge = Judge(before, after, readings, caveats.cost_differs(before, after))
    step, parts = judge.step(), _parts(before, after, judge)
    changes = sorted(
        (change for change in parts if change.kind != "phase"),
        key=lambda change: (change.significance != "change", -abs(change.delta_ms)),
    )
    found = findings.compare(before.findings, after.findings)
    of_traces = map(printable, dict.fromkeys((*a.warnings, *b.warnings)))
    is_alike = before.has_operators == after.has_operators
    return Diff(
        a=_side(before, readings.likely.a, readings.knows_load),
        b=_side(after, readings.likely.b, readings.knows_load),
        step=step.times,
        change=step.change,
        low=step.low,
        high=step.high,
        machine_slowdown=readings.slowdown and exp(readings.slowdown.shown),
        phases=tuple(change for change in parts if change.kind == "phase"),
        changes=tuple(changes),
        warnings=(*of_traces, *caveats.warnings(before, after, found)),
        sampled=before.sampled,
        tail=tails.compare(before.lengths, after.lengths, *readings.most_lost),
        memory=memory.compare(
            memory.measure(a, [each.rank for each in before.ranks]),
            memory.measure(b, [each.rank for each in after.ranks]),
        ),
        findings=found,
        lines=lines.compare(before, after, judge) if is_alike else (),
    )


def _parts(a: Measured, b: Measured, judge: Judge) -> list[Change]:
    keys = [key for key in {**a.tallies.by_key, **b.tallies.by_key} if key != STEP]
    if a.has_operators != b.has_operators:
        keys = [key for key in keys if key in _FROM_SCOPES]
    return [judge.part(k, a.tallies.of(k), b.tallies.of(k)) for k in keys if k[0] != LINE]


def _side(side: Measured, kept: Kept, knows_load: bool) -> Side:
    found = Side(
        steps=side.numbered_steps,
        verdict=side.verdict,
        tail=tails.measure(side.lengths),
        lengths_ms=tuple(side.lengths.tolist()),
        period=side.period,
    )
    if not knows_load:
        return found
    return replace(
        found,
        machine_ms=side.step.value * (1 - kept.step),
        core_wait_ms=side.step.value * min(side.load.likely, side.load.exposed),
        foreign_cores=side.load.foreign,
    )
