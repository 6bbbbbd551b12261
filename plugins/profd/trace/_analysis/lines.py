"""Adds an account up by source line, and its host code by function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from profd._diagnosis.frames import line_label
from profd._diagnosis.places import Function, function_of
from profd.model.summary import Line
from profd.trace._analysis.account import Account
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._analysis.slices import BLOCKED, ON_CORE, Slice, State, heaviest, totals
from profd.trace._model import Frame

_MAX_LINES = 200
_HOST_CODE = (State.PYTHON, State.COMPILING, *BLOCKED)
_BUSY: dict[int, str] = {
    Role.KERNEL: "kernels",
    Role.COMM_KERNEL: "collectives",
    Role.COPY: "copies",
}
_IDLE = {
    State.ARITHMETIC: "idle in a CPU operator",
    State.MEMORY: "idle in a CPU operator",
    State.CALLS: "idle between launches",
    State.DEVICE: "idle in a synchronisation",
    State.INPUT: "idle for input",
    State.THREAD: "idle for a thread",
    State.GIL: "idle for the GIL",
    State.RANK: "idle in a collective's call",
    State.CORE: "idle for a core",
    State.IDLE: "idle for work",
    State.QUEUED: "idle between queued kernels",
    State.UNSEEN: "idle behind work that the trace lacks",
}


def state_name(account: Account, each: Slice, state: State | None = None) -> str:
    """With a device, host time shows only while the device is idle."""
    state = state or each.state
    if not account.rank.knows_idle or state is State.BUSY:
        return state.value
    if each.on_host or not (device := account.rank.device):
        return _IDLE.get(state, f"idle in {state.value}")
    return _BUSY[device.calls.role[each.kernel]]


def with_stacks(ranks: Iterable[RankTime], made: Mapping[RankTime, Account]) -> Iterator[Account]:
    """The accounts of those that can have lines. Any that is not yet `made` is not kept."""
    for rank in ranks:
        if rank.has_host and (rank.all_samples or len(rank.python_rows)):
            yield made.get(rank) or Account(rank)


def host_code(account: Account) -> dict[Frame, list[Slice]]:
    """What ran or slept between operators, by each function's heaviest line.

    It need not be exposed. Of a rank that was only sampled, it is all of the work.
    """
    by_function: dict[Function, list[tuple[Frame, Slice]]] = defaultdict(list)
    for each in account.slices:
        counts = each.state in _HOST_CODE or account.rank.only_sampled
        line = account.places.line(each.stack) if counts and each.on_host else None
        if line and line.file and each.state is not State.IDLE:
            by_function[function_of(line)].append((line, each))
    return {
        heaviest((line, each.ns) for line, each in own) or own[0][0]: [each for _, each in own]
        for own in by_function.values()
    }


def by_line(account: Account) -> dict[Frame | None, list[Slice]]:
    """The slices that lengthen the step."""
    found: dict[Frame | None, list[Slice]] = defaultdict(list)
    for each in account.slices:
        if each.exposed_ns:
            found[account.places.line(each.stack)].append(each)
    return found


def lines(account: Account) -> tuple[Line, ...]:
    """Longest first. The shortest of very many are joined to the time that has no line."""
    if not account.has_stacks:
        return ()
    unscheduled = account.facts.usage.unscheduled_share
    found: dict[Frame | None, list[tuple[str, float]]] = defaultdict(list)
    for place, slices in by_line(account).items():
        for each in slices:
            time = each.exposed_ns / 1e6
            lost = unscheduled * time if each.on_host and each.state in ON_CORE else 0
            found[place].append((state_name(account, each), time - lost))
            if lost:
                found[place].append((state_name(account, each, State.CORE), lost))
    order = totals((line, time) for line, states in found.items() for _, time in states)
    for line in filter(None, list(order)[_MAX_LINES:]):
        found[None] += found.pop(line)
    rows = (
        Line(where=line and line_label(line), step_ms=sum(t for _, t in own), states=totals(own))
        for line, own in found.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.step_ms))
