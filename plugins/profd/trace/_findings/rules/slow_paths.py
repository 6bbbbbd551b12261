"""torch does it a slow way, in layers and in backward, where a healthy model has its time too."""

from __future__ import annotations

from collections.abc import Iterator

from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import named
from profd.trace._analysis.slices import OPERATORS, WORKING, State
from profd.trace._findings import known_costs
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import name_of

_MASKS, _DROPOUT = r"aten::(bernoulli_|native_dropout)", r"aten::\w*dropout"
_UNFUSED_ATTENTION = "aten::_scaled_dot_product_attention_math"


@rule("slow paths", Tier.PATTERN, Need.OPERATORS)
def slow_paths(account: Account) -> Iterator[Claim]:
    for known in known_costs.IN_MODEL:
        # If the operators are small, it is their number that costs, and the loop is to blame.
        states = (State.ARITHMETIC, State.MEMORY) if known.operators else WORKING
        slices = known.among(account, account.select(*states))
        if account.share(slices) >= 2 * account.significant:
            name = name_of(account.where(slices))
            yield known.wording.claim(name, slices=slices, what="That takes")


@rule("slow paths", Tier.PATTERN, Need.OPERATORS)
def unfused_attention(account: Account) -> Iterator[Claim]:
    attention, masks = named(account.rank, _UNFUSED_ATTENTION), named(account.rank, _MASKS)
    # On a CPU, attention with dropout has no fused kernel, so that is no fault.
    if account.rank.device or (attention.time().find(masks.start) < 0).all():
        yield Claim(
            slices=account.during(attention, account.select(*OPERATORS)),
            removes=0.8 if account.rank.device else 0.45,
            cause="slow-path",
            kind="compute-bound",
            what="Attention and its backward take",
            headline="scaled_dot_product_attention falls back to its unfused math backend.",
            advice="Allow the flash backend: drop any sdpa_kernel that rules it out, and pass 4-D "
            "tensors of one head size, and no mask that needs a gradient.",
            settings=("sdpa_kernel",),
        )


@rule("types and modes", Tier.PATTERN, Need.OPERATORS)
def training_mode(account: Account) -> Iterator[Claim]:
    trains = account.rank.phases["backward_ms"] or account.facts.optimizers
    if not trains and len(named(account.rank, _MASKS)):
        yield Claim(
            slices=account.during(f"{_DROPOUT}|{_UNFUSED_ATTENTION}", account.select(*OPERATORS)),
            removes=0.85,
            cause="training-mode",
            kind="compute-bound",
            what="Dropout, and the attention that it keeps from being fused, take",
            headline="The model runs in training mode, though nothing is trained.",
            advice="Call model.eval(), unless the random dropout is meant. It changes the "
            "results too.",
        )
