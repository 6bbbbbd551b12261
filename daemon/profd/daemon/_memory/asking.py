"""Asks a process and its loader workers about their memory."""

from __future__ import annotations

import asyncio

from profd._diagnosis.memory.explanation import Worker, explain_memory, growth_in
from profd.agent._shared.protocol import MAX_EXTRA_S
from profd.daemon._agents.queries import ANSWER_TIMEOUT_S
from profd.daemon._agents.registry import Agent
from profd.daemon._agents.sanitizing import sanitize_memory
from profd.daemon._memory.workers import Workers
from profd.model import ProcessMemory
from profd.model._memory_report import MemoryReport

DEFAULT_S = 3.0
_WALKS_S = 20.0
_MAX_WORKERS = 4


async def explain(
    agent: Agent, workers: Workers, seconds: float = DEFAULT_S, snapshot: bool = False
) -> list[ProcessMemory]:
    """The process comes first. A worker that ends meanwhile is left out."""
    if (levels := await ask(agent)) is None:
        return [_unanswered(agent)]
    children = workers.of(agent)
    # Looking into a worker copies some of its pages, so it is done only for a reason.
    of_workers = growth_in(levels.curve, levels.curve.workers_bytes)
    watched = children[:_MAX_WORKERS] if of_workers and of_workers.bytes_per_s else []
    asked = (ask(each, seconds if each in watched else 0) for each in children)
    report, *others = await asyncio.gather(ask(agent, seconds, snapshot), *asked)
    if report is None:
        return [_unanswered(agent)]
    answered = [
        Worker(child.process, answer, list(workers.curves.get(child, ())))
        for child, answer in zip(children, others, strict=True)
        if answer is not None
    ]
    return explain_memory(agent.process, report, answered)


async def ask(agent: Agent, seconds: float = 0, snapshot: bool = False) -> MemoryReport | None:
    """With no `seconds`, the agent looks at no object, and answers at once."""
    patience = seconds + MAX_EXTRA_S + _WALKS_S if seconds else ANSWER_TIMEOUT_S
    body = {"seconds": seconds, "snapshot": snapshot}
    answer = await agent.connection.ask(patience, get_memory=body)
    return sanitize_memory(answer.memory) if answer and answer.HasField("memory") else None


def _unanswered(agent: Agent) -> ProcessMemory:
    note = f"Its agent is not answering. `profctl stacks --pid {agent.pid}` says why."
    size = agent.process.memory_bytes or 0
    return ProcessMemory(process=agent.process, bytes=size, notes=(note,))
