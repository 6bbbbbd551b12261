"""A function of the job's takes long, besides the model's layers and the optimizer.

This needs no idea of the cause: the account gives the function and what it was doing. The words
then go by the libraries and operators that it calls.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

from profd._diagnosis import places
from profd._diagnosis.places import function_of
from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import named
from profd.trace._analysis.slices import BLOCKED, OPERATORS, Slice, State, heaviest, total
from profd.trace._analysis.thresholds import DOMINANT, MIN_STEPS, MOST
from profd.trace._findings import known_costs
from profd.trace._findings.function_groups import FunctionGroups
from profd.trace._findings.loops import knows_loops, loop_around
from profd.trace._findings.rule import Claim, Tier, Wording, rule
from profd.trace._findings.wording import how_to_record, name_of, short_name

_MANY = 20
"""Calls in a step, of the kind that one call on a whole tensor would replace."""
_NEAR_WAIT_NS = 2_000_000

_PYTHON = Wording(
    "python-code",
    "host-code",
    0.92,
    "The job's own Python code in {} holds up the step.",
    "Make {} cheaper, with tensor or NumPy operations in place of Python loops. Or cache its "
    "result, or run it less often.",
)
_ONE_CALL = _PYTHON._replace(
    headline="One call in {} holds up the step.",
    advice="Make that call less often or on less data, cache its result, or move it to another "
    "process. If it converts Python lists, keep the data in arrays.",
)
_UNSPLIT = _PYTHON._replace(
    removes=0.8,
    headline="{} takes much of the step, outside the model's layers and its loader.",
    advice="Look at what that line runs or waits for: make it cheaper, or run it less often.",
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
_WAITS = Wording(
    "synchronisation",
    "overhead-bound",
    0.85,
    "{} waits for the device again and again, and the device idles each time.",
    known_costs.KEEP_ON_DEVICE,
)
_LOOP = Wording(
    "python-loop",
    "overhead-bound",
    0.9,
    "A Python loop in {} calls many small operators.",
    "Vectorise it: replace the loop with operators on the whole batch, or with torch._foreach_ "
    "operators on a list of tensors. If each turn needs the result of the last, use a larger "
    "batch, torch.compile or a CUDA graph.",
)
_CALLS = Wording(
    "small-operators",
    "overhead-bound",
    0.6,
    "{} calls many small operators.",
    "Call {} less often and on larger tensors, or use torch.compile on it.",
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


@rule("each function's time", Tier.PATTERN)
def known_calls(account: Account) -> Iterator[Claim]:
    groups = FunctionGroups(account)
    for group in groups:
        if wording := known_costs.recognise(account, group, known_costs.IN_FUNCTIONS):
            yield groups.claim(group, wording)


@rule("each function's time", Tier.FUNCTION)
def functions(account: Account) -> Iterator[Claim]:
    groups = FunctionGroups(account)
    for group in groups:
        in_modules = (s for s in group if not s.in_graph and places.calls_module(s.stack))
        layers = total(s for s in in_modules if s.state in OPERATORS and groups.in_layer(s))
        if groups.trains and layers > MOST * total(group):
            is_rare = account.long_steps_holding(group)
            yield groups.claim(group, known_costs.EVALUATION if is_rare else _EXTRA_FORWARD, True)
        elif wording := _wording(account, group):
            yield from _with_loop(groups, groups.claim(group, wording), wording)


@rule("each function's time", Tier.MODEL)
def unnamed_code(account: Account) -> Iterator[Claim]:
    """A trace without stacks still shows the gaps between its operators."""
    gaps = account.select(State.PYTHON, test=lambda s: not s.stack and s.phase != "optimizer_ms")
    if (
        len(account.rank.lengths) >= MIN_STEPS
        and account.share(gaps) >= account.significant * 5 / 3
    ):
        following = heaviest((each.operator, each.exposed_ns) for each in gaps)
        yield Claim(
            slices=gaps,
            removes=_PYTHON.removes,
            cause=_PYTHON.cause,
            kind=_PYTHON.kind,
            what="Host code between operators takes",
            headline="The job's own Python code holds up the step.",
            advice=f"{how_to_record(account.rank, 'stacks')} to name the function.",
            evidence=[f"Most of it comes before {short_name(following)}."] if following else [],
            exact=True,
        )


def _wording(account: Account, group: list[Slice]) -> Wording | None:
    def in_state(*states: State) -> float:
        return total(each for each in group if each.state in states) / max(total(group), 1)

    if total(each for each in group if _makes_batches(account, each)) > MOST * total(group):
        return _ITERATOR
    if in_state(*BLOCKED) > MOST:
        return _BLOCKED
    if in_state(State.RUNNING) > MOST:
        return _UNSPLIT
    if account.per_step(len(account.syncs)) >= _MANY / 4 and _waits_here(account, group):
        return _WAITS
    if in_state(State.PYTHON, State.GC) > MOST:
        return _PYTHON
    if in_state(State.CALLS) > DOMINANT or in_state(State.CALLS, State.PYTHON) > 1 - DOMINANT:
        items = len(named(account.rank, "aten::item$"))
        many = account.per_step(items) >= _MANY and 12 * items >= len(account.operators)
        return _ITEMS if many and not account.rank.knows_idle else _LOOP
    if in_state(State.DEVICE, State.COPY) > MOST:
        return None
    if in_state(State.ARITHMETIC, State.MEMORY) < DOMINANT:
        return _UNSPLIT
    return _COPIES if in_state(State.MEMORY) >= in_state(State.ARITHMETIC) else _HEAVY


def _waits_here(account: Account, group: list[Slice]) -> bool:
    """Whether most of the function's idle time comes just after a wait of its own."""
    waits = account.syncs.time()
    idle = [each for each in group if each.on_host and each.exposed_ns]
    times = account.as_recorded(idle)
    near = waits.within(times - _NEAR_WAIT_NS, times) > 0
    if not any(each.state is State.DEVICE for each in group):  # samples may miss short ones
        near &= waits.within(times, times + _NEAR_WAIT_NS // 10) > 0
    known = compress(idle, account.rank.recorded.find(times) >= 0)
    return total(compress(idle, near)) > DOMINANT * total(known)


def _with_loop(groups: FunctionGroups, claim: Claim, wording: Wording) -> Iterator[Claim]:
    """Words on a loop need one, which may be in a caller. Without one, a single call is slow."""
    account, group = groups.account, list(claim.slices)
    loop, is_known = loop_around(account, group), knows_loops(account, claim.place)
    if claim.cause == wording.cause == _LOOP.cause:
        if loop and claim.place and function_of(loop) != function_of(claim.place):
            inside = f"Most of it is in {name_of(claim.place)}, which that loop calls."
            claim = _LOOP.claim(
                name_of(loop), slices=group, place=loop, evidence=[inside, *claim.evidence]
            )
        elif account.rank.knows_idle and not loop:
            return  # it is the job as a whole that is bound by its launches
        elif is_known and not loop:
            claim = groups.claim(group, _CALLS)
    elif wording is _PYTHON:
        call, share = known_costs.library_call(groups.callees(group))
        line = total(each for each in group if account.places.line(each.stack) == claim.place)
        if share > 1 - DOMINANT:
            called = call.replace("{", "{{").replace("}", "}}")
            headline = "{} spends its time in " + called + "."
            claim = groups.claim(group, _ONE_CALL._replace(headline=headline))
        elif is_known and not loop and line > (1 - DOMINANT) * total(group):
            claim = groups.claim(group, _ONE_CALL)
    if claim.place and not claim.place.file:
        claim = replace(
            claim,
            advice=f"{how_to_record(account.rank, 'stacks')} to name the function. {claim.advice}",
        )
    yield claim


def _makes_batches(account: Account, each: Slice) -> bool:
    """Whether the stack is inside an iterator that is not simply the training loop itself."""
    return any(
        function_of(frame) not in account.training_functions
        and (frame.function in account.facts.generators or frame.function.endswith("__next__"))
        and not frame.function.endswith(">")
        for frame in each.stack
        if places.is_own(frame)
    )
