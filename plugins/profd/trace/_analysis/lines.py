"""Adds an account up by source line."""

from __future__ import annotations

from collections import defaultdict

from profd.model.summary import Line
from profd.trace._analysis.account import Account
from profd.trace._analysis.roles import Role
from profd.trace._analysis.slices import ON_CORE, Slice, State, totals
from profd.trace._model import Frame, line_label

_MAX_LINES = 200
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


def lines(account: Account) -> tuple[Line, ...]:
    """Longest first. The shortest of very many are joined to the time that has no line."""
    if not account.has_stacks:
        return ()
    unscheduled = account.facts.usage.unscheduled_share
    found: dict[Frame | None, list[tuple[str, float]]] = defaultdict(list)
    for each in account.slices:
        if not each.exposed_ns:
            continue
        states, time = found[account.places.line(each.stack)], each.exposed_ns / 1e6
        lost = unscheduled * time if each.on_host and each.state in ON_CORE else 0
        states.append((state_name(account, each), time - lost))
        if lost:
            states.append((state_name(account, each, State.CORE), lost))
    order = totals((line, time) for line, states in found.items() for _, time in states)
    for line in filter(None, list(order)[_MAX_LINES:]):
        found[None] += found.pop(line)
    rows = (
        Line(where=line and line_label(line), step_ms=sum(t for _, t in own), states=totals(own))
        for line, own in found.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.step_ms))
