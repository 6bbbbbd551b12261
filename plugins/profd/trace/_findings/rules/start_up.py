"""The job is importing libraries, which says nothing of its later steps."""

from __future__ import annotations

from collections.abc import Iterator

from profd._diagnosis import places
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import State
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import name_of


@rule("start-up", Tier.MECHANISM, Need.STACKS)
def importing(account: Account) -> Iterator[Claim]:
    slices = account.select(
        test=lambda each: each.state is not State.COMPILING and places.is_importing(each.stack)
    )
    yield Claim(
        slices=slices,
        removes=1.0,
        cause="start-up",
        kind="unclear",
        what="Importing takes",
        headline=f"This is start-up: {name_of(account.where(slices))} imports libraries.",
        advice="Import them before the first step.",
        doubtful=True,
    )
