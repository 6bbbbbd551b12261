"""Autograd does work that the job does not need."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from profd._diagnosis import places
from profd.trace._analysis.account import Account
from profd.trace._analysis.host_slices import only_called_backward
from profd.trace._analysis.intervals import EMPTY, Intervals
from profd.trace._analysis.operators import named
from profd.trace._analysis.slices import OPERATORS, WORKING, Slice, State, times_of
from profd.trace._analysis.thresholds import MOST
from profd.trace._findings.rule import Claim, Need, Tier, rule

_CHECKPOINTING = re.compile(r"torch/utils/checkpoint\.py$")
_ONLY_IN_FORWARD = (
    r"aten::(linear|conv\dd|(layer|batch|group|rms)_norm|scaled_dot_product_attention|relu|gelu"
    r"|silu|softmax|dropout)$"
)
_PROBED_SLICES = 40
_MIN_RERUNS = 2.5


@rule("needless arithmetic", Tier.MECHANISM, Need.OPERATORS)
def recomputation(account: Account) -> Iterator[Claim]:
    """Backward runs a layer's forward only to make its activations again."""
    nodes = account.backward
    layers = named(account.rank, _ONLY_IN_FORWARD)
    layers = layers.take(nodes.find(layers.start) >= 0)
    again = EMPTY
    if len(np.unique(layers.callee)) > 1:
        node = nodes.find(layers.start)
        first = np.flatnonzero(np.append(True, np.diff(node) > 0))
        again = Intervals.of(
            layers.start[first], np.maximum.reduceat(layers.start + layers.duration, first)
        )
    working = account.select(*WORKING)
    wrapped = {each for each in working if places.has_file(each.sampled_stack, _CHECKPOINTING)}

    def is_its_work(each: Slice) -> bool:
        if each.state in (State.CALLS, State.PYTHON):
            return True
        # The reentrant kind also runs its backward from inside that file.
        return (
            each.on_host
            and each.phase == "backward_ms"
            and not only_called_backward(each.sampled_stack)
        )

    inside = again.find(times_of(working)) >= 0
    callers = [each for each in wrapped if each.phase != "backward_ms"]
    calls = ((places.before(each.stack, _CHECKPOINTING), each.ns) for each in callers)
    yield Claim(
        slices=[
            s
            for s, again in zip(working, inside, strict=True)
            if again or (s in wrapped and is_its_work(s))
        ],
        removes=1.0,
        cause="recomputation",
        kind="compute-bound",
        what="Running the forward again, and its hooks, take",
        headline="Activation checkpointing runs the forward pass twice.",
        advice="If memory allows, drop torch.utils.checkpoint (gradient checkpointing), or keep "
        "it for only some layers.",
        place=account.places.heaviest(calls),
        settings=("gradient_checkpointing", "gradient_checkpointing_enable"),
    )


@rule("needless arithmetic", Tier.PATTERN, Need.OPERATORS)
def retained_graph(account: Account) -> Iterator[Claim]:
    made = len(account.graph)
    run = len(named(account.rank, r"autograd::engine::evaluate_function: (?!torch::autograd::Acc)"))
    if made and run >= _MIN_RERUNS * made:
        backward = account.select(*WORKING, test=lambda each: each.phase == "backward_ms")
        made_each, run_each = account.per_step(made), account.per_step(run)
        yield Claim(
            slices=backward,
            removes=1 - made / run,
            cause="retained-graph",
            kind="compute-bound",
            what="Backward takes",
            headline="Backward goes through the same graph again, or through earlier steps'.",
            advice="detach() the state that one step hands to the next, add up losses for one "
            "backward, and drop retain_graph=True.",
            place=account.places.heaviest((s.sampled_stack, s.ns) for s in backward if s.on_host),
            evidence=[f"A step makes {made_each:,.0f} nodes, and runs {run_each:,.0f}."],
        )


@rule("needless arithmetic", Tier.PATTERN, Need.OPERATORS, Need.STACKS)
def unused_graph(account: Account) -> Iterator[Claim]:
    forward = account.select(
        *OPERATORS,
        test=lambda s: s.on_host and s.stack and not s.in_graph and s.phase != "optimizer_ms",
    )
    recorded = [each for each in forward if account.rank.has_operators[each.step]]
    probed = recorded[:: max(len(recorded) // _PROBED_SLICES, 1)]
    wasted = [each for each in probed if account.graph.makes_node(each.time)]
    # Without flows from forward to backward, a trace cannot show that a graph goes unused.
    can_tell = account.graph or not account.rank.phases["backward_ms"]
    if can_tell and len(wasted) > MOST * len(probed) and not account.long_steps_holding(forward):
        yield Claim(
            slices=forward,
            removes=0.3,
            cause="unused-graph",
            kind="overhead-bound",
            what="The forward passes with no backward take",
            headline="Autograd records a graph that no backward uses.",
            advice="Run this code under torch.inference_mode() or torch.no_grad(). If its result "
            "never changes, compute it once.",
            evidence=["The gain is a guess: it comes from the activations that need not be kept."],
        )


@rule("needless arithmetic", Tier.MODEL, Need.OPERATORS, Need.FACTS)
def unused_gradients(account: Account) -> Iterator[Claim]:
    updated, stray = account.facts.updated_values, account.facts.stray_values
    # With none updated, the optimizer holds copies or shards, as under mixed precision or ZeRO.
    if updated and stray >= updated:
        yield Claim(
            slices=account.select(*WORKING, test=lambda each: each.phase == "backward_ms"),
            removes=stray / (stray + updated),
            cause="unused-gradients",
            kind="compute-bound",
            what="Backward takes",
            headline="Backward computes gradients for parameters that no optimizer updates.",
            advice="Freeze them with requires_grad_(False), or run that part under no_grad.",
            settings=[each.name for each in account.facts.optimizers],
            evidence=[f"{stray:,} values get a gradient for nothing, and {updated:,} are updated."],
        )
