"""Reads what only a walk of page tables tells, and gives it to each trainer as gauges."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque
from contextlib import suppress
from weakref import WeakKeyDictionary, WeakSet

from profd._diagnosis.memory.growth import Point
from profd.agent._process import limits
from profd.agent._recorders.ring import layout
from profd.agent._shared.protocol import SHARED, WORKERS
from profd.daemon._agents.registry import Agent, Registry
from profd.model import Role

_INTERVAL_S = 1.0
_BUDGET, _WORKER_BUDGET = 0.1, 0.01
"""Shares of the time: for walking all page tables, and one worker's, whose mmap calls then wait."""
_KEPT = 120
_MIN_SHARED = 8 << 20


class Workers:
    def __init__(self, registry: Registry) -> None:
        self.curves: WeakKeyDictionary[Agent, deque[Point]] = WeakKeyDictionary()
        """Each worker's own bytes."""
        self._registry = registry
        self._told: WeakSet[Agent] = WeakSet()

    def of(self, trainer: Agent) -> list[Agent]:
        return self._by_trainer().get(trainer.pid, [])

    async def follow(self) -> None:
        while True:
            cost, workers = 0.0, self._by_trainer()
            agents = self._registry.agents.values()
            jobs = {
                a: workers[a.pid]
                for a in agents
                if a.process.role is Role.TRAINER or workers[a.pid]
            }
            with suppress(OSError):  # out of descriptors
                found, cost = await asyncio.to_thread(_read, jobs) if jobs else ({}, 0.0)
                for trainer, (shared, own) in found.items():
                    self._note(trainer, shared, own)
            each_s = cost / max(sum(map(len, jobs.values())), 1)
            await asyncio.sleep(max(_INTERVAL_S, cost / _BUDGET, each_s / _WORKER_BUDGET))

    def _note(self, trainer: Agent, shared: int, own: dict[Agent, int]) -> None:
        for worker, size in own.items():
            self.curves.setdefault(worker, deque(maxlen=_KEPT)).append((time.monotonic(), size))
        if own or shared >= _MIN_SHARED or trainer in self._told:
            self._told.add(trainer)
            readings = {WORKERS: sum(own.values()), SHARED: shared}
            gauges = [{"name": name, "value": value} for name, value in readings.items()]
            trainer.connection.send(set_gauges={"gauges": gauges})

    def _by_trainer(self) -> dict[int | None, list[Agent]]:
        found = defaultdict(list)
        for agent in self._registry.agents.values():
            found[self._registry.trainer_of(agent)].append(agent)
        return found


def _read(
    jobs: dict[Agent, list[Agent]],
) -> tuple[dict[Agent, tuple[int, dict[Agent, int]]], float]:
    """Each trainer's shared memory and its workers' own, and the CPU time that took.

    The trainer's page tables are never walked.
    """
    found, began = {}, time.thread_time()
    for trainer, workers in jobs.items():
        shared = limits.fields(f"/proc/{trainer.pid}/status").get("RssShmem:", 0) * 1024
        if trainer.process.recorder:
            shared = max(shared - layout.SIZE, 0)
        totals = {each: limits.fields(f"/proc/{each.pid}/smaps_rollup") for each in workers}
        shared += 1024 * sum(each.get("Pss_Shmem:", 0) for each in totals.values())
        own = {
            w: 1024 * each["Private_Dirty:"]
            for w, each in totals.items()
            if "Private_Dirty:" in each
        }
        found[trainer] = shared, own
    return found, time.thread_time() - began
