"""`compare`: times two commands, finds the lines, and checks their losses."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from math import isfinite

from msgspec.structs import replace

from profd.client._compare.captures import Captures
from profd.client._compare.estimate import Estimate
from profd.client._compare.launch import OutOfTime
from profd.client._compare.losses import compare_losses, tolerance
from profd.client._compare.sides import Sides
from profd.client._compare.timing import Timing
from profd.client._compare.workshop import workshop
from profd.model import Invalid
from profd.model._checks import check_arguments
from profd.model._secrets import mask
from profd.model.comparison import Command, Comparison, Losses, Throughput
from profd.trace._diff import memory

_TIMING_SHARE = 0.7
"""Of the time limit. The rest is for the lines."""
_OTHER_BATCH = 0.05
_AGREES = {"identical": True, "rounding": True, "different": False}
_MAX_TIMEOUT_S = 1e6


@check_arguments
def compare(
    a: str,
    b: str,
    *,
    timeout_s: float = 600.0,
    warmup: int = 4,
    limit: float | None = None,
    one_at_a_time: bool = False,
    on_message: Callable[[str], None] = lambda text: None,
) -> Comparison:
    """Run two shell commands in turns, until it is sure which has the faster step.

    Each may be started several times, and is ended once it has shown enough. With a `limit`, such
    as 0.05, it also goes on until it is sure on which side of that the change lies.
    """
    _check(a, b, timeout_s, warmup)
    began = time.monotonic()
    with workshop() as (shop, client):
        sides = Sides((a, b), shop, warmup, began + timeout_s, one_at_a_time, on_message)
        timing = Timing(sides)
        captures = Captures(client, sides, timing)
        with closing(sides):
            timing.run(began + _TIMING_SHARE * timeout_s, limit, on_message)
            if found := timing.estimate:
                captures.run(found, on_message)
            losses = _judge_losses(sides)
    warnings = sides.warnings
    if captures.problem:
        warnings.append(f"there are no lines or findings: {captures.problem}")
    return Comparison(
        significance=found.significance if found else "unknown",
        change=found and found.change,
        low=found and found.low,
        high=found and found.high,
        results_agree=_AGREES.get(losses.agreement),
        losses=losses,
        a=_command(sides, timing, 0),
        b=_command(sides, timing, 1),
        rounds=found.rounds if found else 0,
        seconds=time.monotonic() - began,
        one_at_a_time=sides.one_at_a_time,
        period=timing.period,
        throughput=tuple(_throughput(sides, found)) if found else (),
        lines=captures.lines,
        findings=captures.findings(),
        memory=memory.compare(timing.memory(0), timing.memory(1)),
        warnings=tuple(warnings),
    )


def _check(a: str, b: str, timeout_s: float, warmup: int) -> None:
    if not (a.strip() and b.strip()) or "\0" in a + b:
        raise Invalid("Give each command as one quoted text, as in 'python train.py'.")
    if not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise Invalid("--timeout must be more than zero, and at most 270h.")
    if warmup < 2:
        raise Invalid("--warmup must be at least 2 steps.")


def _judge_losses(sides: Sides) -> Losses:
    """A difference counts only if A agrees with itself, which an unseeded job does not."""
    allowed = tolerance(side.warm_up.precision for side in sides.both if side.warm_up)
    a, b = (max(side.losses, key=len, default={}) for side in sides.both)
    found = compare_losses(a, b, allowed)
    if found.agreement != "different" or found.step is None:
        return found
    if not any(found.step in each for each in sides.a.losses if each is not a):
        with suppress(OutOfTime):
            sides.run_a_again(found.step + 1)
    others = [each for each in sides.a.losses if each is not a and found.step in each]
    early = {step: loss for step, loss in a.items() if step <= found.step}
    # Half of the tolerance, since B has only just passed it.
    repeats = others and all(compare_losses(early, o, allowed / 2).step is None for o in others)
    return found if repeats else replace(found, agreement="unrepeatable" if others else "unchecked")


def _command(sides: Sides, timing: Timing, at: int) -> Command:
    side, found = sides.both[at], timing.estimate
    turns = [pair[at] for pairs in timing.turns.values() for pair in pairs]
    waited = sum(sum(turn.lengths) * turn.machine_share for turn in turns)
    losses = sorted(max(side.losses, key=len, default={}).items())
    return Command(
        command=mask(side.command),
        step_ms=found and found.a * (1 + at * found.change) * 1e3,
        machine_share=waited / max(sum(sum(turn.lengths) for turn in turns), 1),
        launches=len(side.losses),
        versions=side.warm_up.versions if side.warm_up else "",
        steps=tuple((step, length / 1e6) for step, length in timing.lengths(at).items()),
        losses=tuple((step, loss if isfinite(loss) else None) for step, loss in losses),
    )


def _throughput(sides: Sides, found: Estimate) -> Iterator[Throughput]:
    """A model that is called once a sample has other first dimensions, but as many values."""
    reports = [side.warm_up for side in sides.both if side.warm_up]
    a, b = ({name: n / len(each.lengths) for name, n in each.batch.items()} for each in reports)

    def ratio(name: str) -> float:
        both = a.get(name) and b.get(name)
        return b[name] / a[name] if both and abs(b[name] / a[name] - 1) > _OTHER_BATCH else 1

    for unit in ("samples", "tokens"):
        if ((more := ratio(unit)) - 1) * (ratio("values") - 1) > 0:
            yield Throughput(
                unit=unit,
                a_per_step=a[unit],
                b_per_step=b[unit],
                a_per_s=a[unit] / found.a,
                b_per_s=b[unit] / (found.a * (1 + found.change)),
                change=more / (1 + found.change) - 1,
                low=more / (1 + found.high) - 1,
                high=more / max(1 + found.low, 1e-3) - 1,
            )
