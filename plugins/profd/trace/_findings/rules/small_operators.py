"""Calling operators costs more than their arithmetic, with no one loop to blame."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import is_compiled
from profd.trace._analysis.roles import Role
from profd.trace._analysis.slices import State
from profd.trace._analysis.thresholds import DOMINANT
from profd.trace._findings.kernel_work import uses_graphs
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import count_text, fewer_calls, listed, time_text


@rule("small operators", Tier.MODEL, Need.OPERATORS)
def small_operators(account: Account) -> Iterator[Claim]:
    calls, rank = account.select(State.CALLS), account.rank
    outside_update = [each for each in calls if each.phase != "optimizer_ms"]
    claim = partial(
        Claim, slices=calls, kind="overhead-bound", place=account.where(outside_update), exact=True
    )
    if rank.device:
        work = rank.device.calls.take(
            rank.device.calls.having(Role.KERNEL) & (rank.device.own_time > 0)
        )
        ways = ["replay the step as a CUDA graph"]
        if uses_graphs(account):
            ways = ["put the rest of the step in the graph too"]
        if not is_compiled(rank):
            ways.append('use torch.compile(mode="reduce-overhead")')
        if len(work) >= 2 * len(rank.lengths):
            median = time_text(float(np.median(work.duration)))
            yield claim(
                removes=0.85,
                cause="launch-bound",
                what="The device idles between launches for",
                headline="The host cannot launch kernels as fast as the device runs them.",
                advice=f"Launch fewer and larger kernels: "
                f"{listed([*ways, 'use a larger batch'], 'or')}.",
                evidence=[
                    f"{count_text(account, len(work), 'kernels')}, with a median of {median}."
                ],
            )
    elif account.share(calls) >= 1 - DOMINANT:
        evidence = [f"{count_text(account, len(account.operators), 'operators')}."]
        if batch := ", ".join(map(str, account.facts.batch)):
            evidence.append(f"A batch is {batch}.")
        yield claim(
            removes=0.6,
            cause="small-operators",
            what="Calling small operators takes",
            headline="The operators are so small that calls cost more than arithmetic.",
            advice=fewer_calls(rank),
            evidence=evidence,
        )
