"""Starts a capture: plans it, creates it in the store, and arms its agents."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from profd.agent._recorders.ring.memory import SharedMemory
from profd.agent._shared import reasons
from profd.daemon._agents.registry import Agent
from profd.daemon._agents.sanitizing import sanitize, sanitize_code
from profd.daemon._agents.selection import Selection
from profd.daemon._captures import past
from profd.daemon._captures.clock import Clock
from profd.daemon._captures.run import Reason, Run, Slot
from profd.daemon._store.store import Store
from profd.model import (
    Busy,
    Capture,
    NoAgent,
    Options,
    Process,
    ProfdError,
    Selector,
    State,
    Target,
    check_selector,
    jobs,
)
from profd.model._records import INCIDENT_CALLER, POSTMORTEM_CALLER
from profd.v1.agent_pb2 import Armed

ARM_TIMEOUT_S = 2.0
_SURVEY_TIMEOUT_S = 0.5


class _Refusal(NamedTuple):
    """Why one target could not be armed."""

    code: str
    error: ProfdError


def plan(selection: Selection, options: Options) -> jobs.Plan:
    """Plan a capture of this host's agents, with a failed target for each missing rank."""
    armed_by = time.time() + jobs.arming_time_s(len(selection.agents))
    planned = jobs.plan_start([agent.process for agent in selection.agents], options, armed_by)
    targets = sorted((*planned.targets, *selection.absent), key=lambda target: target.rank or 0)
    return replace(planned, targets=tuple(targets))


def plan_share(share: list[Target], options: Options, agents: Mapping[int, Agent]) -> jobs.Plan:
    """Take this host's part of a capture that a client has planned over several hosts.

    The agreed start step is close, so there is no time to ask the agents for a fresh status.
    """
    check_selector(Selector(pids=tuple(target.pid for target in share)))
    targets = {
        t.pid: jobs.target_of(agents[t.pid].process, t.start_step)
        if t.pid in agents
        else Target(pid=t.pid, rank=t.rank)
        for t in share
    }
    return jobs.Plan(options=options, targets=tuple(targets.values()), spans_hosts=True)


def create(
    store: Store, planned: jobs.Plan, agents: Mapping[int, Agent], caller: str, clock: Clock
) -> Capture:
    """Create the capture's folder and manifest. This blocks: call it in a thread."""
    targets = tuple(
        replace(target, process_started=agents[target.pid].start_time)
        if target.pid in agents
        else target
        for target in planned.targets
    )
    capture_id = ""
    try:
        capture = Capture(
            id=(capture_id := store.create()),
            created=clock.time(),
            options=planned.options,
            targets=targets,
            alignment=planned.alignment,
            notes=planned.notes,
            caller=caller,
        )
        store.save(capture)
    except OSError as error:
        discard(store, capture_id)
        raise unwritable_error(store, error) from None
    return capture


def unwritable_error(store: Store, error: OSError) -> ProfdError:
    return ProfdError(
        f"Cannot write to the store {store.root}: {error.strerror}. "
        "Make room with `profctl rm`, or set PROFD_STORE and restart the daemon."
    )


def discard(store: Store, capture_id: str) -> None:
    store.unlock(capture_id)
    with suppress(ProfdError):
        store.remove(capture_id)


async def arm(run: Run, first_step_timeout_s: float) -> None:
    """Arm all agents at once. Raises if every one refuses. Otherwise, only those targets fail."""
    slots = [slot for slot in run.slots.values() if slot.pending]
    refusals = await asyncio.gather(*(_arm(run, slot, first_step_timeout_s) for slot in slots))
    _refuse(run, slots, refusals)


async def take_past(run: Run, rings: Mapping[int, SharedMemory | None], folder: Path) -> None:
    """Like `arm`, for steps that are past. The targets have their files when this returns."""
    slots = [slot for slot in run.slots.values() if slot.pending]
    asked = None
    if run.snapshot().caller not in (INCIDENT_CALLER, POSTMORTEM_CALLER):
        asked = time.time()
        await asyncio.gather(*(_survey(slot.agent) for slot in slots if slot.agent))
    refusals = await asyncio.gather(
        *(_take(run, s, rings.get(s.target.pid), folder, asked) for s in slots)
    )
    _refuse(run, slots, refusals)


async def retake_past(run: Run, slot: Slot, folder: Path) -> None:
    """After a daemon was killed before it had stored them. The ring may still have them."""
    if (refusal := await _take(run, slot, None, folder, asked=run.snapshot().created)) is not None:
        is_gone = refusal.code in (reasons.NO_STEPS, reasons.NOT_HELD)
        why = "The flight recorder no longer holds them." if is_gone else str(refusal.error)
        text = f"The daemon was restarted before it had stored these steps. {why}"
        run.fail(slot, Reason(reasons.NOT_HELD if is_gone else refusal.code, text))


def _refuse(run: Run, slots: list[Slot], refusals: list[_Refusal | None]) -> None:
    if all(refusals):
        raise next(filter(None, refusals)).error
    for slot, refusal in zip(slots, refusals, strict=True):
        if refusal is not None:
            run.fail(slot, Reason(refusal.code, str(refusal.error)))


async def _survey(agent: Agent) -> None:
    """A job that cannot answer has older facts in its flight recorder."""
    if agent.process.recorder and not agent.process.stale:
        await agent.connection.ask(_SURVEY_TIMEOUT_S, survey={})


async def _take(
    run: Run, slot: Slot, ring: SharedMemory | None, folder: Path, asked: float | None = None
) -> _Refusal | None:
    if (agent := slot.agent) is None:
        return _gone(slot.target.pid)
    if (ring := ring or await agent.wait_for_ring()) is None:
        return _Refusal(reasons.UNSUPPORTED, _no_ring_error(agent.process))
    try:
        if (first := slot.target.start_step) is not None or agent.ended is None:
            take = partial(past.take, ring, agent.process, run.options, first)
            take = partial(take, asked=agent.ended or asked, is_dead=agent.ended is not None)
        else:
            count = run.options.last_steps or 1
            take = partial(past.take_last, ring, agent.process, count, agent.ended)
        taken = await asyncio.to_thread(take, folder)
    except OSError as error:
        text = f"Cannot write to {folder.parent}: {error.strerror}. Make room with `profctl rm`."
        return _Refusal(reasons.STORE_FAILED, ProfdError(text))
    if not taken.files:
        return _Refusal(taken.reason.code, Busy(f"Process {agent.pid}: {taken.reason.text}"))
    _deliver(run, slot, taken)
    return None


async def salvage(run: Run, slot: Slot, folder: Path) -> None:
    """For a target that has died: deliver what its ring has of the window, if anything."""
    if (window := slot.window) is not None and slot.pending and not run.cancelled:
        arguments = (window.ring, window.agent.process, run.options, window, folder)
        with suppress(OSError):
            if (taken := await asyncio.to_thread(past.take_window, *arguments)).files:
                _deliver(run, slot, taken)


def _deliver(run: Run, slot: Slot, taken: past.Taken) -> None:
    if slot.pending:
        run.update(slot, taken.reason, state=State.STORING, start_step=None, **taken.fields)
        slot.delivery.set_result(taken.files)
    else:  # it has been given up meanwhile
        for _, file in taken.files:
            os.close(file)


def _no_ring_error(process: Process) -> ProfdError:
    why = process.recorder_reason
    if process.recorder:
        why = "its agent has not handed it over: it is not answering, or the job closed its file"
    return NoAgent(
        f"Process {process.pid} has no flight recorder, as {why}. A capture without --last and "
        "--recorder needs none."
    )


def _gone(pid: int) -> _Refusal:
    error = NoAgent(f"Process {pid} has just gone. `profctl list` shows what is running.")
    return _Refusal(reasons.MISSING, error)


async def _arm(run: Run, slot: Slot, first_step_timeout_s: float) -> _Refusal | None:
    agent, who = slot.agent, f"Process {slot.target.pid}"
    message = run.arm_message(slot.target.start_step)
    message["first_step_timeout_s"] = first_step_timeout_s
    answer = await agent.connection.ask(ARM_TIMEOUT_S, arm=message) if agent else None
    if agent is None or (answer is None and not agent.connection.open):
        return _gone(slot.target.pid)
    if answer is None:  # the request stays in the socket, so the agent may still take it
        if slot.target.state is State.WAITING:
            run.update(slot, Reason(reasons.NOT_ANSWERING, "Its agent is not answering."))
        return None
    return _read_refusal(who, answer.armed) if answer.armed.reason_code else None


def _read_refusal(who: str, armed: Armed) -> _Refusal:
    """The agent puts its sentence in `busy` if a retry may succeed, and otherwise in `refusal`."""
    code = sanitize_code(armed.reason_code)
    if not armed.busy:
        why = sanitize(armed.refusal) or code
        return _Refusal(code, NoAgent(f"{who} cannot be captured: {why}."))
    advice = "Try again when that has finished"
    if code == reasons.CAPTURE_RUNNING:
        advice += ", or end it now with `profctl stop ID`"
    return _Refusal(code, Busy(f"{who} is busy: {sanitize(armed.busy)}. {advice}."))
