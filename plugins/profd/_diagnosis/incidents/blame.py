"""Finds the code that took a slow step's extra time, from stack samples.

The most sampled stack is not the answer: it is often backward, just as in a normal step. So the
samples of normal steps are subtracted first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from profd.agent._shared.samples import Stack

Samples = Iterable[tuple[Stack, float]]
"""Each stack with the time that it stands for."""


def culprit(slow: Samples, baseline: Samples, normal: float, excess: float) -> Stack:
    """The deepest chain of calls that accounts for half of the extra time, or an empty one.

    Args:
        slow: The samples of the slow steps.
        baseline: Samples of any number of normal steps.
        normal: How long the slow steps should have taken.
        excess: How much longer they took.
    """
    extra: dict[Stack, float] = {}
    for stack, time in slow:
        extra[stack] = extra.get(stack, 0) + time
    baseline = list(baseline)
    scale = normal / (sum(time for _, time in baseline) or 1)
    for stack, time in baseline:
        extra[stack] = extra.get(stack, 0) - time * scale
    chain: Stack = ()
    while True:
        depth = len(chain)
        extra = {stack: time for stack, time in extra.items() if len(stack) > depth}
        frames: Counter[tuple[str, str, int]] = Counter()
        for stack, time in extra.items():
            frames[stack[depth]] += int(time)
        functions: Counter[tuple[str, str]] = Counter()
        for frame, time in frames.items():
            functions[frame[:2]] += time
        function = max(functions, key=functions.__getitem__, default=None)
        if function is None or functions[function] < excess / 2:
            return chain
        line = max((frame for frame in frames if frame[:2] == function), key=frames.__getitem__)
        chain = (*chain, line)
        extra = {stack: time for stack, time in extra.items() if stack[depth] == line}
