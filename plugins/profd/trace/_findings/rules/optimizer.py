"""The optimizer's update takes much of the step."""

from __future__ import annotations

import re
from collections.abc import Iterator

from profd.trace._analysis.account import Account
from profd.trace._analysis.device import kernels
from profd.trace._analysis.operators import named
from profd.trace._analysis.roles import Role
from profd.trace._analysis.slices import OPERATORS, WORKING, Slice, State, total
from profd.trace._analysis.thresholds import DOMINANT, MOST
from profd.trace._findings.function_groups import is_update
from profd.trace._findings.kernel_work import in_family
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import count_text

_DENSE_GRADIENT = "aten::embedding_dense_backward|aten::_embedding_bag_dense"
_HAS_FUSED = re.compile(r"Optimizer\.step#(Adam|AdamW|SGD|Adagrad)\.")
_MIN_UPDATE_KERNELS = 4


def _update(account: Account) -> list[Slice]:
    return account.select(*WORKING, test=lambda each: is_update(account, each))


@rule("the optimizer", Tier.MODEL, Need.OPERATORS, Need.FACTS)
def dense_embedding(account: Account) -> Iterator[Claim]:
    for optimizer in account.facts.optimizers if len(named(account.rank, _DENSE_GRADIENT)) else ():
        shapes = (tensor.shape for tensor in optimizer.tensors if len(tensor.shape) == 2)
        tables = sum(rows * width for rows, width in shapes if rows >= 20 * width)
        values = sum(optimizer.values.values())
        slices = [
            *{*_update(account), *account.during(_DENSE_GRADIENT, account.select(*OPERATORS))}
        ]
        if values >= tables > MOST * values and account.share(slices) >= DOMINANT:
            yield Claim(
                slices=slices,
                removes=0.95 * tables / values,
                cause="dense-embedding",
                kind="compute-bound",
                what="The optimizer and the embedding's gradient take",
                headline="The optimizer updates every row of a large embedding, in every step.",
                advice="Make the nn.Embedding with sparse=True, and give it an optimizer that "
                "takes sparse gradients: SparseAdam, Adagrad or SGD.",
                settings=(optimizer.name,),
                evidence=[
                    f"Of {optimizer.name}'s parameters, the largest is {optimizer.tensors[0]}."
                ],
            )


@rule("the optimizer", Tier.MODEL, Need.OPERATORS, Need.FACTS)
def dominant_update(account: Account) -> Iterator[Claim]:
    update = _update(account)
    chosen = max(account.facts.optimizers, key=lambda each: sum(each.values.values()), default=None)
    if chosen is None or not chosen.tensors or account.share(update) < DOMINANT + 0.05:
        return
    advice = "Update less often for each sample: use a larger batch, or accumulate gradients."
    small = total(s for s in update if s.state in (State.CALLS, State.PYTHON)) > MOST * total(
        update
    )
    if chosen.can_fuse and not chosen.fused:
        flags = "fused=True or foreach=True" if small and not chosen.foreach else "fused=True"
        advice = f"Give {chosen.name} {flags}. {advice}"
    elif small and not (chosen.fused or chosen.foreach):
        advice = (
            f"Update all tensors at once, with foreach=True or torch._foreach_ operators. {advice}"
        )
    values = sum(chosen.values.values())
    yield Claim(
        slices=update,
        removes=0.7,
        cause="optimizer",
        kind="overhead-bound" if small else "compute-bound",
        what="The optimizer takes",
        headline="The optimizer's update dominates the step.",
        advice=f"{advice} Freeze the parameters that need no training.",
        settings=(chosen.name,),
        evidence=[f"{chosen.name} updates {values:,} values in {chosen.parameters:,} tensors."],
    )


@rule("the optimizer", Tier.PATTERN, Need.IDLE_TIME, Need.OPERATORS)
def unfused_update(account: Account) -> Iterator[Claim]:
    rank, update = account.rank, _update(account)
    steps, work = named(rank, r"Optimizer\.step#"), [each for each in update if not each.on_host]
    launches = rank.host.start[rank.host.having(Role.RUNTIME)]
    if rank.by_events:  # its outermost operators stand for them
        launches = account.operators.outermost().start
    count = int((steps.time().find(launches) >= 0).sum())
    fused = total(in_family(account, kernels.FUSED_OPTIMIZER, work)) > MOST * total(work)
    fused |= any(each.fused for each in account.facts.optimizers)
    if fused or not count or count < _MIN_UPDATE_KERNELS * len(steps):
        return
    foreach = total(in_family(account, kernels.FOREACH, work)) > MOST * total(work)
    advice = "Compile its step with torch.compile."
    if _HAS_FUSED.match(rank.longest(steps, steps.duration)[0]):
        advice = "Give the optimizer fused=True."
    elif not foreach:
        advice = "Compile its step with torch.compile, or use torch._foreach_ operators."
    yield Claim(
        slices=update,
        removes=0.5 if foreach else 0.85,
        cause="unfused-optimizer",
        kind="compute-bound" if total(work) > MOST * total(update) else "overhead-bound",
        what="Its kernels, and the idle time between them, take",
        headline="The optimizer is not fused: it launches kernels for each operation"
        + ("." if foreach else " on each tensor."),
        advice=advice,
        settings=[each.name for each in account.facts.optimizers],
        evidence=[f"{count_text(account, count, 'such launches')}."],
    )
