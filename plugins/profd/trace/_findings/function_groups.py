"""Groups the time that is not the model's own work by the function that is to answer for it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from profd.trace._analysis import places
from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import LAYERS
from profd.trace._analysis.places import function_of
from profd.trace._analysis.slices import (
    BLOCKED,
    OPERATORS,
    WORKING,
    Slice,
    Stack,
    State,
    heaviest,
    total,
    totals,
)
from profd.trace._analysis.thresholds import DOMINANT, MOST
from profd.trace._findings import known_costs
from profd.trace._findings.kernel_work import largest
from profd.trace._findings.rule import Claim, Wording
from profd.trace._findings.wording import name_of, time_text
from profd.trace._model import Frame

Function = tuple[str, str]

_AUTOGRAD = re.compile(r"torch/autograd/(__init__|graph|function|functional)\.py$")
_OPTIMIZER = re.compile(r"torch/optim/|/clip_grad\.py$")
_HOST = (State.PYTHON, State.RUNNING, *BLOCKED)
_MANY_HOOKS = 3


class FunctionGroups:
    def __init__(self, account: Account) -> None:
        self.account = account
        self.trains = bool(account.graph) or any(s.phase == "backward_ms" for s in account.slices)
        core = {each.stack for each in account.slices if each.stack and self._is_core(each)}
        self._core_lines = {line for stack in core for line in account.places.chain(stack)}
        self.training = set(map(function_of, self._core_lines))

    def __iter__(self) -> Iterator[list[Slice]]:
        """The groups that are large enough to blame."""
        account, groups = self.account, defaultdict(list)
        candidates = account.select(
            *WORKING, *_HOST, State.GC, State.DEVICE, State.COPY, test=self._is_candidate
        )
        for each in candidates:
            groups[self._owner(each.stack)].append(each)
        least, left = account.significant * 4 / 3, []
        for group in groups.values():
            # A healthy model may well spend a fifth of its step in one of its own functions.
            in_model = total(filter(self._in_model, group)) > MOST * total(group)
            if account.share(group) >= (DOMINANT if in_model else least):
                yield group
            else:
                left += [each for each in group if each.state in _HOST]
        if account.share(left) >= 2 * least:
            yield left

    def _owner(self, stack: Stack) -> tuple[Function, int]:
        """A function that trains answers only for its own lines. Any other, for its callees too."""
        chain = self.account.places.chain(stack)
        names = list(map(function_of, chain))
        roots = [
            name for name in names[1:] if name not in self.training and "<" not in name[0][-8:]
        ]
        if roots and self.training:
            return roots[0], 0
        # In one long training loop, the code before forward is not that after the update.
        earlier = (f for f in self._core_lines if function_of(f) == names[-1])
        return names[-1], sum(frame.line < chain[-1].line for frame in earlier)

    def _is_candidate(self, each: Slice) -> bool:
        if each.state is State.RUNNING and each.phase != "other_ms":
            return False
        # A scope's name says too little about the operators in it.
        is_named = bool(each.stack) and (bool(each.stack[0].file) or each.state in _HOST)
        return is_named and not self._is_core(each)

    def _is_core(self, each: Slice) -> bool:
        """Whether any training step must do this: its layers, their backward, the update."""
        if each.state in BLOCKED:
            return False
        below = self.account.places.below(each.stack)
        has_own_optimizer = not below and places.has_file(each.stack, _OPTIMIZER)
        if is_update(self.account, each) and not has_own_optimizer:
            return True
        if self.account.graph and not each.in_graph and each.state is not State.RUNNING:
            return False
        return self.in_layer(each) or places.has_file(below[-1:], _AUTOGRAD)

    def in_layer(self, each: Slice) -> bool:
        if places.calls_module(self.account.places.below(each.stack)):
            return True
        # A kernel that none of torch's operators launches is a graph's, or was written for a layer.
        is_custom = not each.on_host and not each.operator.startswith("aten::")
        return each.state is State.ARITHMETIC and (is_custom or bool(LAYERS.match(each.operator)))

    def _in_model(self, each: Slice) -> bool:
        if self.account.rank.knows_idle and each.on_host:  # any time that the device idles is lost
            return False
        return each.state in OPERATORS and (each.in_graph or not self.account.graph)

    def claim(self, group: list[Slice], wording: Wording, runs_model: bool = False) -> Claim:
        """With `runs_model`, the place is the caller of the model, and no line inside it."""
        stacks = [self._above_model(each.stack) if runs_model else each.stack for each in group]
        enough = MOST
        if wording.cause == "rebuilding":  # the remedy goes where it is both built and loaded
            enough = 1 - self.account.significant / 3
            stacks = [tuple(takewhile(lambda f: "__init__" not in f.function, s)) for s in stacks]
        place = self._place(group, stacks, self.training if runs_model else set(), enough)
        name = name_of(place)
        claim = wording.claim(name, slices=group, place=place, evidence=self._evidence(group))
        if claim.kind == "host-code" and places.runs_callback(group[0].stack):
            headline, advice = f"{name} blocks the event loop.", blocked_loop_advice(name)
            return replace(
                claim, cause="event-loop", headline=headline, advice=f"{advice} {claim.advice}"
            )
        if hooks := self._hooks(group):
            advice = "Remove the hook, or have it work in only some steps."
            if hooks > _MANY_HOOKS:
                advice = f"A module has {hooks:,} hooks: register each once, or remove() it."
            headline = f"A module's hook is slow. {claim.headline}"
            return replace(
                claim, cause="hook", headline=headline, advice=f"{advice} {claim.advice}"
            )
        return claim

    def callees(self, group: Sequence[Slice]) -> known_costs.Callees:
        return [(self.account.places.below(each.stack), each.exposed_ns) for each in group]

    def _evidence(self, group: list[Slice]) -> list[str]:
        states = totals((s.state.value if s.on_host else "kernels", s.exposed_ns) for s in group)
        shown = [f"{time_text(time)} {state}" for state, time in list(states.items())[:3] if time]
        evidence = [f"In the mean step, that is {', '.join(shown)}."]
        large = [s for s in group if s.state in (State.ARITHMETIC, State.MEMORY) and s.operator]
        if total(large) >= DOMINANT * total(group):
            evidence.append(largest(self.account, large))
        evidence += known_costs.library_evidence(self.callees(group))
        backward = total(each for each in group if each.phase == "backward_ms")
        if backward >= self.account.significant * total(group):
            evidence.append(f"{time_text(backward)} of it falls in backward.")
        return evidence

    def _hooks(self, group: list[Slice]) -> int:
        """If this code runs as a module's hook, how many hooks such a module has."""

        def count(stack: Stack) -> int:
            inside = takewhile(lambda frame: not places.is_module_call(frame), reversed(stack))
            counts = [self.account.facts.hooks.get(frame.function, 0) for frame in inside]
            return max(counts, default=0) if places.calls_module(stack) else 0

        return heaviest((count(each.stack), each.exposed_ns) for each in group) or 0

    def _above_model(self, stack: Stack) -> Stack:
        """The stack down to where a function that does not train calls a module."""
        outside = False
        for at in range(len(stack)):
            if outside and places.is_module_call(stack[at]):
                return stack[:at]
            line = self.account.places.line(stack[: at + 1])
            outside = outside or bool(line and function_of(line) not in self.training)
        return stack

    def _place(
        self, group: list[Slice], stacks: list[Stack], shared: set[Function], share: float
    ) -> Frame | None:
        """The innermost function that holds this share of the group's time, at its heaviest line.

        One that is `shared` with training is named only for want of another.
        """
        chains = map(self.account.places.chain, stacks)
        pairs = [(chain, s.exposed_ns) for chain, s in zip(chains, group, strict=True) if chain]
        inclusive = totals((name, t) for chain, t in pairs for name in set(map(function_of, chain)))
        lines, enough = [], share * total(group)
        for chain, time in pairs:
            held = [f for f in chain if inclusive[function_of(f)] >= enough]
            own = [frame for frame in held if function_of(frame) not in shared]
            lines.append(((own or held or list(chain))[-1], time))
        return places.heaviest_line(lines) or self.account.where(group)


def is_update(account: Account, each: Slice) -> bool:
    """The optimizer's phase also holds its hooks, and whatever runs between backward and it."""
    if each.phase != "optimizer_ms":
        return places.has_file(each.stack[-1:], _OPTIMIZER)
    if not places.has_file(each.stack, _OPTIMIZER):
        return not each.stack or account.in_optimizer.holds(each.time)
    inner = takewhile(lambda frame: not _OPTIMIZER.search(frame.file), reversed(each.stack))
    return all(frame.function.endswith("step") for frame in inner if places.is_own(frame))


def blocked_loop_advice(name: str) -> str:
    return (
        f"Run {name} off the event loop: with asyncio.to_thread or run_in_executor if it waits, or "
        "in another process if it computes."
    )
