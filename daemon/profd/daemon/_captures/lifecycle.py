"""Runs each capture: arms its agents, tracks their progress, and receives their traces.

`results.py` then stores and checks the traces. A capture survives a restart of the daemon, because
its manifest is on disk from the start and each agent keeps its trace until told that it is stored.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress

import structlog
from msgspec.structs import replace

from profd import host
from profd.agent._recorders.ring.layout import RINGS
from profd.agent._recorders.ring.memory import SharedMemory
from profd.agent._shared import reasons
from profd.daemon._agents import exits
from profd.daemon._agents.registry import Agent, Registry
from profd.daemon._agents.sanitizing import sanitize, sanitize_code, sanitize_kind
from profd.daemon._bus import Bus
from profd.daemon._captures import arming, facts, workers
from profd.daemon._captures.clock import Clock
from profd.daemon._captures.drain import Drain
from profd.daemon._captures.results import ResultWriter, evict
from profd.daemon._captures.run import NO_REASON, OpenWindow, Reason, Run, Slot, is_same_process
from profd.daemon._captures.timeouts import GRACE_S, first_step_timeout, overdue, window_timeout
from profd.daemon._store.checker import Checker
from profd.daemon._store.store import Store
from profd.daemon._tasks import Tasks, uninterrupted
from profd.model import Busy, Capture, NotFound, ProfdError, State, Target, jobs, wire
from profd.model._records import is_past
from profd.v1 import capture_pb2
from profd.v1.agent_pb2 import AgentMessage, Progress, Result

MAX_RUNS = 256
REJOIN_S = 3.0
"""How long a target's agent has to reconnect before the target fails."""
_REOPEN_PAUSES_S = (0.1, 1.0, 5.0, 15.0, 60.0, 0.0)
"""The pause after each failed attempt to reopen a capture for a trace that came late."""
_REPORTED_FIELDS = (
    *("first_step", "last_step", "steps", "step_source", "notes", "recorder"),
    *("pause_ms", "start_ms", "stop_ms", "normal_step_ms"),
)
"""The fields of a target, besides its reason, that the daemon takes from the agent's Result."""
_EARLY_ENDS = (reasons.PROCESS_EXITED, reasons.STOPPED, reasons.THREAD_ENDED)
_PROGRESS_STATES = {
    capture_pb2.STATE_WAITING: State.WAITING,
    capture_pb2.STATE_WARMUP: State.WARMUP,
    capture_pb2.STATE_RECORDING: State.RECORDING,
    capture_pb2.STATE_FINISHING: State.FINISHING,
}

log = structlog.get_logger()


class Lifecycle:
    def __init__(
        self, registry: Registry, store: Store, bus: Bus, checker: Checker, clock: Clock = time
    ) -> None:
        self.runs: dict[str, Run] = {}
        """The captures in progress, by id."""
        self._registry = registry
        self._store = store
        self._bus = bus
        self._checker = checker
        self._clock = clock
        self._results = ResultWriter(store, checker)
        self._late: set[tuple[Agent, str]] = set()
        """The traces that wait for their capture to be reopened. Each holds open files."""
        self._tasks = Tasks()

    async def trigger(
        self, plan: jobs.Plan, caller: str, rings: Mapping[Agent, SharedMemory] | None = None
    ) -> Capture:
        """Create a capture and arm its targets. Raises if no target can be armed.

        With `rings`, past steps come from those, whether or not their agents are still there.
        """
        if len(self.runs) >= MAX_RUNS:
            raise Busy(f"{MAX_RUNS} captures are in progress. Wait for one, or cancel it.")
        connected = {agent.pid: agent for agent in rings} if rings else self._registry.agents
        agents = {t.pid: connected[t.pid] for t in plan.targets if t.pid in connected}
        memories = {pid: (rings or {}).get(agent, agent.ring) for pid, agent in agents.items()}
        first_step_timeout_s = first_step_timeout(plan.options)
        timeout = window_timeout(plan.options, [agent.process for agent in agents.values()])
        plan = replace(plan, options=replace(plan.options, timeout_s=timeout))
        started: list[Run] = []

        async def start() -> Capture:
            capture = await asyncio.to_thread(
                arming.create, self._store, plan, agents, caller, self._clock
            )
            run = self.runs[capture.id] = Run(capture, agents, self._bus, self._clock)
            run.spans_hosts, run.may_end_early = plan.spans_hosts, plan.may_end_early
            capture = await self._arm(run, first_step_timeout_s, memories)
            started.append(run)
            return capture

        try:
            return await uninterrupted(start())
        except asyncio.CancelledError:
            # The caller has gone without the capture's id, so nobody would ever stop it.
            if started and not started[0].stopped:
                self.stop(started[0], discard=True)
            raise

    def stop(self, run: Run, discard: bool) -> None:
        """End the window early. With `discard`, cancel the capture and keep no trace."""
        if run.cancelled:
            raise Busy(f"Capture {run.id} is already being cancelled.")
        run.stopped, run.cancelled = True, discard
        for slot in run.slots.values():
            if slot.pending and slot.agent is not None:
                slot.agent.connection.send(stop={"capture_id": run.id, "discard": discard})
        if discard:  # a stopped or hung job must not keep the user waiting
            run.deadline = min(run.deadline, self._clock.time())
            self._tasks.spawn(self._enforce_deadline(run))

    async def resume(self) -> None:
        """Take over the captures that an earlier daemon left unfinished."""
        for capture in await asyncio.to_thread(self._store.captures):
            if not capture.state.final:
                with suppress(OSError, ProfdError):
                    self._take_over(await asyncio.to_thread(self._store.claim, capture.id), {})

    async def close(self) -> None:
        """End the open windows. The agents deliver those traces to the next daemon."""
        for run in self.runs.values():
            if not run.cancelled:
                self.stop(run, discard=False)
            run.hand_off()
        await self._tasks.close()

    # The registry calls these three.

    def on_join(self, agent: Agent) -> None:
        for run in self.runs.values():
            slot = run.slots.get(agent.pid)
            if slot and is_same_process(slot.target, agent) and run.id in agent.known_captures:
                slot.agent, slot.last_heard = agent, self._clock.monotonic()
                if run.stopped:
                    agent.connection.send(stop={"capture_id": run.id, "discard": run.cancelled})
            elif slot and is_same_process(slot.target, agent) and is_past(run.options):
                if slot.pending and slot.agent is None:
                    slot.agent = agent
                    self._tasks.spawn(arming.retake_past(run, slot, self._store.folder(run.id)))
            else:
                workers.start_recording(run, [agent])

    def on_leave(self, agent: Agent) -> None:
        for run in self.runs.values():
            slot = run.slots.get(agent.pid)
            if slot is not None and slot.agent is agent and not is_past(run.options):
                slot.agent = None
                self._tasks.spawn(self._await_reconnect(run, slot, after_restart=False))

    def on_message(self, agent: Agent, message: AgentMessage, files: list[int]) -> None:
        if message.HasField("result"):
            self._tasks.spawn(self._on_result(agent, message.result, files))
        elif message.HasField("attach"):  # the protocol's name for a loader worker's span file
            capture_id = message.attach.capture_id
            workers.accept_span_file(self.runs.get(capture_id), agent, capture_id, files[0])
        elif message.status.role == capture_pb2.ROLE_TRAINER:
            self._checker.prestart()
        elif message.HasField("progress"):
            self._on_progress(agent, message.progress)

    # The stages of a run.

    async def _arm(
        self, run: Run, first_step_timeout_s: float, rings: Mapping[int, SharedMemory | None]
    ) -> Capture:
        try:
            facts.ask_for_goodput(run)
            if is_past(run.options):
                self._checker.prestart()
                await arming.take_past(run, rings, self._store.folder(run.id))
            else:
                await arming.arm(run, first_step_timeout_s)
        except ProfdError:
            del self.runs[run.id]
            await asyncio.to_thread(arming.discard, self._store, run.id)
            raise
        workers.start_recording(run, list(self._registry.agents.values()))
        return self._track(run).snapshot()

    def _track(self, run: Run) -> Run:
        """Start the two tasks that see a run to its end."""
        self.runs[run.id] = run
        run.publish_state()
        self._tasks.spawn(self._complete(run))
        self._tasks.spawn(self._enforce_deadline(run))
        return run

    def _take_over(self, capture: Capture, agents: dict[int, Agent]) -> None:
        """Run a capture from its manifest. The caller has locked it."""
        run = self._track(Run(capture, agents, self._bus, self._clock))
        for slot in run.slots.values():
            if slot.pending and slot.agent is None:
                self._tasks.spawn(self._await_reconnect(run, slot, after_restart=True))

    def _on_progress(self, agent: Agent, progress: Progress) -> None:
        if (run := self.runs.get(progress.capture_id)) is None:
            return
        slot, state = run.slots.get(agent.pid), _PROGRESS_STATES.get(progress.state)
        if slot is None or slot.agent is not agent or not slot.pending or state is None:
            return
        slot.last_heard = self._clock.monotonic()
        if progress.first_chunks and slot.drained is None and agent.ring is not None:
            drain = Drain(agent.ring, progress.first_chunks, self._store.folder(run.id))
            slot.drained = asyncio.create_task(drain.run_until(slot.delivery))
            if len(first_chunks := list(progress.first_chunks)) == len(RINGS):
                slot.window = OpenWindow(agent, agent.ring, first_chunks, self._clock.time())
        reason = NO_REASON
        if place := sanitize(progress.stalled_in):
            reason = Reason(reasons.STALLED, f"The job is taking no steps, in {place}.")
        run.update(slot, reason, state=state, steps=progress.steps)
        if state is State.FINISHING:
            self._checker.prestart()

    async def _complete(self, run: Run) -> None:
        """Wait for every target, save the final manifest, and let the agents drop their traces."""
        await self._results.write(run)
        workers.stop_recording(run, list(self._registry.agents.values()))
        capture, saved = run.final_snapshot(), True
        try:
            await asyncio.to_thread(self._store.prune, capture)
            await asyncio.to_thread(self._store.save, capture)
        except OSError as error:
            log.error("store.unwritable", capture=run.id, error=str(error))
            saved = False
        for slot in run.slots.values():
            if slot.agent is not None and ((slot.stored and saved) or run.cancelled):
                slot.agent.connection.send(stored={"capture_id": run.id})
        await evict(self._store, self._bus)
        await asyncio.to_thread(self._store.unlock, run.id)
        # A run that is not saved stays, as the only record of how the capture ended.
        if saved and self.runs.get(run.id) is run:
            del self.runs[run.id]
        run.publish_state(capture.state)

    async def _enforce_deadline(self, run: Run) -> None:
        """Fail the targets whose agents cannot end their own windows: stopped, or stuck in C."""
        while any(slot.pending for slot in run.slots.values()):
            # With several ranks, check before the deadline too, for a rank that was left behind.
            several = run.spans_hosts or len(run.slots) > 1
            pause = 0 if several else max(run.deadline - self._clock.time(), 0)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(run.finished.wait(), pause + GRACE_S)
            for slot, reason in overdue(run, self._clock):
                if slot.agent is not None:
                    slot.agent.connection.send(stop={"capture_id": run.id})
                run.fail(slot, reason)

    async def _await_reconnect(self, run: Run, slot: Slot, after_restart: bool) -> None:
        """Fail a target that has no connection, unless its agent reconnects in time."""
        pid, start_time = slot.target.pid, slot.target.process_started
        if host.is_alive(pid, start_time):
            exited = asyncio.Event()
            cancel_exit_watch = exits.on_exit(pid, exited.set)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(exited.wait(), REJOIN_S)
            cancel_exit_watch()
        await asyncio.sleep(0)  # first handle a Result that was sent just before the exit
        if slot.agent is not None:
            return
        if host.is_alive(pid, start_time):
            code = reasons.NOT_ANSWERING
            text = "its agent did not come back. If it has a trace, that will still be stored."
        else:
            await arming.salvage(run, slot, self._store.folder(run.id))
            # After a restart, the state comes from the manifest and is out of date.
            phase = "" if after_restart else f" while {slot.target.state.value}"
            code = reasons.PROCESS_EXITED
            text = f"the process ended{phase}, with no trace delivered."
        text = f"The daemon was restarted, and {text}" if after_restart else text.capitalize()
        run.fail(slot, Reason(code, text))

    async def _on_result(self, agent: Agent, result: Result, files: list[int]) -> None:
        """An agent deletes its trace when told `stored`, so an error never gets that answer."""
        reported = wire.value(result.target, Target)
        has_trace = reported.state.has_result and bool(files)
        awaited, may_drop = self._awaiting(agent, result.capture_id), True
        if has_trace and awaited is None:
            may_drop, late = False, (agent, result.capture_id)
            if late not in self._late:
                self._late.add(late)
                try:
                    may_drop = await self._reopen_with_retries(*late)
                finally:
                    self._late.remove(late)
            awaited = self._awaiting(agent, result.capture_id)
        if awaited is not None:
            run, slot = awaited
            fields = {name: sanitize(getattr(reported, name)) for name in _REPORTED_FIELDS}
            code, text = sanitize_code(reported.reason_code), sanitize(reported.reason)
            if has_trace:
                if run.may_end_early and code in _EARLY_ENDS and reported.steps > 1:
                    code, text = NO_REASON
                run.update(slot, Reason(code, text), state=State.STORING, **fields)
                kinds = map(sanitize_kind, result.artifacts)
                slot.agent = slot.agent or agent
                slot.delivery.set_result(list(zip(kinds, files, strict=True)))
                return
            run.update(slot, **fields)
            run.fail(slot, Reason(code or reasons.UNKNOWN, text or "The agent delivered no trace."))
        for file in files:
            os.close(file)
        if may_drop:
            agent.connection.send(stored={"capture_id": result.capture_id})

    def _awaiting(self, agent: Agent, capture_id: str) -> tuple[Run, Slot] | None:
        """The run and the slot that are waiting for this agent's result, if any."""
        run = self.runs.get(capture_id)
        slot = run.slots.get(agent.pid) if run is not None else None
        if run and slot and slot.pending and is_same_process(slot.target, agent):
            return run, slot
        return None

    async def _reopen_with_retries(self, agent: Agent, capture_id: str) -> bool:
        """Returns True if the trace is not wanted: it is stored already, cancelled or removed."""
        for pause in _REOPEN_PAUSES_S:
            while (run := self.runs.get(capture_id)) is not None and not run.finished.is_set():
                if self._awaiting(agent, capture_id):
                    return False
                await run.finished.wait()
            try:
                return not await self._reopen(agent, capture_id)
            except NotFound:
                return True
            except (ProfdError, OSError) as error:
                problem = str(error)
            await asyncio.sleep(pause)
        # The agent keeps the trace, and sends it again when it next connects.
        log.error("store.unwritable", capture=capture_id, pid=agent.pid, error=problem)
        return False

    async def _reopen(self, agent: Agent, capture_id: str) -> bool:
        """Run a capture again, if it lacks this agent's trace. Returns whether it does."""
        capture = await asyncio.to_thread(self._store.claim, capture_id)
        unsaved = self.runs.get(capture_id)
        lacking = [
            target
            for target in capture.targets
            if is_same_process(target, agent)
            # A trace is stored only once a manifest on disk names it, and says how it turned out.
            if not (target.artifacts and target.state.final) and target.state is not State.CANCELLED
        ]
        if not lacking or (unsaved is not None and unsaved.cancelled):
            await asyncio.to_thread(self._store.unlock, capture_id)
            return False
        capture = capture if unsaved is None else unsaved.snapshot()
        targets = (
            replace(t, state=State.FINISHING, artifacts=()) if is_same_process(t, agent) else t
            for t in capture.targets
        )
        self._take_over(replace(capture, targets=tuple(targets)), {agent.pid: agent})
        return True
