"""A debugging aid has been left on."""

from __future__ import annotations

import re
from collections.abc import Iterator

from profd._diagnosis import places
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import Slice, State
from profd.trace._findings.rule import Claim, Need, Tier, rule

_TRACEBACK = re.compile(r"/(traceback|linecache)\.py$")
_NAN_CHECKS = ("aten::isnan", "aten::ne", "aten::_is_any_true", "aten::any", "aten::item")
_TRACERS = {
    "tracemalloc": (0.85, "tracemalloc", "Call tracemalloc.stop(), or unset PYTHONTRACEMALLOC."),
    "trace function": (
        0.6,
        "A debugger, coverage or another trace function",
        "Run without it, or call sys.settrace(None).",
    ),
    "profile function": (
        0.5,
        "cProfile or another Python profiler",
        "Disable it, or call sys.setprofile(None).",
    ),
    "torch.profiler": (
        0.5,
        "The job's own torch.profiler",
        "Remove it, or give it a schedule of a few steps with repeat=1.",
    ),
}


@rule("types and modes", Tier.MECHANISM, Need.FACTS)
def anomaly_mode(account: Account) -> Iterator[Claim]:
    def is_its_work(each: Slice) -> bool:
        checks = each.phase == "backward_ms" and each.operator in _NAN_CHECKS
        if checks or places.has_file(each.sampled_stack, _TRACEBACK):
            return True
        # Each check waits for the device, which then idles through whatever the host does.
        calls = each.state in (State.CALLS, State.PYTHON, State.RUNNING) and each.in_graph
        return calls or each.state is State.DEVICE

    if account.facts.anomaly_mode:
        yield Claim(
            slices=account.select(test=is_its_work),
            removes=0.85,
            cause="anomaly-mode",
            kind="overhead-bound",
            what="Its tracebacks and checks, with the calls around them, take",
            headline="Anomaly detection is on: it saves a traceback for every operator.",
            advice="Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly(), or "
            "Lightning's detect_anomaly=True.",
            settings=("set_detect_anomaly", "detect_anomaly"),
        )


@rule("types and modes", Tier.MECHANISM, Need.FACTS)
def tracer(account: Account) -> Iterator[Claim]:
    # A device is recorded with Kineto, which an agent may have taken for the job's profiler.
    is_ours = account.rank.device and account.facts.tracer == "torch.profiler"
    if account.facts.tracer in _TRACERS and not is_ours:
        removes, name, remedy = _TRACERS[account.facts.tracer]
        yield Claim(
            slices=account.select(State.PYTHON, State.CALLS),
            removes=removes,
            cause="tracer",
            kind="overhead-bound",
            what="Python code and small operators take",
            headline=f"{name} is on, and slows every call.",
            advice=f"{remedy} Then capture again: it may hide another cause.",
            settings=(account.facts.tracer.replace("trace function", "settrace"),),
            evidence=["The gain is a guess: its cost cannot be told from that of the code."],
        )
