"""The job calls its model again and again, each time on the result of the last call."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from profd._diagnosis import libraries, places
from profd._diagnosis.places import function_of
from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import named
from profd.trace._analysis.slices import OPERATORS, Slice, State, total
from profd.trace._analysis.thresholds import MIN_STEPS, MOST
from profd.trace._findings.kernel_work import uses_graphs
from profd.trace._findings.loops import loop_around
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import listed

_DRAWS = r"aten::(multinomial|normal|normal_|argmax|bernoulli|exponential_|topk|max)$"
_RANDOM_DRAWS = r"aten::(multinomial|normal|bernoulli)$"
_ACTING_NAMES = re.compile(
    r"rollout|generate|episode|(^|[._])(act|action|policy|env|decode)(_|\.|$)", re.IGNORECASE
)
_MIN_CALLS = 8


@rule("generation", Tier.MECHANISM, Need.OPERATORS, Need.FACTS)
def growing_prefix(account: Account) -> Iterator[Claim]:
    calls = [call for call in account.facts.calls if len(call.later_shapes) >= MIN_STEPS]
    growing = [c for c in calls if _grows_by_one([t.shape for t in c.tensors[:1]], c.later_shapes)]
    if len(growing) <= MOST * len(calls):
        return
    slices = account.select(
        *OPERATORS, test=lambda each: not each.in_graph and each.phase != "optimizer_ms"
    )
    shapes = ", then ".join("×".join(map(str, shape)) for shape in growing[0].later_shapes[:3])
    small = total(each for each in slices if each.state is State.CALLS)
    yield Claim(
        slices=slices,
        removes=0.9 - 0.7 * small / max(total(slices), 1),
        cause="growing-prefix",
        kind="compute-bound",
        what="The model's calls take",
        headline="For each new token, the model computes the whole prefix again.",
        advice="Keep the keys and values of earlier tokens in a cache, and pass only the new "
        "token. With transformers, that is use_cache=True.",
        place=None if account.mention("use_cache") else loop_around(account, slices),
        settings=("use_cache",),
        evidence=[f"The input of {growing[0].module} is {shapes}."],
        period=1,
    )


def _grows_by_one(first: Sequence[tuple[int, ...]], later: Sequence[tuple[int, ...]]) -> bool:
    """One text may end, and the next begin, among them."""
    shapes = [*first, *later]
    pairs = [(a, b) for a, b in pairwise(shapes) if len(a) == len(b) > 1]
    grown = sum(b[1] - a[1] == 1 or b[0] - a[0] == 1 for a, b in pairs)
    return grown >= max(len(shapes) - 2, 2)


@rule("generation", Tier.PATTERN, Need.OPERATORS, Need.STACKS)
def rollout(account: Account) -> Iterator[Claim]:
    """It is part of the job's work, however rarely it comes, and its calls cannot be joined."""
    trained = {places.above_modules(s.stack) for s in account.slices if s.in_graph}
    acting = account.select(
        *OPERATORS,
        State.RUNNING,
        State.DEVICE,
        test=lambda s: (
            s.stack
            and not s.in_graph
            and s.phase not in ("optimizer_ms", "backward_ms")
            and places.above_modules(s.stack) not in trained
        ),
    )
    in_model = [each for each in acting if places.calls_module(each.stack)]
    if not in_model or not _is_acting(account, acting):
        return
    # An environment that is slow in its own right is left for the rule of functions.
    callers = {
        function_of(f)
        for s in in_model
        for f in account.places.chain(places.above_modules(s.stack))
    }
    slices = [
        each
        for each in acting
        if places.calls_module(each.stack)
        or function_of(account.places.chain(each.stack)[-1]) in callers
    ]
    above = [replace(each, stack=places.above_modules(each.stack)) for each in in_model]
    large = total(each for each in slices if each.state in (State.ARITHMETIC, State.MEMORY))
    is_small = large < MOST * total(slices) and any(each.state is State.CALLS for each in slices)
    ways = ["run more environments or prompts at once, so that each call serves them all"]
    if any(each.state is State.DEVICE for each in slices):
        ways.append("keep its results on the device, with no .item() or .cpu() after each")
    if account.rank.device and not uses_graphs(account):
        ways.append("replay the call as a CUDA graph")
    yield Claim(
        slices=slices,
        removes=0.7 if is_small else 0,
        cause="rollout",
        kind="overhead-bound",
        what="The model's calls in it take",
        headline="A rollout calls the model many times on small inputs.",
        advice=f"Each call needs the result of the last, so they cannot be joined. "
        f"Instead, {listed(ways, 'or')}.",
        place=loop_around(account, above) or account.where(above),
        period=1,
    )


def _is_acting(account: Account, slices: Sequence[Slice]) -> bool:
    """Whether the job chooses something from each result. An evaluation only adds them up."""
    stacks = {each.stack for each in slices}
    has_signs = any(
        libraries.shows(stack, libraries.GENERATES)
        or any(_ACTING_NAMES.search(f.function) for f in account.places.chain(stack))
        for stack in stacks
    )
    draws = named(account.rank, _DRAWS if has_signs else _RANDOM_DRAWS)
    draws = draws.take(~account.graph.feeds_backward(draws.start))
    by_step = np.bincount(np.maximum(account.rank.steps.holding(draws.start), 0), minlength=1)
    unrecorded = has_signs and not all(account.rank.has_operators[each.step] for each in slices)
    return bool(by_step.max() >= _MIN_CALLS or (unrecorded and account.long_steps_holding(slices)))
