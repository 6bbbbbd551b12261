"""Finds the Python loop that some time is spent in, from what the job's bytecode shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from profd._diagnosis import libraries, places
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import Slice, Stack, total, totals
from profd.trace._analysis.thresholds import MOST, SIGNIFICANT
from profd.trace._model import Frame

Loop = tuple[str, str, int, int]


def knows_loops(account: Account, place: Frame | None) -> bool:
    return place is not None and place[:2] in account.facts.code.read


def loop_around(account: Account, slices: Sequence[Slice]) -> Frame | None:
    """The innermost of the job's lines that lies in a loop, other than the loop over the steps."""
    by_function: dict[tuple[str, str], list[Loop]] = defaultdict(list)
    for loop in sorted(account.facts.code.loops, key=lambda loop: loop[2] - loop[3]):
        by_function[loop[:2]].append(loop)

    def loops(stack: Stack) -> list[tuple[Loop, int]]:
        """Outermost first, each with the index of its frame."""
        frames = ((at, f, by_function.get(f[:2], ())) for at, f in enumerate(stack))
        return [(loop, at) for at, f, own in frames for loop in own if loop[2] <= f.line <= loop[3]]

    # The loop over the steps holds the update, or is the outermost and holds nearly everything.
    stacks = totals((each.stack, each.ns) for each in account.slices if each.stack and each.on_host)
    updates = (stack for stack in stacks if libraries.shows(stack, libraries.OPTIMIZER))
    over_steps = {loop for stack in updates for loop, _ in loops(stack)}
    outermost = totals((loop, ns) for stack, ns in stacks.items() for loop, _ in loops(stack)[:1])
    nearly_all = (1 - SIGNIFICANT / 3) * sum(stacks.values())
    over_steps.update(loop for loop, ns in outermost.items() if ns >= nearly_all)
    found = []
    for stack, time in totals((each.stack, each.exposed_ns) for each in slices).items():
        inner = [at for loop, at in loops(stack) if loop not in over_steps]
        if inner and (line := account.places.line(stack[: inner[-1] + 1])):
            found.append((line, time))
    return places.heaviest_line(found) if sum(t for _, t in found) >= MOST * total(slices) else None
