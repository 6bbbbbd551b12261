"""A lasting slowdown that the run's history has found. What is new comes first, however small."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from profd._diagnosis.frames import line_label, parse_place, same_function
from profd._diagnosis.history.wording import NEW, headline
from profd.trace._analysis.account import Account
from profd.trace._findings.rule import Claim, Tier, rule

_STALLED = 2
"""Steps that are this much slower still have been captured for another reason."""


@rule("changes of pace", Tier.JOB)
def new_cost(account: Account) -> Iterator[Claim]:
    if (change := account.facts.change) is None:
        return
    before, after = change.before_ms * 1e6, change.after_ms * 1e6
    if not (before + after) / 2 < account.job_step < _STALLED * after:
        return
    place = parse_place(change.where)
    own = [s for s in account.slices if (line := account.places.line(s.stack)) and line == place]
    since = f"{headline(change)} `profctl history` shows it."
    claim = Claim(
        cause=change.cause,
        kind="host-code" if place else "unclear",
        headline=NEW + change.finding,
        advice=change.advice,
        slices=own,
        saves=after - before,
        step=after,
        place=place,
        on_machine=not place,
        evidence=[since],
        urgent=True,
        is_new=True,
    )

    def refine(other: Claim) -> Claim | None:
        found = other.place or account.where(other.slices)
        if not (found and same_function(line_label(found), change.where)):
            return None
        marked = replace(other, headline=NEW + other.headline, evidence=(since, *other.evidence))
        return replace(marked, urgent=True, is_new=True)

    yield replace(claim, refine=refine)
