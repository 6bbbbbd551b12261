"""Ranks the findings, and has the verdict tell of the first. docs/slow.md has the rules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from profd.model.summary import Finding, Line, Verdict
from profd.trace._analysis.account import Account, State
from profd.trace._analysis.device.unknown import describe, unknown_spans
from profd.trace._analysis.phases import MIN_STEPS
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._findings.detectors import (
    compiler,
    functions,
    loading,
    memory,
    modes,
    over_time,
    process,
    threads,
    training,
)
from profd.trace._findings.detectors import ranks as across_ranks
from profd.trace._findings.device import ranking as device
from profd.trace._findings.evidence import FEW_SAMPLES, Candidate, Evidence, name_in
from profd.trace._findings.failures import UNJUDGED, Failures
from profd.trace._findings.from_verdict import from_verdict
from profd.trace._findings.spikes import add_servers_spike, idle_verdict, with_spike
from profd.trace._findings.unseen_device import with_caveat
from profd.trace._findings.verdict import judge
from profd.trace._findings.wording import how_to_record, time_text
from profd.trace._model import printable

Detector = Callable[[Evidence], None]
Explanation = TypeVar("Explanation", Finding, Verdict)

DETECTORS: tuple[Detector, ...] = (
    compiler.recompiles,
    process.garbage_collection,
    threads.gil,
    loading.loader,
    threads.other_thread,
    threads.event_loop,
    across_ranks.object_collectives,
    across_ranks.collectives,
    modes.anomaly_mode,
    modes.tracer,
    compiler.graph_breaks,
    modes.recomputation,
    training.batch_loop,
    training.retained_graph,
    modes.training_mode,
    modes.unfused_attention,
    training.slow_paths,
    modes.unused_graph,
    functions.functions,
    modes.float64,
    training.optimizer,
    training.unused_gradients,
    modes.emulated_precision,
    modes.denormals,
    modes.mkldnn_off,
    modes.padding,
    training.small_operators,
    process.page_faults,
    process.cores,
    over_time.goodput,
    over_time.long_steps,
    over_time.growth,
    across_ranks.imbalance,
)
"""In order: the more specific a cause, the sooner it may explain the time."""
# With a device, the host's time need not hold the job up. These are true all the same.
_WITH_DEVICE: tuple[Detector, ...] = (compiler.recompiles, over_time.goodput, over_time.long_steps)

_BY_PHASES = ("input", "host code", "garbage collection", "small operators")
_BY_ACCOUNT = (
    "input",
    "each function's time",
    "other threads and the GIL",
    "cores and quota",
    "page faults",
    "garbage collection",
    "the optimizer",
    "types and modes",
    "recompiles",
    "periodic and growing costs",
)
_MAX_FINDINGS = 5
_UNKNOWN_SHARE = 0.02
_INCOMPLETE = "Part of the analysis failed, so there may be another cause, or a more exact one."


class Answer(NamedTuple):
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    lines: tuple[Line, ...] = ()
    checked: tuple[str, ...] = ()


def answer(ranks: list[RankTime], failures: Failures) -> Answer:
    """If a part of it fails, the others' findings stand, but no job is called healthy."""
    earlier = len(failures.warnings)
    timed = failures.attempt("the verdict", lambda: _about_time(ranks, failures), Answer(UNJUDGED))
    found = failures.attempt("the growth of memory", lambda: _with_growth(timed, ranks), timed)
    if len(failures.warnings) == earlier:
        return found
    if not found.findings:
        return Answer(UNJUDGED, lines=found.lines)
    first, *rest = found.findings
    return Answer(_incomplete(found.verdict), (_incomplete(first), *rest), found.lines)


def _incomplete(found: Explanation) -> Explanation:
    return msgspec.structs.replace(found, evidence=(*found.evidence, _INCOMPLETE))


def _with_growth(found: Answer, ranks: list[RankTime]) -> Answer:
    if (growth := memory.growth(ranks)) is None:
        return found
    verdict = found.verdict if found.findings else growth.verdict()
    return found._replace(verdict=verdict, findings=(*found.findings, growth.finding()))


def _about_time(ranks: list[RankTime], failures: Failures) -> Answer:
    if unknown := _mostly_unknown(ranks):
        return Answer(unknown)
    verdict = failures.attempt("the verdict by phases", lambda: judge(ranks), UNJUDGED)
    if not (ranks := [rank for rank in ranks if rank.has_host or rank.device]):
        return Answer(verdict)
    rank = across_ranks.pace_setter(ranks)
    between = ("balance between ranks", "collectives") * (len(ranks) > 1)
    about_device = partial(_about_device, ranks, verdict, between, failures)
    if answered := failures.attempt("the device's findings", about_device, None):
        return answered
    if not _is_surveyed(rank):
        has_stacks = rank.samples or rank.serving or len(rank.python_rows)
        lines = Account(rank).lines() if has_stacks and not rank.without_operators else ()
        verdict, found = with_spike(verdict, from_verdict(verdict, ranks), ranks)
        findings = tuple(each.finding() for each in found)
        return Answer(
            verdict, findings, lines, (*_BY_PHASES, *between) * (verdict.kind != "unclear")
        )
    seen = Evidence(rank, [other for other in ranks if other is not rank])
    on_device = bool(rank.device or rank.unseen_device)
    failures.detect((*(_WITH_DEVICE if on_device else DETECTORS), add_servers_spike), seen)
    # The phases are exact, so they can show a stall that too few samples cannot.
    if not (seen.found or seen.once) and (on_device or seen.account.sample_count < FEW_SAMPLES):
        seen.found = from_verdict(verdict, ranks)
        seen.caveats = [] if on_device else seen.caveats
    ranked = sorted(seen.found, key=lambda each: -each.saves)[:_MAX_FINDINGS]
    if ranked:
        whose = [f"These figures are of {rank.label}."] * (len(ranks) > 1 and not on_device)
        whose = [each for each in whose if each not in ranked[0].evidence]
        stalls = [f"Besides, {_stalled_once(each)}" for each in seen.once]
        first = replace(ranked[0], evidence=(*ranked[0].evidence, *whose, *stalls, *seen.caveats))
        ranked[0], verdict = first, first.verdict()
    elif not on_device:
        verdict = _without_findings(seen, verdict)
    checked = (*_BY_PHASES, "recompiles", "periodic costs") if on_device else _BY_ACCOUNT
    findings = tuple(each.finding() for each in ranked)
    return Answer(verdict, findings, seen.account.lines(), (*checked, *between))


def _about_device(
    ranks: list[RankTime], by_phases: Verdict, between: tuple[str, ...], failures: Failures
) -> Answer | None:
    if not (shown := device.pace_setter(ranks, by_phases)):
        return None
    others = _beside_device(shown.rank, failures)
    found, verdict = device.judge_device(shown, ranks, by_phases, others, failures)
    findings = tuple(each.finding() for each in found[:_MAX_FINDINGS])
    checked = (*device.CHECKED, *between) * (bool(found) or verdict.kind != "unclear")
    return Answer(with_caveat(verdict, ranks), findings, shown.lines(), checked)


def _is_surveyed(rank: RankTime) -> bool:
    """Whether it has all that the account and the detectors read."""
    noted = rank.facts.threads and rank.numbers and (rank.samples or rank.serving)
    return bool(noted and rank.host.having(Role.OPERATOR).any() and not rank.without_operators)


def _beside_device(rank: RankTime, failures: Failures) -> list[Candidate]:
    if not _is_surveyed(rank):
        return []
    seen = Evidence(rank)
    failures.detect(_WITH_DEVICE, seen)
    return sorted(seen.found, key=lambda each: -each.saves)


def _mostly_unknown(ranks: list[RankTime]) -> Verdict | None:
    """Such spans may be a device's, and then the host's time would mislead."""
    if not ranks or any(rank.device for rank in ranks):
        return None
    trace = ranks[0].trace
    rows = unknown_spans(trace)
    if trace.events.duration[rows].sum() < _UNKNOWN_SHARE * ranks[0].total:
        return None
    return Verdict(
        headline="The trace shows a device that profd does not know, so it cannot be judged.",
        evidence=(printable(f"It has {describe(trace, rows)}."),),
        advice="Look at its timeline, with `profctl open`, or use that device's own profiler.",
    )


def _without_findings(seen: Evidence, by_phases: Verdict) -> Verdict:
    rank, verdict = seen.rank, by_phases
    idle = seen.share(each for each in seen.account.slices if each.state is State.IDLE)
    if seen.once:
        verdict = _once(max(seen.once, key=lambda each: each.saves), rank)
    elif idle >= 0.5:
        verdict = idle_verdict(seen.share_text(idle * seen.mean_step))
    elif len(seen.pace.lengths) < MIN_STEPS and not rank.by_clock:
        verdict = Verdict(
            headline="No cause was found, but there are too few steps to rule one out.",
            advice=f"{how_to_record(rank, 'steps')} to settle it.",
        )
    elif verdict.kind not in ("compute-bound", "overhead-bound"):
        computing = seen.share(s for s in seen.account.slices if s.state is State.ARITHMETIC)
        verdict = Verdict(
            kind="compute-bound" if computing >= 0.5 else "unclear",
            headline="No single cause stands out.",
            evidence=(f"Arithmetic takes {seen.share_text(computing * seen.mean_step)}.",),
            advice="The table of lines shows where the step goes.",
        )
    batch = ", ".join(map(str, seen.facts.batch))
    heaviest = [
        f"The heaviest line is {line.where}, with {seen.share_text(line.step_ms * 1e6)}."
        for line in seen.account.lines()[:1]
        if line.where and not seen.once
    ]
    more = (*heaviest, *[f"A batch is {batch}."] * bool(batch), *seen.caveats)
    return msgspec.structs.replace(verdict, evidence=(*verdict.evidence, *map(printable, more)))


def _stalled_once(stall: Candidate) -> str:
    return f"{name_in(stall.where)} stalled the job once, for {time_text(stall.saves)}."


def _once(stall: Candidate, rank: RankTime) -> Verdict:
    """One slow step settles nothing: it may be a checkpoint that comes once an hour."""
    return replace(
        stall,
        headline=_stalled_once(stall),
        advice=f"{how_to_record(rank, 'longer')} to see whether it recurs. If so: {stall.advice}",
    ).verdict()
