"""Python's garbage collector pauses the job."""

from __future__ import annotations

from collections.abc import Iterator

from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import State
from profd.trace._findings.rule import Claim, Tier, rule
from profd.trace._findings.wording import time_text


@rule("garbage collection", Tier.MECHANISM)
def collections(account: Account) -> Iterator[Claim]:
    if pauses := account.rank.phases["gc_ms"]:
        longest = time_text(pauses.lengths.max())
        yield Claim(
            slices=account.select(State.GC),
            removes=1.0,
            cause="gc",
            kind="gc",
            what="Collections take",
            headline="Python's garbage collector stops the job.",
            advice="Call gc.freeze() once the model and the data are loaded, and take any "
            "gc.collect() out of the loop. Or call gc.disable(), and collect every few hundred "
            "steps.",
            evidence=[f"The capture has {len(pauses):,}, and the longest took {longest}."],
            exact=True,
        )
