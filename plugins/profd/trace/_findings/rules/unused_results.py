"""The model computes results that are mostly thrown away."""

from __future__ import annotations

import math
from collections.abc import Iterator

from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import OPERATORS, State
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.sequences import VIEWS, Spelling

_MAX_USED_SHARE = 0.6
_MIN_VOCABULARY = 1000
_LETTERS = {
    " ": VIEWS,
    "l": "linear",
    "i": "select",
    "C": "cross_entropy_loss",
    "m": "index|ne|eq|index_select",
}


@rule("needless arithmetic", Tier.MODEL, Need.OPERATORS, Need.FACTS)
def padding(account: Account) -> Iterator[Claim]:
    batch = [tensor for tensor in account.facts.batch if tensor.lengths and len(tensor.shape) == 2]
    tokens = min(batch, key=lambda tensor: sum(tensor.lengths), default=None)
    if tokens is None or len(tokens.lengths) < 2 or not (width := tokens.shape[1]):
        return
    longest, mean = max(tokens.lengths), sum(tokens.lengths) / len(tokens.lengths)
    needed = longest if longest <= _MAX_USED_SHARE * width else 2 * mean
    if needed <= _MAX_USED_SHARE * width:
        yield Claim(
            slices=account.select(
                State.ARITHMETIC, State.MEMORY, test=lambda s: s.phase != "optimizer_ms"
            ),
            removes=1 - needed / width,
            cause="padding",
            kind="compute-bound",
            what="The model's large operators take",
            headline=f"{1 - mean / width:.0%} of the batch is padding.",
            advice="Pad each batch only to its longest sequence (dynamic padding, padding=True), "
            "and batch sequences of like length together.",
            settings=("max_length", "pad", "pad_sequence", "DataLoader"),
            evidence=[
                f"A batch is {tokens}, and its rows hold {mean:.0f} tokens on average and "
                f"{longest} at most."
            ],
        )


@rule("needless arithmetic", Tier.MODEL, Need.OPERATORS, Need.FACTS)
def unused_logits(account: Account) -> Iterator[Claim]:
    """The last layer projects every position onto the vocabulary, and few of them are used."""
    layer, loss = account.facts.widest_layer, account.facts.loss
    rows = math.prod(layer.shape[:-1])
    if layer.outputs < _MIN_VOCABULARY or len(layer.shape) < 2 or not rows:
        return
    if loss.values:  # a loss that is taken in pieces has several calls after the layer
        if loss.values % layer.outputs:
            return
        used = loss.values / layer.outputs / rows * (1 - loss.ignored)
        pattern, use = "(l[im]{0,6}C)(?![^l]*C)", f"the loss uses {used:.0%} of them"
        evidence = [f"It makes {layer.outputs:,} logits for each of {rows:,} positions."]
    else:
        used, pattern, use = 1 / layer.shape[-2], "(li)(?!i)", "the job keeps one"
        evidence = [f"A sequence has {layer.shape[-2]:,} positions."]
    calls, _ = Spelling(account, _LETTERS).find(pattern)
    if 0 <= used <= _MAX_USED_SHARE and (loss.values or len(layer.shape) > 2):
        slices = account.during(calls, account.select(*OPERATORS))
        yield Claim(
            slices=slices,
            removes=0.95 * (1 - used),
            cause="unused-results",
            kind="compute-bound",
            what="That takes",
            headline=f"The last layer computes logits for every position, and {use}.",
            advice="Select the positions that are needed from the hidden states first, by slicing "
            "or with the labels' mask, and project only those.",
            evidence=evidence,
        )
