"""Chooses the rank to judge, and turns its judgement into the findings and the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from profd._diagnosis import places
from profd._diagnosis.frames import line_label
from profd.model._records import is_past
from profd.model.summary import Finding, Line, Verdict, VerdictKind
from profd.trace._analysis.account import Account
from profd.trace._analysis.lines import lines
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.ranks import active_ranks
from profd.trace._analysis.slices import total
from profd.trace._analysis.thresholds import MOST, SIGNIFICANT
from profd.trace._analysis.waits import waiting_ranks
from profd.trace._findings import caveats, verdicts
from profd.trace._findings.engine import Judgement
from profd.trace._findings.failures import UNJUDGED, Failures
from profd.trace._findings.moments import moment_of
from profd.trace._findings.rule import Claim
from profd.trace._findings.wording import how_to_record, name_of, time_text
from profd.trace._model import Frame, printable

Explanation = TypeVar("Explanation", Finding, Verdict)

_MAX_FINDINGS = 5
_MAX_JUDGED = 8
_INCOMPLETE = "Part of the analysis failed, so there may be another cause, or a more exact one."


class Answer(NamedTuple):
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    lines: tuple[Line, ...] = ()
    checked: tuple[str, ...] = ()


Accounts = dict[RankTime, Account]


def answer(ranks: list[RankTime], failures: Failures, made: Accounts) -> Answer:
    """If a part of it fails, the others' findings stand, but no job is called healthy.

    It leaves the accounts that it has made in `made`.
    """
    earlier = len(failures.warnings)
    found = failures.attempt(
        "the verdict", lambda: _answer(ranks, failures, made), Answer(UNJUDGED)
    )
    if len(failures.warnings) == earlier:
        return found
    if not found.findings:
        return Answer(UNJUDGED, lines=found.lines)
    first, *rest = found.findings
    first = replace(first, evidence=(*first.evidence, _INCOMPLETE))
    return Answer(_verdict(first, found.verdict.kind), (first, *rest), found.lines)


def _answer(every_rank: list[RankTime], failures: Failures, made: Accounts) -> Answer:
    ranks = [rank for rank in active_ranks(every_rank) if rank.has_host or rank.device]
    if unfit := verdicts.unfit(every_rank, ranks):
        return Answer(unfit)
    judged = [
        Judgement(Account(rank, [other for other in ranks if other is not rank]), failures)
        for rank in _pace_setters(ranks)
    ]
    made.update((each.account.rank, each.account) for each in judged)
    best = max(judged, key=_loss)
    account, table = best.account, lines(best.account)
    notes, more_advice = caveats.of(best, ranks)
    if spoiled := verdicts.spoiled(account):
        return Answer(_with(spoiled, notes, more_advice), lines=table)
    findings = [_finding(account, claim) for claim in best.found[:_MAX_FINDINGS]]
    for at, each in enumerate(findings):  # name the rank if the others lack the cause
        if any(all(claim.cause != each.cause for claim in other.found) for other in judged):
            findings[at] = replace(each, rank=account.rank.rank.number)
    doubts = sorted(best.doubts, key=lambda each: -(each.saves or 0))
    if doubts and _is_taken_for(account, doubts[0]):  # the other steps are too few to judge by
        stall_ms = (doubts[0].saves or 0) / len(account.rank.lengths) / 1e6
        findings = findings if any(each.saves_ms > MOST * stall_ms for each in findings) else []
    if findings and (findings[0].saves_ms or not doubts):
        besides = [f"Besides, {_doubt(each)}" for each in doubts]
        findings[0] = _with(findings[0], [*besides, *notes], more_advice)
        verdict = _verdict(findings[0], _kind(account, best.found[0]))
    elif doubts:
        first = _finding(account, doubts[0])
        advice = f"{how_to_record(account.rank, 'longer')} to see whether it recurs. If so: "
        first = replace(first, headline=printable(_doubt(doubts[0])), advice=advice + first.advice)
        verdict = _with(_verdict(first, "unclear"), notes, more_advice)
    else:
        verdict = _with(verdicts.without_findings(best, table), notes, more_advice)
    return Answer(verdict, tuple(findings), table, tuple(best.checked))


def _is_taken_for(account: Account, stall: Claim) -> bool:
    """Past steps that are mostly one stall, as an incident's are, have been asked about that."""
    options = account.rank.rank.options
    return bool(options and is_past(options)) and (stall.saves or 0) > MOST * account.rank.total


def _pace_setters(ranks: list[RankTime]) -> list[RankTime]:
    """The rank that waits least for the others or, if they do not wait, the slowest few."""

    def waited(rank: RankTime) -> float:
        if rank.by_events:  # a device that waits in a collective counts as busy
            return rank.by_events.busy.total / rank.total
        # A rank whose device is not shown has unknown waits. It is chosen if the others wait.
        unknown = SIGNIFICANT if rank.unseen_device and any(each.device for each in ranks) else 0
        return float(rank.per_step(rank.collective_waits).sum()) / rank.total + unknown

    if waiting_ranks(ranks) or any(rank.device or rank.unseen_device for rank in ranks):
        return [min(ranks, key=waited)]
    return sorted(ranks, key=lambda rank: -rank.total / len(rank.lengths))[:_MAX_JUDGED]


def _loss(judged: Judgement) -> tuple[float, float]:
    found, doubts = ([c.saves or 0 for c in claims] for claims in (judged.found, judged.doubts))
    return max(found, default=0) / max(judged.account.step, 1), max(doubts, default=0)


def _finding(account: Account, claim: Claim) -> Finding:
    own, library = _places(account, claim)
    evidence = list(claim.evidence)
    if own and library:
        evidence.append(
            f"In the library that does this work, the heaviest line is {line_label(library)}."
        )
    where = own or library
    return Finding(
        cause=claim.cause,
        headline=printable(claim.headline),
        where=where and printable(line_label(where)),
        rank=claim.rank,
        saves_ms=(claim.saves or 0) / 1e6,
        evidence=tuple(map(printable, evidence)),
        advice=printable(claim.advice),
        moment=moment_of(account, claim, has_place=bool(where)),
    )


def _places(account: Account, claim: Claim) -> tuple[Frame | None, Frame | None]:
    """The job's own line, where the remedy goes, and the library's if the time is spent there."""
    if claim.place and places.is_own(claim.place):
        return claim.place, None
    if claim.on_machine:
        return account.mention(*claim.settings), None
    spent = claim.place or account.where(claim.slices)
    library = spent if spent and not places.is_own(spent) else None
    own = account.mention(*claim.settings) or (None if library else spent)
    if own is None and library:
        slices = claim.slices or account.slices
        callers = [(line, s.ns) for s in slices if (line := account.places.own_line(s.stack))]
        own = places.heaviest_line(callers)
    return own, library


def _kind(account: Account, claim: Claim) -> VerdictKind:
    """The host's work says nothing of what bounds a device that waits, or that is not shown."""
    on_host = total(each for each in claim.slices if each.on_host) > MOST * total(claim.slices)
    if claim.kind == "compute-bound" and account.rank.knows_idle and on_host:
        return "host-code"
    is_bound = claim.kind in ("compute-bound", "overhead-bound")
    return "host-code" if is_bound and account.rank.is_blind else claim.kind


def _doubt(claim: Claim) -> str:
    if claim.kind == "unclear":
        return claim.headline
    stalled = f"stalled the job once, for {time_text(claim.saves or 0)}."
    if claim.place:
        return f"{name_of(claim.place)} {stalled}"
    return f"{claim.headline} That {stalled}"


def _verdict(found: Finding, kind: VerdictKind) -> Verdict:
    shared = ("rank", "where", "headline", "evidence", "advice", "moment")
    return Verdict(kind=kind, **{name: getattr(found, name) for name in shared})


def _with(found: Explanation, evidence: Sequence[str], advice: str) -> Explanation:
    added: list[str] = [printable(each) for each in evidence]
    advice = f"{found.advice} {advice}".strip()
    return replace(found, evidence=(*found.evidence, *added), advice=advice)
