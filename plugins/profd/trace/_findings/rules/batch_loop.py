"""A module is called once for each sample."""

from __future__ import annotations

from collections.abc import Iterator

from profd._diagnosis.places import function_of
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import WORKING, State, total
from profd.trace._analysis.thresholds import DOMINANT
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import name_of
from profd.trace._model import Frame


@rule("small operators", Tier.FUNCTION, Need.OPERATORS, Need.FACTS)
def batch_loop(account: Account) -> Iterator[Claim]:
    for loop in account.facts.loops:
        shape = loop.tensors[0].shape if loop.tensors else (0, 0)
        line = account.places.line(tuple(Frame(*frame) for frame in loop.stack))
        if line is None or not (len(shape) == 1 or shape[:1] == (1,)):
            continue
        slices = [
            each
            for each in account.select(*WORKING)
            if each.phase != "optimizer_ms"
            and function_of(line) in map(function_of, account.places.chain(each.stack))
        ]
        if total(s for s in slices if s.state is State.CALLS) < DOMINANT * total(slices):
            continue  # one large sample may fill the machine by itself
        yield Claim(
            slices=slices,
            removes=0.85,
            cause="python-loop",
            kind="overhead-bound",
            what="That loop and its backward take",
            headline=f"{name_of(line)} calls {loop.module} on one sample at a time.",
            advice="Stack the samples into a batch, and call the module once. If each call needs "
            "the result of the last, run several sequences side by side.",
            place=line,
            evidence=[f"A step calls it {loop.calls:,} times or more, on a {loop.tensors[0]}."],
        )
