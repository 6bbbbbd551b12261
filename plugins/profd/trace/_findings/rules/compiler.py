"""torch.compile compiles again and again, or its graph is in many pieces."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import COMPILED_REGION, named
from profd.trace._analysis.slices import Slice, State, heaviest
from profd.trace._findings.rule import Claim, Need, Tier, rule
from profd.trace._findings.wording import name_of, time_text
from profd.trace._model import Frame

_MIN_REGIONS = 4
_ADVICE = (
    "Stop it from recompiling: pass a number that changes as a tensor, and for a shape that "
    "changes use torch.compile(dynamic=True) or pad to a few sizes. TORCH_LOGS=recompiles shows "
    "each guard."
)


@rule("recompiles", Tier.MECHANISM, Need.STACKS)
def compiling(account: Account) -> Iterator[Claim]:
    yield Claim(
        slices=account.select(State.COMPILING),
        removes=0.95,
        cause="recompiles",
        kind="host-code",
        what="Compiling takes",
        headline="torch.compile is compiling.",
        advice=f"If the job has only just started, capture it again later. {_ADVICE}",
    )


@rule("recompiles", Tier.JOB, Need.FACTS)
def recompiles(account: Account) -> Iterator[Claim]:
    """The job's own record of compilations is exact, and reaches back beyond the window."""
    now, pace = int(account.rank.steps.end[-1]), account.pace
    recent = [each for each in account.facts.compilations if each.start >= now - pace.lengths.sum()]
    function = heaviest((Frame(c.function, c.file, c.line), c.end - c.start) for c in recent)
    own = [each for each in recent if (each.function, each.file, each.line) == function]
    starts = [each.start for each in own if not each.backward]
    if function is None or len(starts) < 2 or now - starts[-1] > 2.5 * max(np.diff(starts)) + 1e9:
        return
    # From one start to the last there are whole periods, but for the wait since then.
    period = max(starts[-1] - starts[0], now - starts[1], 1) / (len(starts) - 1)
    each = max(sum(each.end - each.start for each in own), 0) / len(starts)
    step = pace.mean_step(period * len(starts))
    reason = next((each.reason for each in reversed(own) if each.reason), "")
    claim = Claim(
        cause="recompiles",
        kind="host-code",
        headline=f"torch.compile keeps recompiling {name_of(function)}.",
        advice=_ADVICE,
        saves=min(each / period, 1) * step,
        step=step,
        period=period / step,
        place=function,
        evidence=[
            f"It was compiled {len(starts)} times in the last {time_text(now - starts[0])}, for "
            f"{time_text(each)} each. Those steps took {time_text(step)} on average.",
            f"The guard that failed: {reason}"
            if reason
            else "Each was a first compilation, so the function or its torch.compile is made anew "
            "every time.",
        ],
    )

    def refine(other: Claim) -> Claim | None:
        if not any(each.state is State.COMPILING for each in other.slices):
            return None
        if other.period:
            return replace(claim, slices=other.slices)
        return replace(claim, slices=other.slices, saves=other.saves, step=None, period=None)

    yield replace(claim, refine=refine)


@rule("graph breaks", Tier.MECHANISM, Need.OPERATORS, Need.FACTS)
def graph_breaks(account: Account) -> Iterator[Claim]:
    regions = named(account.rank, COMPILED_REGION)
    count, inside = account.per_step(len(regions)), regions.time()
    if not account.facts.graph_breaks or count < _MIN_REGIONS:
        return

    def is_overhead(each: Slice) -> bool:
        """Each piece pays for its guards and wrappers, in forward and again in backward."""
        in_dynamo = any("torch/_dynamo/" in frame.file for frame in each.stack)
        return in_dynamo or "Compiled" in each.operator or inside.holds(each.time)

    yield Claim(
        slices=account.select(State.CALLS, State.PYTHON, test=is_overhead),
        removes=0.7,
        cause="graph-breaks",
        kind="overhead-bound",
        what="Entering and leaving compiled code takes",
        headline=f"Graph breaks cut the compiled code into {count:.0f} pieces a step.",
        advice="Take the graph break out of the compiled function: move .item(), printing and "
        "branches on a tensor's value outside it. fullgraph=True makes each break an error.",
        evidence=[f"torch's reason: {account.facts.graph_breaks[0]}"],
    )
