"""What a window is too short to show: rare long steps, and steps that grow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from profd._diagnosis.frames import parse_place
from profd.model._records import is_past
from profd.trace._analysis.account import Account
from profd.trace._analysis.facts import Activity
from profd.trace._analysis.slices import ON_CORE, total
from profd.trace._analysis.thresholds import MIN_STEPS, MOST, SIGNIFICANT, TIME_SLICE_NS
from profd.trace._findings import known_costs
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import name_of, time_text

_RARE_FACTOR = 3
_BY_ACTIVITY = {
    "evaluation": known_costs.EVALUATION,
    "checkpoint": known_costs.CHECKPOINT,
    "logging": known_costs.LOGGING,
    "other": known_costs.PERIODIC,
}
_BEYOND_DRIFT = 2.5
"""A shared machine's speed drifts by up to a factor of two, with nothing to show for it."""


@rule("periodic and growing costs", Tier.JOB, Need.FACTS)
def rare_costs(account: Account) -> Iterator[Claim]:
    """The account of the whole run is surer than a window about what comes rarely."""
    whole, steps = account.facts.goodput, account.facts.history.last_step
    options = account.rank.rank.options
    if options and is_past(options) and not account.rank.by_clock:  # its history ends before it
        steps += len(account.rank.numbers)
    run = whole.wall_s - sum(each.seconds for each in whole.activities if each.kind == "startup")
    named_any = False
    for kind, wording in _BY_ACTIVITY.items() if steps and run > 0 else ():
        periodic = [a for a in whole.activities if a.kind == kind and _is_periodic(a, run, steps)]
        top = max(periodic, key=lambda each: each.seconds, default=None)
        if top is None or not (place := parse_place(top.where or "")):
            continue
        seconds = top.seconds if kind == "other" else sum(each.seconds for each in periodic)
        period = steps * (1 - min(max(top.last_end_s or 0, 0) / run, 0.5)) / top.stretches
        fact = (
            f"It has taken {seconds:.1f} s of the {run:.1f} s since start-up "
            f"({seconds / run:.0%}), in {top.stretches:,} runs: about every {period:.0f} steps. "
            f"That time's mean step is {time_text(run / steps * 1e9)}, and "
            "`profctl goodput` has the rest."
        )
        lost = _exposed(account, min(max(seconds, 0), run) / steps * 1e9)
        named_any |= lost >= SIGNIFICANT * run / steps * 1e9
        claim = wording.claim(
            name_of(place),
            saves=wording.removes * lost,
            step=run / steps * 1e9,
            period=steps / top.stretches,
            place=place,
            evidence=[fact],
        )
        yield replace(claim, refine=partial(_with_window, account, claim))
    if not named_any:
        yield from _long_steps(account)


def _is_periodic(activity: Activity, run_s: float, steps: int) -> bool:
    count = activity.stretches
    return 2 <= count <= steps / 2 and (activity.last_end_s or 0) <= 2 * run_s / count


def _exposed(account: Account, host_ns: float) -> float:
    """Of host time in each step before the capture. The device may have worked through it."""
    pace, rank = account.pace, account.rank
    if rank.by_events:  # goodput has left out what the device hid
        return host_ns
    if rank.device and len(pace.before):
        return max(min(host_ns, float(pace.before.mean()) - pace.usual), 0)
    return 0 if rank.device or rank.unseen_device else host_ns


def _with_window(account: Account, claim: Claim, other: Claim) -> Claim | None:
    """The window has many more samples to name the line by, and the run says how often it comes."""
    same = other.cause == claim.cause or name_of(other.place) == name_of(claim.place)
    under = (s for s in other.slices if any(name_of(f) == name_of(claim.place) for f in s.stack))
    if other.cause != claim.cause and total(under) > MOST * total(other.slices):
        return other  # the window has told what that function does
    if account.facts.history.interrupted and not other.period:
        return claim  # the window's gains are not those of a real step
    if not (same or (claim.cause == "periodic" and other.period)):
        return None
    is_rare = len(account.long_steps_holding(other.slices)) < MIN_STEPS
    if not (same and other.period and is_rare and claim.saves) or account.rank.device:
        return other
    return replace(other, saves=claim.saves, step=claim.step, evidence=claim.evidence)


def _long_steps(account: Account) -> Iterator[Claim]:
    """The history has long steps, and nothing says what they do."""
    pace = account.pace
    if pace.long.any():
        return
    long = pace.before >= max(_RARE_FACTOR * pace.usual, 2 * TIME_SLICE_NS)
    collecting = pace.collecting >= MOST * (pace.before - pace.usual)
    for chosen, is_gc in ((long & collecting, True), (long & ~collecting, False)):
        found = pace.recurrence_of(np.flatnonzero(chosen))
        if not (found.regular and found.ongoing):
            continue
        step = float(pace.before.mean())
        lost = float((pace.before[chosen] - pace.usual).sum()) / len(pace.before)
        yield Claim(
            cause="gc" if is_gc else "periodic",
            kind="gc" if is_gc else "unclear",
            headline=f"One step in {found.period:.0f} is far longer, and this capture has none.",
            advice="Garbage collection fills those steps: call gc.freeze() after start-up."
            if is_gc
            else f"Capture again with --pa {found.period + 1:.0f}, to see what that step runs.",
            saves=0.9 * _exposed(account, min(lost, found.excess / found.period)),
            step=step,
            period=found.period,
            evidence=[
                f"{found.times} steps before the capture took about "
                f"{time_text(found.excess + pace.usual)}, against a usual {time_text(pace.usual)}. "
                f"With them the mean step is {time_text(step)}. The tables leave them out."
            ],
            refine=lambda other: other if other.period and (other.place or other.slices) else None,
        )


@rule("periodic and growing costs", Tier.JOB)
def growth(account: Account) -> Iterator[Claim]:
    if (ends := account.pace.growth()) is None or account.rank.runs_ahead:
        return
    first, last = ends
    beyond_drift = (
        last >= _BEYOND_DRIFT * first and account.facts.usage.unscheduled_share < SIGNIFICANT
    )
    if not (beyond_drift or _has_more_operators(account)):
        return
    claim = Claim(
        cause="growing",
        kind="unclear",
        headline="Each step is slower than the last.",
        advice="Something accumulates from step to step. Keep a running total or a bounded window "
        "instead of a growing list or tensor, and detach() what is carried over.",
        slices=[each for each in account.slices if each.state in ON_CORE],
        saves=min(last - first, 0.9 * account.step),
        evidence=[f"Steps have grown steadily, from {time_text(first)} to {time_text(last)}."],
    )

    def refine(other: Claim) -> Claim | None:
        if other.period or other.on_machine or (other.saves or 0) < MOST * (claim.saves or 0):
            return None
        return replace(other.after(claim), cause=claim.cause)

    yield replace(claim, refine=refine)


def _has_more_operators(account: Account) -> bool:
    """Whether the recorded steps do more and more, which no machine could make them."""
    rank = account.rank
    steps = rank.steps.holding(account.operators.start)
    counts = np.bincount(steps[steps >= 0], minlength=len(rank.lengths))[rank.has_operators]
    return len(counts) >= MIN_STEPS and bool((np.diff(counts) > 0).mean() > 1 - SIGNIFICANT)
