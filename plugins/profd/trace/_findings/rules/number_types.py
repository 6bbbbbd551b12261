"""The model computes in a type, or with a library, that is slow on its hardware."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import partial

from profd.trace._analysis.account import Account
from profd.trace._analysis.device import kernels
from profd.trace._analysis.facts import Tensor
from profd.trace._analysis.operators import LAYERS
from profd.trace._analysis.rates.peaks import device_properties
from profd.trace._analysis.slices import OPERATORS, State, total
from profd.trace._analysis.thresholds import MOST
from profd.trace._findings.kernel_work import in_family, largest
from profd.trace._findings.rule import Claim, Need, Tier, rule

_MIN_DENORMAL_SHARE = 0.05
_FIRST_WITH_TENSOR_CORES, _FIRST_WITH_TF32 = 7, 8
_GENERATIONS = {"maxwell": 5, "pascal": 6, "volta": 7, "turing": 7}
_DOUBLE_KERNEL = re.compile(r"dgemm|f64f64|d884|<double")

_arithmetic = partial(Claim, kind="compute-bound", what="Large operators take")


@rule("types and modes", Tier.MODEL, Need.OPERATORS)
def float64(account: Account) -> Iterator[Claim]:
    large = account.select(State.ARITHMETIC, State.MEMORY)
    values = [pair for each in account.facts.optimizers for pair in each.values.items()]
    if not values:
        values = [(t.dtype, math.prod(t.shape)) for t in _tensors(account) if "float" in t.dtype]
    doubles = sum(count for dtype, count in values if dtype == "float64")
    in_kernels = total(in_family(account, _DOUBLE_KERNEL, large)) > MOST * total(large)
    if in_kernels or doubles > MOST * sum(count for _, count in values):
        yield _arithmetic(
            slices=large,
            removes=0.75 if account.rank.device else 0.5,
            cause="float64",
            headline="The model computes in float64, which is half as fast as float32 or worse.",
            advice="Use float32: drop model.double() and set_default_dtype, and convert NumPy's "
            "arrays with .float().",
            settings=("set_default_dtype", "double", "float64"),
        )


@rule("tensor cores", Tier.MODEL, Need.DEVICE)
def float32_products(account: Account) -> Iterator[Claim]:
    slices = in_family(account, kernels.FP32_WITHOUT_TENSOR_CORES, account.select())
    if not slices:
        return
    # Kernels are named after the oldest device that runs them, and newer ones run those too.
    generation = device_properties(account.rank.rank.metadata).get("computeMajor")
    if not isinstance(generation, int):
        families = {callee.name.partition("_")[0] for callee in account.rank.callees}
        named_after = [_GENERATIONS[name] for name in families & _GENERATIONS.keys()]
        generation = _FIRST_WITH_TF32 if "ampere" in families else max(named_after, default=8)
    advice = "Compute in 16 bits, under torch.autocast. This device has no TF32."
    if generation >= _FIRST_WITH_TF32:
        advice = (
            'Allow TF32, with torch.set_float32_matmul_precision("high") and '
            "torch.backends.cudnn.allow_tf32 = True. Or compute in bfloat16, under torch.autocast."
        )
    if generation >= _FIRST_WITH_TENSOR_CORES:
        yield _arithmetic(
            slices=slices,
            removes=0.8,
            cause="no-tensor-cores",
            what="Their kernels take",
            headline="Products run in float32, and leave the tensor cores unused.",
            advice=advice,
            settings=("set_float32_matmul_precision", "allow_tf32"),
            evidence=[largest(account, slices)],
        )


@rule("layouts", Tier.PATTERN, Need.DEVICE)
def layout(account: Account) -> Iterator[Claim]:
    if slices := in_family(account, kernels.LAYOUT, account.select()):
        yield _arithmetic(
            slices=slices,
            cause="layout",
            what="The conversions take",
            headline="Convolutions convert their tensors between NCHW and NHWC in every call.",
            advice="Convert the model and its input once: .to(memory_format=torch.channels_last).",
            evidence=[largest(account, slices)],
        )


@rule("types and modes", Tier.MODEL, Need.NO_DEVICE, Need.OPERATORS, Need.FACTS)
def emulated_precision(account: Account) -> Iterator[Claim]:
    if dtype := account.facts.emulated_type:
        yield _arithmetic(
            slices=account.select(State.ARITHMETIC, test=lambda each: LAYERS.match(each.operator)),
            removes=0.8,
            cause="emulated-precision",
            what="The layers take",
            headline=f"The model computes in {dtype}, for which this CPU has no instructions.",
            advice="Use float32 on this machine: turn autocast off, and drop .half() or the like.",
            settings=(dtype, "autocast", "half"),
        )


@rule("types and modes", Tier.MODEL, Need.NO_DEVICE, Need.OPERATORS, Need.FACTS)
def denormals(account: Account) -> Iterator[Claim]:
    worst = max(_tensors(account), key=lambda tensor: tensor.denormal, default=Tensor())
    if worst.denormal >= _MIN_DENORMAL_SHARE:
        yield _arithmetic(
            slices=account.select(State.ARITHMETIC),
            removes=0.6,
            cause="denormals",
            headline="The model computes with denormal numbers, which many processors do slowly.",
            advice="Call torch.set_flush_denormal(True) at the start, or rescale the tiny values.",
            evidence=[
                f"{worst.denormal:.0%} of the values read from a {worst} are denormal. "
                "The gain is a guess: some processors lose nothing by them."
            ],
        )


@rule("types and modes", Tier.MODEL, Need.NO_DEVICE, Need.OPERATORS, Need.FACTS)
def mkldnn_off(account: Account) -> Iterator[Claim]:
    if not account.facts.mkldnn:
        yield _arithmetic(
            slices=account.during(r".*([cC]onv|rnn|lstm)", account.select(*OPERATORS)),
            removes=0.6,
            cause="mkldnn-off",
            what="Convolutions and recurrent layers take",
            headline="oneDNN is switched off, so torch uses its slow kernels.",
            advice="Remove torch.backends.mkldnn.enabled = False.",
            settings=("mkldnn",),
        )


def _tensors(account: Account) -> Iterator[Tensor]:
    for call in account.facts.calls:
        yield from call.tensors
    for optimizer in account.facts.optimizers:
        yield from optimizer.tensors
