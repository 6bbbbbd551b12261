"""Finds the code that took a slow step's extra time, from stack samples.

The most sampled stack is not the answer: it is often backward, just as in a normal step. So the
samples of normal steps are subtracted first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from profd._diagnosis import places
from profd._diagnosis.frames import Frame, Stack
from profd._diagnosis.places import Places, function_of
from profd._diagnosis.weights import totals
from profd.agent._shared.samples import Seen

Samples = Iterable[tuple[Stack, float]]
"""Each stack with the time that it stands for."""

_USUAL_SHARE = 0.25


def timed(samples: Iterable[Seen]) -> list[tuple[Stack, float]]:
    return [(tuple(map(Frame._make, seen.stack)), seen.ns) for seen in samples]


def culprit(slow: Samples, baseline: Samples, normal: float, excess: float) -> Stack:
    """The deepest chain of calls that accounts for half of the extra time, or an empty one.

    Args:
        slow: The samples of the slow steps.
        baseline: Samples of any number of normal steps.
        normal: How long the slow steps should have taken.
        excess: How much longer they took.
    """
    baseline = list(baseline)
    scale = normal / (sum(time for _, time in baseline) or 1)
    extra = totals([*slow, *((stack, -time * scale) for stack, time in baseline)])
    chain: Stack = ()
    while True:
        depth = len(chain)
        frames = totals((stack[depth], time) for stack, time in extra.items() if stack[depth:])
        functions = totals((frame[:2], time) for frame, time in frames.items())
        function = next(iter(functions), None)
        if function is None or functions[function] < excess / 2:
            return chain
        chain = (*chain, next(frame for frame in frames if frame[:2] == function))
        extra = {stack: t for stack, t in extra.items() if stack[depth : depth + 1] == chain[-1:]}


def place(stack: Stack, baseline: Sequence[Seen]) -> Frame | None:
    """The line of a stack that a finding would name, given the samples of normal steps."""
    stacks = [stack for stack, _ in timed(baseline)]
    lines, steps = Places(stacks), totals((seen.step, seen.ns) for seen in baseline)
    # Each step counts once, so that a long one during start-up does not pass for the rule.
    shares = totals(
        (function, seen.ns / (steps[seen.step] or 1) / len(steps))
        for seen, usual in zip(baseline, stacks, strict=True)
        for function in set(map(function_of, lines.chain(usual)))
    )
    if any(map(places.calls_module, stacks)):  # an evaluation is named, and not the model in it
        stack = lines.above_model(stack, shares)
    if not (chain := lines.chain(places.outside_model(stack))):
        return None
    rare = [frame for frame in chain if shares.get(function_of(frame), 0) < _USUAL_SHARE]
    # The job's line may only start a framework's loop, as `trainer.train()` does.
    below = [frame for frame in rare if not places.is_own(frame)]
    return places.most_telling(below) if shares and below and chain[-1] in below else chain[-1]
