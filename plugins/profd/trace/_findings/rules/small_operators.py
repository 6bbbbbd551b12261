"""Calling operators costs more than their arithmetic, with no one loop to blame."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profd.trace._analysis import places
from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import is_compiled
from profd.trace._analysis.roles import Role
from profd.trace._analysis.slices import Slice, State
from profd.trace._analysis.thresholds import DOMINANT
from profd.trace._findings.kernel_work import uses_graphs
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import count_text, fewer_calls, listed, time_text


@rule("small operators", Tier.MODEL, Need.OPERATORS)
def small_operators(account: Account) -> Iterator[Claim]:
    calls, batch = account.select(State.CALLS), account.facts.batch
    claim = (_on_device if account.rank.knows_idle else _on_host)(account, calls)
    if claim is None:
        return
    passes = [each for each in calls if each.phase != "optimizer_ms"]
    evidence = list(claim.evidence)
    if batch:
        evidence.append(f"A batch is {', '.join(map(str, batch))}.")
    if batch and batch[0].shape[:1] == (1,):  # the remedy goes where the model is called
        passes = [replace(each, stack=places.above_modules(each.stack)) for each in passes]
        claim = replace(claim, advice=f"Call the model on many samples at once. {claim.advice}")
    yield replace(claim, place=account.where(passes), evidence=evidence, exact=True)


def _on_host(account: Account, calls: list[Slice]) -> Claim | None:
    if account.share(calls) < 1 - DOMINANT:
        return None
    return Claim(
        slices=calls,
        removes=0.6,
        cause="small-operators",
        kind="overhead-bound",
        what="Calling small operators takes",
        headline="The operators are so small that calls cost more than arithmetic.",
        advice=fewer_calls(account.rank),
        evidence=[f"{count_text(account, len(account.operators), 'operators')}."],
    )


def _on_device(account: Account, calls: list[Slice]) -> Claim | None:
    rank, evidence = account.rank, f"{count_text(account, len(account.operators), 'operators')}."
    if device := rank.device:
        ran = device.calls.take(device.calls.having(Role.KERNEL) & (device.own_time > 0))
        if len(ran) < 2 * len(rank.lengths):
            return None
        median = time_text(float(np.median(ran.duration)))
        evidence = f"{count_text(account, len(ran), 'kernels')}, with a median of {median}."
    ways = ["replay the step as a CUDA graph"]
    if uses_graphs(account):
        ways = ["put the rest of the step in the graph too"]
    if not is_compiled(rank):
        ways.append('use torch.compile(mode="reduce-overhead")')
    return Claim(
        slices=calls,
        removes=0.85,
        cause="launch-bound",
        kind="overhead-bound",
        what="The device idles between launches for",
        headline="The host cannot launch kernels as fast as the device runs them.",
        advice=f"Launch fewer and larger kernels: {listed([*ways, 'use a larger batch'], 'or')}.",
        evidence=[evidence],
    )
