"""The first half of a capture's life: arming agents, and following them until they deliver."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import structlog
from msgspec.structs import replace

from profd.daemon import _proc, _workers
from profd.daemon._bus import Bus
from profd.daemon._registry import Agent, Registry, tame
from profd.daemon._run import Run, Slot
from profd.daemon._store import Store
from profd.daemon._storing import Storing
from profd.daemon._timeouts import (
    GRACE_S,
    first_step_timeout,
    gave_up,
    window_timeout,
)
from profd.model import Busy, Capture, NoAgent, Options, ProfdError, State, Target, wire
from profd.v1 import capture_pb2
from profd.v1.agent_pb2 import AgentMessage, Result

MAX_RUNS = 256
ARM_TIMEOUT_S = 2.0
REJOIN_S = 3.0
ARTIFACT_KINDS = ("kineto", "spans", "etdump")
_FROM_AGENT = (
    *("first_step", "last_step", "steps", "step_source", "reason", "notes"),
    *("pause_ms", "start_ms", "stop_ms", "normal_step_ms"),
)
_PROGRESS = {
    capture_pb2.STATE_WAITING: State.WAITING,
    capture_pb2.STATE_WARMUP: State.WARMUP,
    capture_pb2.STATE_RECORDING: State.RECORDING,
    capture_pb2.STATE_FINISHING: State.FINISHING,
}

log = structlog.get_logger()


class Lifecycle:
    def __init__(self, registry: Registry, store: Store, bus: Bus) -> None:
        self.runs: dict[str, Run] = {}
        self._registry = registry
        self._store = store
        self._bus = bus
        self._storing = Storing(store)
        self._tasks: set[asyncio.Task[None]] = set()

    async def trigger(self, agents: list[Agent], options: Options) -> Capture:
        """Arm the agents. Raises if none of them can be."""
        if len(self.runs) >= MAX_RUNS:
            raise Busy(f"{MAX_RUNS} captures are in progress. Wait for one, or cancel it.")
        patience = first_step_timeout(options)
        options = replace(options, timeout_s=window_timeout(options, [a.process for a in agents]))
        capture = await asyncio.to_thread(self._create, agents, options)
        run = self.runs[capture.id] = Run(capture, {a.pid: a for a in agents}, self._bus)
        # Shielded, so that a client that goes away leaves no capture half armed.
        return await asyncio.shield(self._arm_all(run, patience))

    def stop(self, run: Run, discard: bool) -> None:
        if run.cancelled:
            raise Busy(f"Capture {run.id} is already being cancelled.")
        run.stopped, run.cancelled = True, discard
        for slot in run.slots.values():
            if slot.awaited and slot.agent is not None:
                slot.agent.connection.send(stop={"capture_id": run.id, "discard": discard})
        if discard:  # a stopped or hung job must not keep the user waiting
            run.deadline = min(run.deadline, time.time())
            self._spawn(self._enforce_deadline(run))

    async def resume(self) -> None:
        """Take up the captures that an earlier daemon left unfinished."""
        for capture in await asyncio.to_thread(self._store.captures):
            with suppress(OSError):
                if not capture.state.final and self._store.lock(capture.id):
                    run = self._follow(Run(capture, {}, self._bus))
                    for slot in run.slots.values():
                        self._spawn(self._await_return(run, slot, "The daemon was restarted, and "))

    async def close(self) -> None:
        """End the open windows. Their traces will be delivered to the next daemon."""
        for run in self.runs.values():
            if not run.cancelled:
                self.stop(run, discard=False)
            run.orphan()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._storing.checker.close()

    # What agents do.

    def joined(self, agent: Agent) -> None:
        for run in self.runs.values():
            slot = run.slots.get(agent.pid)
            if slot is not None and slot.is_for(agent) and run.id in agent.known:
                slot.agent, slot.heard = agent, time.monotonic()
                if run.stopped:
                    agent.connection.send(stop={"capture_id": run.id, "discard": run.cancelled})
            else:
                _workers.enlist(run, [agent])

    def left(self, agent: Agent) -> None:
        for run in self.runs.values():
            slot = run.slots.get(agent.pid)
            if slot is not None and slot.agent is agent:
                slot.agent = None
                self._spawn(self._await_return(run, slot, ""))

    def said(self, agent: Agent, message: AgentMessage, files: list[int]) -> None:
        if message.HasField("result"):
            self._spawn(self._receive(agent, message.result, files))
        elif message.HasField("attach"):
            capture_id = message.attach.capture_id
            _workers.attach(self.runs.get(capture_id), agent, capture_id, files[0])
        elif message.status.role == capture_pb2.ROLE_TRAINER:
            self._storing.checker.warm()
        elif (run := self.runs.get(message.progress.capture_id)) is not None:
            slot = run.slots.get(agent.pid)
            state = _PROGRESS.get(message.progress.state)
            if slot is not None and slot.agent is agent and slot.awaited and state is not None:
                slot.heard, where = time.monotonic(), tame(message.progress.stalled_in)
                reason = f"The job is taking no steps, in {where}." if where else ""
                run.update(slot, state=state, steps=message.progress.steps, reason=reason)
                if state is State.FINISHING:
                    self._storing.checker.warm()

    # The steps of a run.

    def _create(self, agents: list[Agent], options: Options) -> Capture:
        targets = tuple(
            Target(
                pid=agent.pid,
                rank=agent.process.rank,
                world_size=agent.process.world_size,
                host=agent.process.host,
                command=agent.process.command,
                process_started=agent.started,
            )
            for agent in agents
        )
        capture_id = ""
        try:
            capture_id = self._store.create()
            capture = Capture(id=capture_id, created=time.time(), options=options, targets=targets)
            self._store.save(capture)
        except OSError as error:
            self._discard(capture_id)
            raise ProfdError(
                f"Cannot write to the store {self._store.root}: {error.strerror}. "
                "Make room with `profctl rm`, or set PROFD_STORE and restart the daemon."
            ) from None
        return capture

    def _discard(self, capture_id: str) -> None:
        self._store.unlock(capture_id)
        with suppress(ProfdError):
            self._store.remove(capture_id)

    async def _arm_all(self, run: Run, patience: float) -> Capture:
        message = {**run.arm_message(), "first_step_timeout_s": patience}
        errors = await asyncio.gather(*(self._arm(run, s, message) for s in run.slots.values()))
        if all(errors):
            del self.runs[run.id]
            await asyncio.to_thread(self._discard, run.id)
            raise next(filter(None, errors))
        for slot, error in zip(run.slots.values(), errors, strict=True):
            if error is not None:
                run.fail(slot, str(error))
        _workers.enlist(run, list(self._registry.agents.values()))
        return self._follow(run).snapshot()

    async def _arm(self, run: Run, slot: Slot, message: dict[str, Any]) -> ProfdError | None:
        agent, who = slot.agent, f"Process {slot.target.pid}"
        answer = await agent.connection.ask(ARM_TIMEOUT_S, arm=message) if agent else None
        if agent is None or (answer is None and not agent.connection.open):
            return NoAgent(f"{who} has just gone. `profctl list` shows what is running.")
        if answer is None:  # the request waits in its socket
            if slot.target.state is State.WAITING:
                run.update(slot, reason="Its agent is not answering.")
        elif answer.armed.busy:
            return Busy(
                f"{who} is busy: {tame(answer.armed.busy)}. Try again when that has finished; "
                "`profctl stop ID` ends a capture now."
            )
        elif answer.armed.refusal:
            return NoAgent(f"{who} cannot be captured: {tame(answer.armed.refusal)}.")
        return None

    def _follow(self, run: Run) -> Run:
        self.runs[run.id] = run
        run.announce()
        self._spawn(self._complete(run))
        self._spawn(self._enforce_deadline(run))
        return run

    async def _complete(self, run: Run) -> None:
        await self._storing.conclude(run)
        _workers.dismiss(run, list(self._registry.agents.values()))
        capture, saved = run.concluded(), True
        try:
            await asyncio.to_thread(self._store.prune, capture)
            await asyncio.to_thread(self._store.save, capture)
        except OSError as error:
            log.error("store.unwritable", capture=run.id, error=str(error))
            saved = False
        for slot in run.slots.values():
            if slot.agent is not None and ((slot.stored and saved) or run.cancelled):
                slot.agent.connection.send(stored={"capture_id": run.id})
        for evicted in await asyncio.to_thread(self._store.evict):
            self._bus.publish("capture.removed", capture_id=evicted, detail="The store was full.")
        self._store.unlock(run.id)
        if saved:  # else only memory knows how it ended
            del self.runs[run.id]
        run.announce(capture.state)

    async def _enforce_deadline(self, run: Run) -> None:
        """The agent ends its own window. This is for one that cannot: stopped, or stuck in C."""
        while waiting := [slot for slot in run.slots.values() if slot.awaited]:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    run.over.wait(), max(run.deadline - time.time(), 0) + GRACE_S
                )
            for slot in waiting:
                if slot.awaited and (reason := gave_up(run, slot)):
                    if slot.agent is not None:
                        slot.agent.connection.send(stop={"capture_id": run.id})
                    run.fail(slot, reason)

    async def _await_return(self, run: Run, slot: Slot, preface: str) -> None:
        target = slot.target
        if _proc.alive(target.pid, target.process_started):
            exited = asyncio.Event()
            stop_watching = _proc.on_exit(target.pid, exited.set)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(exited.wait(), REJOIN_S)
            stop_watching()
        await asyncio.sleep(0)  # a result that came with its last breath goes first
        if slot.agent is not None:
            return
        if _proc.alive(target.pid, target.process_started):
            reason = "its agent did not come back. If it has a trace, that will still be stored."
        else:
            phase = "" if preface else f" while {slot.target.state.value}"  # a manifest's is stale
            reason = f"the process ended{phase}, with no trace delivered."
        run.fail(slot, preface + reason if preface else reason.capitalize())

    async def _receive(self, agent: Agent, result: Result, files: list[int]) -> None:
        told = wire.value(result.target, Target)
        usable = told.state.has_result and files and set(result.artifacts) <= set(ARTIFACT_KINDS)
        run = self.runs.get(result.capture_id)
        slot = run.slots.get(agent.pid) if run is not None else None
        if usable and not (slot is not None and slot.awaited):
            run = await self._reopen(agent, result.capture_id)
            slot = run.slots.get(agent.pid) if run is not None else None
        if run is not None and slot is not None and slot.awaited and slot.is_for(agent):
            facts = {name: tame(getattr(told, name)) for name in _FROM_AGENT}
            if usable:
                run.update(slot, state=State.STORING, **facts)
                slot.delivery.set_result(list(zip(result.artifacts, files, strict=True)))
                return
            run.update(slot, **facts)
            run.fail(slot, slot.target.reason or "The agent delivered no trace.")
        for file in files:
            os.close(file)
        agent.connection.send(stored={"capture_id": result.capture_id})

    async def _reopen(self, agent: Agent, capture_id: str) -> Run | None:
        """A trace has come for a target that was given up: it is still worth having."""
        while (run := self.runs.get(capture_id)) is not None and not run.over.is_set():
            await run.over.wait()
        try:
            capture = run.snapshot() if run is not None else self._store.load(capture_id)
            wanted = [
                target
                for target in capture.targets
                if (target.pid, target.process_started) == (agent.pid, agent.started)
                if target.state is State.FAILED and not target.artifacts
            ]
            if not wanted or not self._store.lock(capture_id):
                return None
        except (ProfdError, OSError):
            return None
        targets = [replace(t, state=State.FINISHING) if t in wanted else t for t in capture.targets]
        reopened = replace(capture, targets=tuple(targets))
        return self._follow(Run(reopened, {agent.pid: agent}, self._bus))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            log.error("daemon.error", exc_info=task.exception())
