"""Operators go through the same data again and again, where one fused operator would do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import is_compiled, named
from profd.trace._analysis.slices import OPERATORS
from profd.trace._findings.kernel_work import largest
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.sequences import VIEWS, Spelling
from profd.trace._findings.wording import count_text

_LETTERS = {
    " ": VIEWS + "|select",
    "M": "matmul|bmm|baddbmm|einsum",
    "S": "softmax",
    "D": "dropout",
    "L": "log",
    "E": "exp",
    "a": "add",
    "s": "r?sub",
    "x": "mul",
    "d": "div|true_divide",
    "p": "pow|square",
    "m": "mean",
    "u": "sum",
    "v": "var|std",
    "r": "rsqrt",
    "q": "sqrt",
    "t": "tanh",
    "e": "erf",
    "f": "masked_fill|where|eq|ne|triu|tril|bitwise_not|logical_not",
    "o": "neg|abs|sin|cos|sigmoid|silu|relu"
    "|clamp\\w*|maximum|minimum|log1p|softplus|cat|reciprocal",
}
_CHAIN = "[LEasxdpmuvrqtefo]{4,}"


class _BuiltIn(NamedTuple):
    pattern: str
    name: str
    function: str
    removes: float
    needs_device: bool = False
    """Whether torch has no fused kernel for it on a CPU."""


_BUILT_IN = (
    _BuiltIn("M[xdfa]{0,6}SD?M", "Attention", "F.scaled_dot_product_attention", 0.7),
    _BuiltIn("[xp]{2,5}[xa]{1,3}tax{1,2}|[xd]{1,2}eax{1,2}", "GELU", "F.gelu", 0.85),
    _BuiltIn("m(?:s?v|s[px]m)[saqrx]{1,5}[dx]x?a?", "Layer normalization", "F.layer_norm", 0.7),
    _BuiltIn("(?<!ms)[px]ma[rq][xd]{1,2}", "RMS normalization", "F.rms_norm", 0.7, True),
    _BuiltIn("SL|EudL", "The logarithm of a softmax", "log_softmax or F.cross_entropy", 0.5),
    _BuiltIn("Eud", "Softmax", "softmax", 0.6),
)


@rule("fusion", Tier.MECHANISM, Need.OPERATORS)
def built_in(account: Account) -> Iterator[Claim]:
    spelling, operators = Spelling(account, _LETTERS), account.select(*OPERATORS)
    drops_out = not account.rank.device and len(named(account.rank, "aten::bernoulli_"))
    for each in _BUILT_IN:
        if (each.needs_device and not account.rank.device) or ("D" in each.pattern and drops_out):
            continue
        calls, count = spelling.find(each.pattern)
        if slices := account.during(calls, operators):
            yield Claim(
                slices=slices,
                removes=each.removes,
                cause="spelled-out",
                kind="compute-bound",
                what="Those operators and their backward take",
                headline=f"{each.name} is spelled out in {len(calls) / count:.0f} operators, each "
                "of which goes through all of the data.",
                advice=f"Use torch's fused {each.function} in their place.",
                evidence=[f"{count_text(account, count, 'such runs')}.", largest(account, slices)],
            )


@rule("fusion", Tier.PATTERN, Need.DEVICE, Need.OPERATORS)
def elementwise_chains(account: Account) -> Iterator[Claim]:
    """Fused, a chain reads and writes memory about once, and not once for each kernel."""
    calls, count = Spelling(account, _LETTERS).find(_CHAIN)
    if slices := account.during(calls, account.select(*OPERATORS, test=lambda s: not s.on_host)):
        advice = "Fuse them with torch.compile."
        if is_compiled(account.rank):
            advice = (
                "They lie outside the compiled code: compile that too, or mend its graph breaks."
            )
        yield Claim(
            slices=slices,
            removes=0.7,
            cause="elementwise-chains",
            kind="compute-bound",
            what="They take",
            headline="Chains of elementwise kernels read and write the same data again and again.",
            advice=advice,
            evidence=[
                f"{count_text(account, count, 'chains')}, of {len(calls) / count:.0f} operators on "
                "average.",
                largest(account, slices),
            ],
        )
