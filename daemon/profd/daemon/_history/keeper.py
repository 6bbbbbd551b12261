"""Follows each trainer's buckets into its record, and answers for runs that are live or ended."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from profd import host
from profd._diagnosis.history.changes import in_force
from profd._diagnosis.history.jobs import SAME_MOMENT_S, may_be_a_wait
from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents import goodput
from profd.daemon._agents.registry import Agent, Registry
from profd.daemon._captures.held_steps import HeldSteps
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._deaths.deaths import Deaths
from profd.daemon._history.announcing import Announcer
from profd.daemon._history.archive import Archive, selects
from profd.daemon._history.core_waits import CoreWaits
from profd.daemon._history.record import SAVE_EVERY_S
from profd.daemon._store.runs import RunStore
from profd.daemon._tasks import Tasks
from profd.model import Bucket, PaceChange, ProcessGoodput, ProcessSteps, Role, Run, Selector, Step
from profd.model._history import RUN_PREFIX
from profd.model._records import is_past
from profd.v1.agent_pb2 import AgentMessage

T = TypeVar("T")

_OF_PROCESS = ("pid", "rank", "world_size", "host", "job", "job_ids", "command", "started")
_KNOWN_LATE = ("rank", "world_size", "job", "versions")
_LAST_STEPS = 2000
_PATIENCE_S = 5.0
_FRESH_S = 30.0
"""A reading of the gauges or the waits says nothing of steps that ended longer ago."""


class Keeper:
    def __init__(
        self,
        registry: Registry,
        lifecycle: Lifecycle,
        deaths: Deaths,
        store: RunStore,
        announcer: Announcer | None,
    ) -> None:
        """With no announcer it records nothing, and only answers for what is stored."""
        self._registry, self._lifecycle, self._deaths = registry, lifecycle, deaths
        self._announcer = announcer
        self._archive = Archive(store)
        # A store that hangs must not take the threads that the rest of the daemon needs.
        self._thread = ThreadPoolExecutor(1, "profd-history")
        self._waits: WeakKeyDictionary[Agent, CoreWaits] = WeakKeyDictionary()
        self._looks: dict[Agent, asyncio.Task[None]] = {}
        self._pending: set[asyncio.Task[None]] = set()
        self._tasks = Tasks()
        if announcer is not None:
            deaths.on_end = lambda *end: self._track(self._end(*end))
            self._tasks.spawn(self._keep_saving())

    async def history(
        self, selector: Selector, since: float, until: float, buckets: int, with_lines: bool
    ) -> list[Run]:
        await self._registry.wait_for_reconnects()
        await self._catch_up([a for a in self._trainers() if selects(selector, _run_of(a))])
        await self._settle()
        ask = self._archive.history
        return await self._call(ask, selector, since, until or inf, buckets, with_lines)

    async def last_figures(self, selector: Selector) -> list[tuple[ProcessGoodput, ProcessSteps]]:
        await self._settle()
        return await self._call(self._archive.last_figures, selector)

    def pids_of(self, selector: Selector) -> tuple[int, ...]:
        """Of the live runs whose ids it has."""
        ids = tuple(name for name in selector.jobs if name.startswith(RUN_PREFIX))
        return tuple(a.pid for a in self._trainers() if ids and _run_of(a).id.startswith(ids))

    async def close(self) -> None:
        await self._settle()
        await self._tasks.close()
        saving = self._call(lambda: self._archive.save(list(self._archive.records.values())))
        await asyncio.wait([saving], timeout=_PATIENCE_S)
        self._thread.shutdown(wait=False, cancel_futures=True)

    # The registry calls these three.

    def on_join(self, agent: Agent) -> None:
        agent.on_caught_up = self._on_caught_up

    def on_message(self, agent: Agent, message: AgentMessage, files: list[int]) -> None:
        pass

    def on_leave(self, agent: Agent) -> None:
        pass

    def _on_caught_up(self, agent: Agent) -> None:
        if self._announcer is not None and agent not in self._looks:
            self._looks[agent] = task = self._tasks.spawn(self._look(agent))
            task.add_done_callback(lambda _: self._looks.pop(agent))

    async def _catch_up(self, agents: Sequence[Agent]) -> None:
        await asyncio.gather(*map(goodput.ask, agents))
        if looks := [self._looks[agent] for agent in agents if agent in self._looks]:
            await asyncio.wait(looks, timeout=_PATIENCE_S)

    async def _settle(self) -> None:
        await self._deaths.wait_for_pending()
        deadline = time.monotonic() + _PATIENCE_S
        while self._pending and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._pending, timeout=left)

    async def _look(self, agent: Agent) -> None:
        workers = [a.pid for a in self._registry.descendants_of(agent.pid)]
        recording = [
            run.snapshot().created
            for run in self._lifecycle.runs.values()
            if agent.pid in run.slots and not is_past(run.options)
        ]
        run, changes = await self._call(self._add, agent, workers, min(recording, default=inf))
        agent.change = in_force(run.changes)
        for change in changes:
            if may_be_a_wait(change) and self._peers(agent):
                self._tasks.spawn(self._announce_if_unclaimed(agent, run, change))
            else:
                self._track(self._announce(agent, run, change))

    def _add(
        self, agent: Agent, workers: list[int], recording: float
    ) -> tuple[Run, list[PaceChange]]:
        """In the history's thread."""
        record = self._archive.record_of(now := _run_of(agent))
        buckets = [each for each in agent.rollup.take() if _is_possible(each, now.seen)]
        if buckets:
            waits = self._waits.setdefault(agent, CoreWaits(agent.pid, now.started))
            since, share = waits.read_at, waits.share(workers)
            if now.seen - since > _FRESH_S + 2 * max(each.seconds for each in buckets):
                share = None
            buckets = [_completed(each, agent, share, recording) for each in buckets]
        record.goodput = agent.goodput
        record.run = replace(record.run, **{name: getattr(now, name) for name in _KNOWN_LATE})
        changes = record.add(buckets, now.seen)
        self._archive.save([record] * bool(changes))
        return record.run, changes

    async def _announce_if_unclaimed(self, agent: Agent, run: Run, change: PaceChange) -> None:
        """A wait may be found before the change of the rank that it is for."""
        await asyncio.sleep(SAME_MOMENT_S)
        if await self._call(self._archive.culprit, run, change) is None:
            self._track(self._announce(agent, run, change))

    async def _announce(self, agent: Agent, run: Run, change: PaceChange) -> None:
        if self._announcer is None or not self._announcer.admits(run, change):
            return
        await self._catch_up(self._peers(agent))
        culprit = await self._call(self._archive.culprit, run, change)
        is_behind = culprit is not None and change.is_slower
        if explained := await self._announcer.announce(agent, run, change, is_behind):
            await self._call(self._amend, run.id, explained)
            agent.change = explained if agent.change == change else agent.change

    def _amend(self, run_id: str, change: PaceChange) -> None:
        if record := self._archive.records.get(run_id):
            record.amend(change)
            self._archive.save([record])

    async def _end(self, agent: Agent, ring: SharedMemory | None, ended: float) -> None:
        if agent.account is not None:
            agent.rollup.finish()
            await self._look(agent)
            await self._call(self._close, agent, ring, ended)

    def _close(self, agent: Agent, ring: SharedMemory | None, ended: float) -> None:
        record = self._archive.record_of(_run_of(agent))
        held = HeldSteps(ring, 4 * _LAST_STEPS, ended).ended[-_LAST_STEPS:] if ring else []
        record.last_steps = [Step(step=s.number, duration_ms=(s.end - s.start) / 1e6) for s in held]
        record.run = replace(record.run, ended=ended)
        self._archive.save([record])

    async def _keep_saving(self) -> None:
        """For the runs that have ended while the disk was full."""
        while True:
            await asyncio.sleep(SAVE_EVERY_S / 2)
            await self._call(self._archive.save)

    def _trainers(self) -> list[Agent]:
        return [a for a in self._registry.agents.values() if a.process.role is Role.TRAINER]

    def _peers(self, agent: Agent) -> list[Agent]:
        job = agent.process.job
        return [a for a in self._trainers() if job and a.process.job == job and a is not agent]

    def _track(self, work: Any) -> None:
        self._pending.add(task := self._tasks.spawn(work))
        task.add_done_callback(self._pending.discard)

    def _call(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, partial(work, *arguments))


def _run_of(agent: Agent) -> Run:
    """Any daemon gives a process the same id."""
    process = agent.process
    who = f"{process.host} {host.boot_id()} {agent.pid} {agent.start_time}"
    return Run(
        id=RUN_PREFIX + hashlib.sha256(who.encode()).hexdigest()[:8],
        ancestors=tuple(agent.ancestors),
        parent_started=agent.parent_started,
        seen=time.time(),
        versions=process._versions,
        **{name: getattr(process, name) for name in _OF_PROCESS},
    )


def _is_possible(bucket: Bucket, now: float) -> bool:
    """One agent's nonsense must not fail the answers about all runs."""
    return bucket.start > 0 and bucket.end < now + _FRESH_S and bucket.step + bucket.steps < 2**62


def _completed(bucket: Bucket, agent: Agent, core_wait: float | None, recording: float) -> Bucket:
    """With what only the daemon knows."""
    return replace(
        bucket,
        core_wait_s=None if core_wait is None else core_wait * bucket.seconds,
        captured_s=min(max(bucket.end - recording, 0), bucket.seconds),
        gauges=agent.with_health(agent.log_gauges) if time.time() - bucket.end < _FRESH_S else (),
    )
