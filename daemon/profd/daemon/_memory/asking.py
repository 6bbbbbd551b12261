"""Asks a process and its loader workers about their memory."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from profd._diagnosis.memory.explanation import Seen, explain_memory, growth_in
from profd._diagnosis.memory.resource_leaks import Shortage, shortages
from profd._diagnosis.memory.resources import makers
from profd.agent._shared.protocol import MAX_EXTRA_S
from profd.daemon._agents.queries import ANSWER_TIMEOUT_S
from profd.daemon._agents.registry import Agent
from profd.daemon._agents.sanitizing import sanitize_memory
from profd.daemon._memory.workers import Workers
from profd.model import ProcessMemory, Thread, wire
from profd.model._memory import DESCRIPTORS, THREADS
from profd.model._memory_report import MemoryReport

DEFAULT_S = 3.0
_WALKS_S = 20.0
_MAX_WORKERS = 4
_USED, _SPARE = (DESCRIPTORS, THREADS), 4


async def explain(
    agent: Agent, workers: Workers, seconds: float = DEFAULT_S, snapshot: bool = False
) -> list[ProcessMemory]:
    """The process comes first. A worker that ends meanwhile is left out."""
    if (levels := await ask(agent)) is None:
        return [_unanswered(agent)]
    children = workers.of(agent)
    # Looking into a worker copies some of its pages, so it is done only for a reason.
    of_workers = growth_in(levels.curve, levels.curve.workers_bytes)
    are_growing = bool(of_workers and of_workers.bytes_per_s)
    short = await asyncio.to_thread(_shortages, agent, children, levels)
    watched = [each for each in children if are_growing or short[each]][:_MAX_WORKERS]
    asked = (_look(each, seconds if each in watched else 0) for each in children)
    trainer, *others = await asyncio.gather(_look(agent, seconds, snapshot), *asked)
    if trainer is None:
        return [_unanswered(agent)]
    answered = [
        seen._replace(own_bytes=list(workers.curves.get(child, ())))
        for child, seen in zip(children, others, strict=True)
        if seen is not None
    ]
    # A leak that had only just begun may have become plain during the look.
    short = await asyncio.to_thread(_shortages, agent, children, trainer.report)
    by_pid = {each.pid: found for each, found in short.items()}
    trainer, *answered = (
        seen._replace(shortages=by_pid[seen.process.pid]) for seen in (trainer, *answered)
    )
    return explain_memory(trainer, answered)


def _shortages(
    trainer: Agent, workers: list[Agent], report: MemoryReport
) -> dict[Agent, list[Shortage]]:
    """A /dev/shm that others fill is told of once, for the trainer."""
    found = {each: shortages(each.resources.now(), report.curve) for each in (trainer, *workers)}
    return found | {w: [each for each in found[w] if each.is_own] for w in workers}


async def _look(agent: Agent, seconds: float, snapshot: bool = False) -> Seen | None:
    """Looking takes a thread and a descriptor, which must not be the last that the job has."""
    usages = agent.resources.now()
    rooms = (u.limit - u.used[-1] for u in usages if u.limit and u.resource in _USED)
    has_room = min(rooms, default=_SPARE) >= _SPARE
    risen = [each for each in usages if each.used[-1] > each.used[len(each.used) // 4]]
    names = [name for each in risen for name in makers(each)]
    if (report := await ask(agent, seconds if has_room else 0, snapshot, names)) is None:
        return None
    if seconds and not has_room:
        report = replace(report, problem="it has almost no threads or descriptors left")
    threads: list[Thread] = []
    if seconds and any(each.resource == THREADS for each in risen):
        answer = await agent.connection.ask(ANSWER_TIMEOUT_S, get_threads={})
        threads = [wire.value(each, Thread) for each in answer.threads.threads] if answer else []
    return Seen(agent.process, report, resources=agent.resources.now(), threads=threads)


async def ask(
    agent: Agent, seconds: float = 0, snapshot: bool = False, names: Sequence[str] = ()
) -> MemoryReport | None:
    """With no `seconds`, the agent looks at no object, and answers at once."""
    patience = seconds + MAX_EXTRA_S + _WALKS_S if seconds else ANSWER_TIMEOUT_S
    body = {"seconds": seconds, "snapshot": snapshot, "names": names}
    answer = await agent.connection.ask(patience, get_memory=body)
    return sanitize_memory(answer.memory) if answer and answer.HasField("memory") else None


def _unanswered(agent: Agent) -> ProcessMemory:
    note = f"Its agent is not answering. `profctl stacks --pid {agent.pid}` says why."
    size = agent.process.memory_bytes or 0
    return ProcessMemory(process=agent.process, bytes=size, notes=(note,))
