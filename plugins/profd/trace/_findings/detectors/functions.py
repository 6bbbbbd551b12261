"""A function of the job's takes long, besides the model's layers and the optimizer.

This needs no idea of the cause: the account gives the function and what it was doing. The words
then go by the libraries and operators that it calls.
"""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import takewhile

from profd.trace._analysis import places
from profd.trace._analysis.account import OPERATORS, Slice, State, total
from profd.trace._analysis.operators import LAYERS, named
from profd.trace._analysis.places import Stack, function_of
from profd.trace._findings import known_costs
from profd.trace._findings.detectors.threads import EVENT_LOOP, blocked_loop_advice
from profd.trace._findings.detectors.training import is_update
from profd.trace._findings.evidence import (
    Evidence,
    heaviest_line,
    heaviest_operator,
    name_in,
    totals,
)
from profd.trace._findings.wording import Wording, short_name, time_text

Function = tuple[str, str]

_MIN_SHARE = 0.2
# A healthy model may well spend a fifth of its step in one of its own functions.
_MIN_SHARE_IN_MODEL = 0.4
_MIN_SPREAD_SHARE = 0.4
_MIN_ITEMS = 20
_MANY_HOOKS = 3
_HOOK_ADVICE = "Remove the hook, or have it work in only some steps."
_AUTOGRAD = re.compile(r"torch/autograd/(__init__|graph|function|functional)\.py$")
_WAITING = (State.SLEEP, State.THREAD)
_HOST = (State.PYTHON, *_WAITING)


EVALUATION = Wording(
    "evaluation",
    "host-code",
    0.9,
    "Evaluation in {} takes much of the job's time.",
    "Evaluate less often, or on fewer samples, in eval() mode and under torch.no_grad(). The "
    "setting is eval_steps for a Trainer, and val_check_interval for Lightning.",
)
PYTHON = Wording(
    "python-code",
    "host-code",
    0.92,
    "The job's own Python code in {} holds up the step.",
    "Make {} cheaper, with tensor or NumPy operations in place of Python loops. Or cache its "
    "result, or run it less often.",
)
_ITERATOR = Wording(
    "slow-iterator",
    "input-bound",
    0.9,
    "The training thread makes its own batches in {}, and that is slow.",
    "Make {} cheaper: vectorise it, or cache its results. Or prefetch batches in a DataLoader "
    "with num_workers > 0.",
)
_BLOCKED = Wording(
    "blocking-call",
    "host-code",
    0.95,
    "{} blocks the step: it sleeps, or waits for I/O, a lock or another process.",
    "Run {} less often, or from a background thread, so that the step need not wait for it.",
)
_ITEMS = Wording(
    "item-calls",
    "overhead-bound",
    0.85,
    "{} reads tensors one value at a time, with .item() or the like.",
    "Compute with whole tensors, and call .item() or .tolist() once on the result, or less often.",
)
_LOOP = Wording(
    "python-loop",
    "overhead-bound",
    0.9,
    "A Python loop in {} calls many small operators.",
    "Vectorise it: replace the loop with operators on the whole batch, or with torch._foreach_ "
    "operators on a list of tensors.",
)
_COPIES = Wording(
    "copies",
    "compute-bound",
    0.85,
    "{} spends its time copying and filling memory.",
    "Avoid the copy: keep the data in the layout and type in which it is used, take views, and "
    "allocate buffers once instead of growing them with torch.cat.",
)
_EXTRA_FORWARD = Wording(
    "extra-forward",
    "compute-bound",
    0.85,
    "{} runs a forward pass in every step that training does not go back through.",
    "If its inputs and weights do not change, precompute and cache its results. If it evaluates, "
    "do so less often.",
)
_HEAVY = Wording(
    "heavy-operator",
    "compute-bound",
    0.75,
    "An expensive operator in {} takes much of the step.",
    "Compute it once if its inputs do not change, or less often. Or find a cheaper form, such as "
    "a built-in operator that makes no large temporary tensor.",
)


def functions(seen: Evidence) -> None:
    trains = bool(seen.account.graph)
    working = seen.select(*OPERATORS, *_HOST, test=lambda each: each.stack)
    core = [each for each in seen.account.slices if each.stack and _is_core(seen, each, trains)]
    # A function that trains is blamed only for its own lines. Any other answers for its callees.
    training = {function_of(f) for each in core for f in seen.places.chain(each.stack)}
    core_lines = {line for each in core for line in seen.places.chain(each.stack)}
    groups = defaultdict(list)
    for each in (s for s in working if not _is_core(seen, s, trains)):
        chain = [function_of(frame) for frame in seen.places.chain(each.stack)]
        roots = [name for name in chain[1:] if name not in training and "<" not in name[0][-8:]]
        # In one long training loop, the code before forward is not that after the update.
        last = seen.places.chain(each.stack)[-1]
        section = sum(function_of(f) == chain[-1] and f.line < last.line for f in core_lines)
        groups[(roots[0], 0) if roots and training else (chain[-1], section)].append(each)
    for group in sorted(groups.values(), key=total, reverse=True):
        in_model = 2 * total(s for s in group if _in_model(s, trains)) > total(group)
        if seen.share(group) >= (_MIN_SHARE_IN_MODEL if in_model else _MIN_SHARE):
            _report(seen, group, trains, training)
    spread = [
        each for each in seen.select(*_HOST) if each.stack and not _is_core(seen, each, trains)
    ]
    if seen.share(spread) >= _MIN_SPREAD_SHARE:
        _report(seen, spread, trains, training)


def _is_core(seen: Evidence, each: Slice, trains: bool) -> bool:
    """Whether this is what any training step must do: its layers, their backward, the update."""
    if each.state in _WAITING:
        return False
    below = seen.places.below(each.stack)
    if each.phase == "optimizer_ms" and below and is_update(each.stack):
        return True
    if trains and not each.in_graph:
        return False
    return _in_layer(seen, each) or places.has_file(below[-1:], _AUTOGRAD)


def _in_layer(seen: Evidence, each: Slice) -> bool:
    if places.calls_module(seen.places.below(each.stack)):
        return True
    return each.state is State.ARITHMETIC and bool(LAYERS.match(each.operator))


def _in_model(each: Slice, trains: bool) -> bool:
    called = places.calls_module(each.stack)
    return each.state in OPERATORS and (each.in_graph or called or not trains)


def _report(seen: Evidence, group: list[Slice], trains: bool, training: set[Function]) -> None:
    wording = _wording(seen, group, trains)
    runs_model = wording in (EVALUATION, _EXTRA_FORWARD)
    stacks = [_above_model(seen, s.stack, training) if runs_model else s.stack for s in group]
    if wording.cause == "rebuilding":
        stacks = [tuple(takewhile(lambda f: "__init__" not in f.function, s)) for s in stacks]
    where = _place(seen, group, stacks, training if runs_model else set())
    name = name_in(where)
    advice = wording.advice.format(name)
    in_loop = places.has_file(group[0].stack, EVENT_LOOP) and wording.kind == "host-code"
    if in_loop:
        wording = wording._replace(cause="event-loop", headline="{} blocks the event loop.")
        advice = f"{blocked_loop_advice(where)} {advice}"
    elif hooks := _hooks(seen, group):
        wording = wording._replace(
            cause="hook", headline=f"A module's hook is slow. {wording.headline}"
        )
        fewer = f"A module has {hooks:,} hooks: register each only once, or remove() its handle."
        advice = f"{fewer if hooks > _MANY_HOOKS else _HOOK_ADVICE} {advice}"
    states = totals((each.state, each.weight) for each in group)
    listed = [f"{time_text(time)} {state.value}" for state, time in list(states.items())[:3]]
    evidence = [f"In the mean recorded step, that is {', '.join(listed)}."]
    operator, time = heaviest_operator(each for each in group if each.state in OPERATORS)
    if 4 * time >= total(group):
        evidence.append(f"Its largest operator is {short_name(operator)}, at {time_text(time)}.")
    evidence += known_costs.library_call([(seen.places.below(s.stack), s.weight) for s in group])
    if 5 * (backward := total(s for s in group if s.phase == "backward_ms")) >= total(group):
        evidence.append(f"{time_text(backward)} of it falls in backward.")
    seen.report(
        group,
        wording.gain,
        cause=wording.cause,
        kind=wording.kind,
        what=f"{name} takes",
        headline=wording.headline.format(name),
        advice=advice,
        where=where,
        evidence=evidence,
    )


def _hooks(seen: Evidence, group: list[Slice]) -> int:
    """If this code runs as a module's hook, how many hooks such a module has."""
    hooks = seen.facts.hooks
    counts = totals(
        (max((hooks.get(f.function, 0) for f in _inside_module(s.stack)), default=0), s.weight)
        for s in group
    )
    return next(iter(counts), 0)


def _inside_module(stack: Stack) -> Stack:
    """The frames that the innermost module call has begun."""
    calls = (at for at in range(len(stack)) if places.is_module_call(stack[at]))
    return stack[max(calls, default=len(stack)) + 1 :]


def _wording(seen: Evidence, group: list[Slice], trains: bool) -> Wording:
    def share(slices: list[Slice]) -> float:
        return total(slices) / max(total(group), 1)

    def in_state(*states: State) -> float:
        return share([each for each in group if each.state in states])

    if known := known_costs.recognise(seen, group, known_costs.IN_FUNCTIONS):
        return known
    in_modules = [s for s in group if not s.in_graph and _in_layer(seen, s)]
    called = (s for s in in_modules if s.state in OPERATORS and places.calls_module(s.stack))
    if trains and share(list(called)) > 0.5:
        return EVALUATION if seen.is_sporadic(group) else _EXTRA_FORWARD
    if share([each for each in group if _makes_batches(seen, each)]) > 0.5:
        return _ITERATOR
    if in_state(*_WAITING) > 0.5:
        return _BLOCKED
    if in_state(State.PYTHON) > 0.5:
        return PYTHON
    if in_state(State.CALLS) > 0.4 or in_state(State.CALLS, State.PYTHON) > 0.6:
        steps = len(seen.rank.lengths)
        items = len(named(seen.rank, "aten::item$")) / steps
        many = items >= _MIN_ITEMS and 12 * items * steps >= len(seen.account.operators)
        return _ITEMS if many else _LOOP
    return _COPIES if in_state(State.MEMORY) >= in_state(State.ARITHMETIC) else _HEAVY


def _makes_batches(seen: Evidence, each: Slice) -> bool:
    """Whether the stack is inside an iterator that is not simply the training loop itself."""
    loop = seen.account.common_functions
    return any(
        frame.function not in loop
        and (frame.function in seen.facts.generators or frame.function.endswith("__next__"))
        and not frame.function.endswith(">")
        for frame in each.stack
        if places.is_own(frame)
    )


def _above_model(seen: Evidence, stack: Stack, training: set[Function]) -> Stack:
    """The stack down to where a function that does not train calls a module."""
    outside = False
    for at in range(len(stack)):
        if outside and places.is_module_call(stack[at]):
            return stack[:at]
        line = seen.places.line(stack[: at + 1])
        outside = outside or bool(
            line and places.is_own(line) and function_of(line) not in training
        )
    return stack


def _place(
    seen: Evidence, group: list[Slice], stacks: list[Stack], shared: set[Function]
) -> str | None:
    """The innermost function that holds half of the group's time, at its heaviest line.

    One that is `shared` with training is named only for want of another.
    """
    chains = list(map(seen.places.chain, stacks))
    pairs = [(chain, each.weight) for chain, each in zip(chains, group, strict=True) if chain]
    inclusive = totals((name, w) for chain, w in pairs for name in set(map(function_of, chain)))
    lines = []
    for chain, weight in pairs:
        held = [frame for frame in chain if 2 * inclusive[function_of(frame)] >= total(group)]
        own = [frame for frame in held if function_of(frame) not in shared]
        lines.append(((own or held or list(chain))[-1], weight))
    return heaviest_line(lines)
