"""Names the place of a stall in a job whose whole loop is one call, such as `trainer.train()`.

That line is on the stack of every step, so it explains nothing. The place is then the framework's
function that normal steps do not run. No framework is known here by name.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from profd.agent._shared.paths import GO_BETWEEN, describe, is_library
from profd.agent._shared.samples import Seen, Stack

_ALWAYS = 0.95
_RARELY = 0.25
_PACKAGE = re.compile(r".*-packages/([^/]+)")
_GO_BETWEEN = re.compile(GO_BETWEEN)


def place(stack: Stack, baseline: Sequence[Seen]) -> str:
    """Like `describe`, given the samples of normal steps."""
    if not (below := _start(stack)) or _share(stack[:below], baseline) < _ALWAYS:
        return describe(stack)
    package = _package(stack[below][1])
    own = [at for at in range(below, len(stack)) if _package(stack[at][1]) == package]
    unusual = [at for at in own if _share(stack[: at + 1], baseline) < _RARELY]
    telling = [at for at in unusual if not _GO_BETWEEN.search(stack[at][0])]
    return describe((stack[telling[0] if telling else own[-1]],))


def _start(stack: Stack) -> int:
    """Where a framework's frames may begin, below the job's last. Zero if there are none."""
    below = max((at + 1 for at, frame in enumerate(stack) if not is_library(frame[1])), default=0)
    # A call of torch, such as backward, may fill a step too, but the loop is still the job's.
    return below if below < len(stack) and _package(stack[below][1]) not in ("", "torch") else 0


def _package(file: str) -> str:
    return match[1] if (match := _PACKAGE.match(file)) else ""


def _share(calls: Stack, baseline: Sequence[Seen]) -> float:
    """The share of a normal step that goes to the last of these calls, at any of its lines.

    Each step counts once, so that a long one during start-up does not pass for the rule.
    """
    steps: Counter[int] = Counter()
    inside: Counter[int] = Counter()
    functions = [frame[:2] for frame in calls]
    # In the job's code the line matters: it tells one call of the framework from another.
    exact = not is_library(calls[-1][1])
    for sample in baseline:
        steps[sample.step] += sample.ns
        head = sample.stack[: len(calls)]
        if head == calls if exact else [frame[:2] for frame in head] == functions:
            inside[sample.step] += sample.ns
    return sum(time / (steps[step] or 1) for step, time in inside.items()) / (len(steps) or 1)
