"""Asks an agent for its recent steps or its stacks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from profd.agent._shared.protocol import MEMORY
from profd.daemon._agents.registry import Agent
from profd.daemon._agents.sanitizing import (
    MAX_GAUGES,
    is_gauge_name,
    is_reading,
    sanitize_collectives,
)
from profd.model import ProcessStacks, ProcessSteps, Series, Step, Thread, wire
from profd.model._collectives import Collectives
from profd.v1.agent_pb2 import AgentMessage, StepColumns

# An agent is not trusted to end its pages. These are several times what a full history needs.
MAX_PAGES = 16
MAX_STEPS = 10_000
_ALL_PAGES_TIMEOUT_S = 4.0

ANSWER_TIMEOUT_S = 2.0
STALE_TIMEOUT_S = 0.6
"""The shorter wait for an agent that did not answer the previous request either."""

Reading = tuple[ProcessStacks, Mapping[int, str]]
"""With the system call of each thread, as `family.SystemCalls` has them."""


async def steps(agent: Agent, first_step: int) -> ProcessSteps:
    """The agent's steps from `first_step` on, gathered from all pages. Empty if it is stale."""
    table, cursor = _StepTable(), first_step
    deadline = time.monotonic() + _ALL_PAGES_TIMEOUT_S
    for _ in range(MAX_PAGES):
        timeout = min(deadline - time.monotonic(), ANSWER_TIMEOUT_S)
        answer = await ask(agent, timeout, get_steps={"first_step": cursor})
        if answer is None:
            return ProcessSteps(process=agent.process)
        table.add(answer.steps, cursor)
        if answer.steps.next_step <= cursor or len(table.timings) >= MAX_STEPS:
            break
        cursor = answer.steps.next_step
    return ProcessSteps(process=agent.process, steps=table.steps(), series=table.series())


async def stacks(agent: Agent, waits: bool) -> Reading:
    """With its collectives. `agent.process` must be fresh."""
    record = asyncio.ensure_future(_collectives(agent))
    try:
        found, calls = await threads(agent, ANSWER_TIMEOUT_S, waits)
        return found if agent.process.stale else replace(found, collectives=await record), calls
    finally:
        record.cancel()


async def threads(agent: Agent, timeout: float, waits: bool) -> Reading:
    answer = await ask(agent, timeout, get_threads={"waits": waits})
    listed = (answer or AgentMessage()).threads
    living, gone = (
        tuple(wire.value(thread, Thread) for thread in each)
        for each in (listed.threads, listed.gone)
    )
    return ProcessStacks(process=agent.process, threads=living, gone=gone), listed.system_calls


async def _collectives(agent: Agent) -> Collectives | None:
    """A rank that is taking steps is not asked."""
    process = agent.process
    is_rank = (process.world_size or 0) > 1
    if not (is_rank or agent.uses_device):
        return None
    if process.step and not (process.stalled or process.stale):
        return Collectives(moving=True) if is_rank else None
    if (answer := await agent.connection.ask(ANSWER_TIMEOUT_S, get_collectives={})) is None:
        return Collectives(problem="reading its collectives takes too long, as when CUDA is stuck")
    return sanitize_collectives(answer.collectives) if answer.HasField("collectives") else None


async def ask(agent: Agent, timeout: float, **request: Any) -> AgentMessage | None:
    """Returns None, and marks the process as stale, if the agent does not answer in time."""
    if agent.process.stale:
        timeout = min(timeout, STALE_TIMEOUT_S)
    answer = await agent.connection.ask(timeout, **request)
    agent.process = replace(agent.process, stale=answer is None)
    return answer


class _StepTable:
    """Joins the pages of one agent's steps, and leaves out what is invalid or was not asked for."""

    def __init__(self) -> None:
        self.timings: dict[int, tuple[int, int, int]] = {}
        """By step: its duration, its wait for input and its garbage collection, in microseconds."""
        self._readings: dict[str, dict[int, float]] = {}
        """By gauge, then by step."""

    def add(self, page: StepColumns, cursor: int) -> None:
        timings = zip(page.duration_us, page.data_wait_us, page.gc_us, strict=False)
        rows = {n: timing for n, timing in zip(page.step, timings, strict=False) if n >= cursor}
        self.timings.update(rows)
        for series in page.series:
            has_room = series.name in self._readings or len(self._readings) < MAX_GAUGES
            if has_room and is_gauge_name(series.name):
                values = enumerate(series.values, series.first_step)
                valid = {n: value for n, value in values if n in rows and is_reading(value)}
                self._readings.setdefault(series.name, {}).update(valid)

    def steps(self) -> tuple[Step, ...]:
        memory = self._readings.get(MEMORY, {})
        return tuple(
            Step(
                step=number,
                duration_ms=duration_us / 1e3,
                data_wait_ms=wait_us / 1e3,
                gc_ms=gc_us / 1e3,
                memory_bytes=max(int(memory.get(number, 0)), 0),
            )
            for number, (duration_us, wait_us, gc_us) in sorted(self.timings.items())
        )

    def series(self) -> tuple[Series, ...]:
        """A series has no gaps, so a gauge that has some keeps the readings after the last gap."""
        found = []
        for name, readings in self._readings.items():
            if readings:
                first = last = max(readings)
                while first - 1 in readings:
                    first -= 1
                values = tuple(readings[number] for number in range(first, last + 1))
                found.append(Series(name=name, first_step=first, values=values))
        return tuple(found)
