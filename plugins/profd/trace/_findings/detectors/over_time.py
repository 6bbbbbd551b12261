"""What a window is too short to show: rare long steps, and steps that grow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from profd.trace._analysis.account import RUNNING
from profd.trace._analysis.facts import Activity
from profd.trace._findings.detectors.functions import EVALUATION
from profd.trace._findings.evidence import Candidate, Evidence, function_in, name_in
from profd.trace._findings.known_costs import CHECKPOINT, LOGGING
from profd.trace._findings.wording import Wording, time_text

_RARE_FACTOR = 3
_MIN_RARE_NS = 50_000_000
_BY_ACTIVITY = {
    "evaluation": EVALUATION,
    "checkpoint": CHECKPOINT,
    "logging": LOGGING,
    "other": Wording(
        "periodic",
        "host-code",
        0.9,
        "{} stalls the job from time to time.",
        "Run {} less often, make it cheaper, or move it to another process.",
    ),
}


def goodput(seen: Evidence) -> None:
    """The agent's account of the whole run is surer than a window about what comes rarely."""
    whole, steps = seen.facts.goodput, seen.facts.history.last_step
    run = whole.wall_s - sum(each.seconds for each in whole.activities if each.kind == "startup")
    for kind, wording in _BY_ACTIVITY.items() if steps and run > 0 else ():
        places = [a for a in whole.activities if a.kind == kind and _is_periodic(a, run, steps)]
        top = max(places, key=lambda each: each.seconds, default=None)
        if top is None or not top.where:
            continue
        seconds = top.seconds if kind == "other" else sum(each.seconds for each in places)
        name = name_in(top.where)
        period = steps * (1 - min((top.last_end_s or 0) / run, 0.5)) / top.stretches
        candidate = Candidate(
            cause=wording.cause,
            kind=wording.kind,
            headline=wording.headline.format(name),
            advice=wording.advice.format(name),
            saves=wording.gain * seconds / steps * 1e9,
            where=top.where,
            evidence=(
                f"It has taken {seconds:.1f} s of the {run:.1f} s since start-up "
                f"({seconds / run:.0%}), in {top.stretches:,} runs: about every "
                f"{period:.0f} steps. `profctl goodput` has the rest.",
            ),
            period=steps / top.stretches,
        )
        if seen.facts.history.interrupted:  # the window's gains are not those of a real step
            seen.found = [c for c in seen.found if c.period and c.cause != wording.cause]
        same = [
            c
            for c in seen.found
            if c.cause == candidate.cause or function_in(c.where) == function_in(top.where)
        ]
        if (kind == "other" and any(c.period for c in seen.found)) or any(
            not c.period for c in same
        ):
            continue
        # The window has many more samples to name the line by, and the run says how often.
        if same:
            candidate = replace(same[0], saves=candidate.saves, evidence=candidate.evidence)
        if seen.add(candidate, mean_step=run / steps * 1e9):
            seen.found = [each for each in seen.found if each not in same[:1] or each is candidate]


def _is_periodic(activity: Activity, run_s: float, steps: int) -> bool:
    count = activity.stretches
    return 2 <= count <= steps / 2 and (activity.last_end_s or 0) <= 2 * run_s / count


def long_steps(seen: Evidence) -> None:
    """The history has long steps, and nothing says what they do."""
    pace = seen.pace
    long = pace.before[pace.before >= max(_RARE_FACTOR * pace.usual, _MIN_RARE_NS)]
    if len(long) < 2 or any(each.period for each in seen.found):
        return
    found = pace.recurrence(float(np.median(long)) - pace.usual)
    if not (found.regular and found.ongoing) or pace.long.any():
        return
    collecting = 2e3 * sum(seen.facts.history.gc_us) >= float((long - pace.usual).sum())
    seen.add(
        Candidate(
            cause="gc" if collecting else "periodic",
            kind="gc" if collecting else "unclear",
            headline=f"One step in {found.period:.0f} is far longer, and the window has none.",
            advice="Garbage collection fills those steps: call gc.freeze() after start-up."
            if collecting
            else f"Capture again with --pa {found.period + 1:.0f}, to see what that step runs.",
            saves=0.9 * found.excess / found.period,
            evidence=(
                f"{found.times} recent steps took about {time_text(found.excess + pace.usual)}, "
                f"against a usual {time_text(pace.usual)}.",
            ),
            period=found.period,
        ),
        mean_step=pace.usual + found.excess / found.period,
    )


def growth(seen: Evidence) -> None:
    if (ends := seen.pace.growth()) is None:
        return
    first, last = ends
    fact = f"Steps have grown steadily, from {time_text(first)} to {time_text(last)}."
    advice = (
        "Something accumulates from step to step. Keep a running total or a bounded window instead "
        "of a growing list or tensor, and detach() what is carried over."
    )
    steady = [each for each in seen.found if not each.period and each.where]
    top = max(steady, key=lambda each: each.saves, default=None)
    if top and 2 * top.saves >= last - first:
        seen.found[seen.found.index(top)] = replace(
            top,
            cause="growing",
            headline=f"Each step is slower than the last. {top.headline}",
            evidence=(fact, *top.evidence),
            advice=f"{advice} {top.advice}",
        )
    elif not seen.found and last >= 1.5 * first:
        seen.add(
            Candidate(
                cause="growing",
                kind="unclear",
                headline="Each step is slower than the last.",
                advice=f"{advice} `profctl diff` of two captures, a while apart, shows what grows.",
                saves=min(last - first, 0.9 * seen.step),
                where=seen.where(each for each in seen.account.slices if each.state in RUNNING),
                evidence=(fact,),
            )
        )
