"""Notices each death, decides whether it matters, and adds it to its job's post-mortem."""

from __future__ import annotations

import asyncio
import re
import secrets
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from msgspec.structs import replace

from profd import host
from profd._diagnosis.deaths.order import CRASHES, belongs, describe_end, with_deaths
from profd._diagnosis.hangs.chain import follow, is_halted
from profd._diagnosis.hangs.chain_words import describe
from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents import exits, families, queries
from profd.daemon._agents.registry import Agent
from profd.daemon._bus import Bus
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._deaths import last_account
from profd.daemon._deaths.evidence import Observed, ending, examine, unseen_workers
from profd.daemon._deaths.last_steps import LastSteps
from profd.daemon._deaths.stall import uses_nccl
from profd.daemon._deaths.vitals import Monitor
from profd.daemon._store.postmortems import PostmortemStore
from profd.daemon._tasks import Tasks
from profd.model import Death, Postmortem, ProcessStacks, Role, Selector
from profd.model._postmortems import CLEAN, EXCEPTION, OUT_OF_MEMORY, STATUS, WORKER
from profd.v1.agent_pb2 import AgentMessage

MAX_PROCESSES = 128
"""The most that one post-mortem keeps from this host."""
PENDING_WAIT_S = 5.0
_READING_INTERVAL_S = 0.5
_READINGS_PER_SECOND = 500
_EXIT_AFTER_DISCONNECT_S = 60.0
"""A process that lives longer has lost its agent, as by exec, and what we hold is out of date."""
_REMEMBERED = 256
_NAMED_WORKERS = re.compile(r"DataLoader worker \(pid(?:\(s\))? ([0-9, ]+)\)")

Outcome = tuple[str, Death] | None
"""The post-mortem's id and the death, unless the process has none."""

log = structlog.get_logger()


class Deaths:
    def __init__(
        self, store: PostmortemStore, lifecycle: Lifecycle, bus: Bus, monitor: Monitor
    ) -> None:
        self.on_end: Callable[[Agent, SharedMemory | None, float], None] = lambda *end: None
        """Is told of each end, clean or not, once the process's account is complete."""
        self._store = store
        self._bus = bus
        self._monitor = monitor
        self._last_steps = LastSteps(lifecycle)
        self._observed: dict[int, Observed] = {}
        """By pid, until the process has ended."""
        self._watches: dict[Observed, tuple[Callable[[], None], asyncio.Future[Outcome]]] = {}
        """What cancels the watch for each one's exit, and its outcome."""
        self._recent: dict[str, Postmortem] = {}
        """Those that a further death may still join, by id."""
        self._ordinary: deque[Death] = deque(maxlen=_REMEMBERED)
        """Ends that matter only if their job then fails."""
        self._pending: set[asyncio.Task[None]] = set()
        self._in_order = asyncio.Lock()
        self._reading: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    async def postmortems(self, selector: Selector, limit: int, prefix: str) -> list[Postmortem]:
        await self.wait_for_pending()
        return await asyncio.to_thread(self._store.newest, selector, limit, prefix)

    def beside(self, agent: Agent) -> list[Death]:
        """The deaths of other ranks in the run that this living one is part of."""
        if (observed := self._observed.get(agent.pid)) is None:
            return []
        found = self._run_of(observed.as_death(time.time()))
        return list(found.processes) if found else []

    async def stacks(self, agent: Agent, collectives: bool = True) -> ProcessStacks:
        """A process that has failed may take long to exit, or for ever, and cannot answer."""
        observed = self._observed.get(agent.pid)
        if is_halted(agent.process):
            agents = {pid: each.agent for pid, each in self._observed.items()}
            stored = (death for each in self._recent.values() for death in each.processes)
            stacks = await families.read(agent, agents, [*self._ordinary, *stored], collectives)
        else:
            stacks, _ = await queries.stacks(agent, waits=False)
        if observed is None:
            return stacks
        if stacks.threads and is_halted(agent.process):
            chain = await asyncio.to_thread(follow, stacks)
            observed.waited = (
                agent.process.step,
                describe(chain) if chain and chain.has_wait else "",
            )
        if stacks.collectives is not None and stacks.collectives.calls:
            observed.last_read = stacks
        return replace(stacks, ending=ending(observed, time.time()))

    async def outcome(self, agent: Agent) -> Outcome:
        """For an agent that has just left. None too if its process lives on."""
        if (observed := self._observed.get(agent.pid)) is None:
            return None
        outcome = self._watches[observed][1]
        await asyncio.wait([outcome], timeout=PENDING_WAIT_S)
        return await asyncio.shield(outcome) if outcome.done() or observed.has_exited else None

    async def close(self) -> None:
        """A daemon that ends with its job still stores that job's post-mortem."""
        await self.wait_for_pending()
        for cancel, _ in self._watches.values():
            cancel()
        await self._tasks.close()

    # The registry calls these three.

    def on_join(self, agent: Agent) -> None:
        observed = self._observed.get(agent.pid)
        if observed is None or observed.agent.start_time != agent.start_time:
            above = (self._observed[pid] for pid in agent.ancestors if pid in self._observed)
            observed = self._observed[agent.pid] = Observed(agent, next(above, None))
            on_exit = partial(self._on_exit, observed)
            cancel = exits.on_exit_status(agent.pid, agent.start_time, on_exit)
            self._watches[observed] = cancel, asyncio.Future()
            self._tasks.spawn(self._read([observed]))  # it may not live until the next round
        observed.agent, observed.disconnected, observed.ring = agent, None, None
        observed.keep_note_file(None)  # after an exec, it would be the earlier program's
        agent.connection.send(get_exit_note={})
        if self._reading is None or self._reading.done():
            self._reading = self._tasks.spawn(self._read_vitals())

    def on_message(self, agent: Agent, message: AgentMessage, files: list[int]) -> None:
        observed = self._observed[agent.pid]
        if message.HasField("exit_note"):
            observed.keep_note_file(files[0])
        # An agent stops its recorder at exit too. Only after a fault do the steps go on without it.
        is_stale = agent.process.refusal or agent.process.role is Role.WORKER
        observed.ring = agent.ring or (None if is_stale else observed.ring)

    def on_leave(self, agent: Agent) -> None:
        if (observed := self._observed.get(agent.pid)) is not None:
            observed.disconnected = time.time()
            # The socket closes a moment before the parent can reap, and so erase, the status.
            observed.status = exits.status_in_proc(agent.pid, agent.start_time)

    def _on_exit(self, observed: Observed, status: int | None) -> None:
        observed.agent.connection.drain_and_close()
        observed.has_exited = True
        if status is not None:
            observed.status = status
        if observed.parent is not None and observed.is_rank:
            observed.parent.has_ranks = True
        observed.has_ranks |= any(
            o.parent is observed and o.is_rank for o in self._observed.values()
        )
        task = self._tasks.spawn(self._record(observed, observed.disconnected or time.time()))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)

    async def _record(self, observed: Observed, ended: float) -> None:
        outcome = self._watches[observed][1]
        account = self._tasks.spawn(last_account.complete(observed, ended))
        try:
            async with self._in_order:
                death = await asyncio.to_thread(examine, observed, ended, self._monitor)
                if not _matters(death, observed):
                    is_rank = death.role != WORKER and death.rank is not None
                    # A rank that has left its group may be slower to exit than those that lose it.
                    if is_rank and death.cause == CLEAN and self._run_of(death):
                        await self._add(death, observed)
                    elif death.cause != CLEAN or is_rank:
                        self._ordinary.append(death)
                    return
                if (postmortem_id := await self._add(death, observed)) is None:
                    return
            await asyncio.wait([account])  # the capture's facts have it
            if observed.ring is not None:
                death = await self._last_steps.capture(death, observed.agent, observed.ring)
                async with self._in_order:
                    await self._save(postmortem_id, [death])
            detail = f"{death.label} {describe_end(death)}: profctl postmortem {postmortem_id}"
            kind = f"death.{death.cause}"
            self._bus.publish(kind, pid=death.pid, capture_id=death.capture_id, detail=detail)
            outcome.set_result((postmortem_id, death))
        finally:
            await asyncio.wait([account])
            self.on_end(observed.agent, observed.ring, ended)
            self._forget(observed)

    def _run_of(self, death: Death) -> Postmortem | None:
        found = (p for p in reversed(self._recent.values()) if belongs(death, p.processes))
        return next(found, None)

    async def _add(self, death: Death, observed: Observed) -> str | None:
        """Returns the id of the post-mortem that it has joined or begun, unless that is full."""
        postmortem = self._run_of(death) or Postmortem(id=secrets.token_hex(4))
        if len(postmortem.processes) >= MAX_PROCESSES:
            return None
        self._recent[postmortem.id] = postmortem
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        named = "".join(_NAMED_WORKERS.findall(death.exception)).replace(",", " ").split()
        added = [death]
        for earlier in list(self._ordinary):
            is_named = str(earlier.pid) in named and death.pid in earlier.ancestors
            if is_named or (
                earlier.cause == CLEAN and belongs(earlier, [*postmortem.processes, death])
            ):
                self._ordinary.remove(earlier)
                added.append(_as_worker_of(death, earlier) if is_named else earlier)
        workers = (each for each in postmortem.processes if str(each.pid) in named)
        added += [_as_worker_of(death, each) for each in workers]
        seen = {*self._observed, *(each.pid for each in (*added, *postmortem.processes))}
        if unseen := {int(pid) for pid in named} - seen:
            added += unseen_workers(death, observed, unseen)
        await self._save(postmortem.id, added)
        return postmortem.id

    async def _save(self, postmortem_id: str, deaths: list[Death]) -> None:
        if (earlier := self._recent.get(postmortem_id)) is not None:
            postmortem = self._recent[postmortem_id] = with_deaths(earlier, deaths)
            try:
                await asyncio.to_thread(self._store.save, postmortem)
            except OSError as error:
                log.error("store.unwritable", postmortem=postmortem_id, error=str(error))

    def _forget(self, observed: Observed) -> None:
        if (watch := self._watches.pop(observed, None)) is not None:
            watch[0]()
            if not watch[1].done():
                watch[1].set_result(None)
        if self._observed.get(observed.agent.pid) is observed:
            del self._observed[observed.agent.pid]
        observed.keep_note_file(None)
        observed.ring = None

    async def wait_for_pending(self) -> None:
        await asyncio.sleep(0)  # first see the exits that came with this request
        # With no pidfd, an exit is seen only at the next poll.
        left = (each for each in self._watches if each.disconnected and not each.has_exited)
        unseen = [self._watches[o][1] for o in left if not host.is_alive(o.agent.pid)]
        pending: list[asyncio.Future[Any]] = [*self._pending, *unseen]
        if pending:
            await asyncio.wait(pending, timeout=PENDING_WAIT_S)

    async def _read_vitals(self) -> None:
        while self._observed:
            await asyncio.sleep(
                max(_READING_INTERVAL_S, len(self._observed) / _READINGS_PER_SECOND)
            )
            await self._read(everyone := list(self._observed.values()))
            for observed in everyone:
                if observed.stall.is_due(observed.agent):
                    self._tasks.spawn(self._read_stuck(observed.agent))
                silent_s = time.time() - (observed.disconnected or float("inf"))
                if silent_s > _EXIT_AFTER_DISCONNECT_S and not observed.has_exited:
                    self._forget(observed)

    async def _read_stuck(self, agent: Agent) -> None:
        """A watchdog or a scheduler ends a hung job with a signal, which leaves no record."""
        await agent.refresh()
        if is_halted(agent.process):
            await self.stacks(agent, collectives=uses_nccl(agent))

    async def _read(self, processes: list[Observed]) -> None:
        with suppress(OSError):  # out of descriptors
            await asyncio.to_thread(self._monitor.read, [each.vitals for each in processes])


def _as_worker_of(trainer: Death, worker: Death) -> Death:
    """The trainer's exception names it, so it died first, however late a busy daemon noticed."""
    before = trainer.time - 1e-3
    times = {"time": min(worker.time, before), "ended": min(worker.ended, before)}
    return replace(worker, role=WORKER, rank=trainer.rank, **times)


def _matters(death: Death, observed: Observed) -> bool:
    """Jobs routinely end their pools and helpers with signals, and run tools that fail."""
    process = observed.agent.process
    if death.cause == CLEAN:
        return False
    if death.may_be_clean:  # as is every script that ends before its agent has been asked
        return observed.is_rank and bool(process.torch_version or process.step)
    if observed.is_rank or observed.is_launcher or death.cause == OUT_OF_MEMORY:
        return True
    has_failed = death.cause in (EXCEPTION, STATUS) or death.signal in CRASHES
    was_killed = death.signal == signal.SIGKILL and death.role == WORKER
    return bool(process.torch_version) and (has_failed or was_killed)
