"""Asks a process and its loader workers about their memory, and says what grows."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from profd.agent._memory.inspection import MAX_EXTRA_S
from profd.daemon._agents.queries import ANSWER_TIMEOUT_S
from profd.daemon._agents.registry import Agent
from profd.daemon._agents.sanitizing import sanitize
from profd.daemon._memory.curves import MIN_TOLD_BYTES, growth_in, pace_in, points_in
from profd.daemon._memory.leaks import Evidence, find_leaks
from profd.daemon._memory.wording import notes_on, with_finding
from profd.daemon._memory.workers import Workers
from profd.model import MemorySnapshot, ProcessMemory, TensorBytes, wire
from profd.model._growth import Growth, Point, lasting_growth
from profd.v1.agent_pb2 import MemoryReport

DEFAULT_S = 3.0
_WALKS_S = 20.0
_PACE_S = 30.0
_MAX_WORKERS = 4
_NO_ANSWER = "Its agent is not answering. `profctl stacks --pid {pid}` says why."
_TOO_OLD = (
    "Its agent is older than `profctl memory`. Restart the job to get this version's. Until then, "
    "`profctl steps --pid {pid} --json` has its size at each step."
)


async def explain(
    agent: Agent, workers: Workers, seconds: float = DEFAULT_S, snapshot: bool = False
) -> list[ProcessMemory]:
    """The process comes first. A worker that ends meanwhile is left out."""
    children, levels = workers.of(agent), await _ask(agent, 0)
    # Looking into a worker copies some of its pages, so it is done only for a reason.
    of_workers = (
        None if isinstance(levels, str) else growth_in(levels.curve, levels.curve.workers_bytes)
    )
    watched = children[:_MAX_WORKERS] if of_workers and of_workers.bytes_per_s else []
    asked = (_ask(each, seconds if each in watched else 0) for each in children)
    report, *others = (
        [levels]
        if isinstance(levels, str)
        else await asyncio.gather(_ask(agent, seconds, snapshot), *asked)
    )
    if isinstance(report, str):
        notes = (report.format(pid=agent.pid),)
        return [
            ProcessMemory(process=agent.process, bytes=agent.process.memory_bytes or 0, notes=notes)
        ]
    curve = report.curve
    growths = [
        growth_in(curve, each)
        for each in (curve.workers_bytes, curve.own_bytes, curve.device_bytes)
    ]
    together = growths[0]
    steps_per_s = pace_in(curve, max(each or Growth() for each in growths).seconds or _PACE_S)
    own = _of_process(agent, report, steps_per_s)
    pace_now = report.steps / report.seconds if sanitize(report.seconds) else 0
    for each in others if pace_now else ():
        for holder in () if isinstance(each, str) else each.holders:  # a worker takes no steps
            holder.bytes_per_step = holder.bytes_per_s / pace_now
    found = [
        _of_worker(child, each, list(workers.curves.get(child, ())), steps_per_s, together)
        for child, each in zip(children, others, strict=False)
        if not isinstance(each, str)
    ]
    return [with_finding(own, found, report, together or Growth(), steps_per_s), *found]


async def _ask(agent: Agent, seconds: float, snapshot: bool = False) -> MemoryReport | str:
    """Or else why it gave none."""
    patience = seconds + MAX_EXTRA_S + _WALKS_S if seconds else ANSWER_TIMEOUT_S
    body = {"seconds": seconds, "snapshot": snapshot}
    if (answer := await agent.connection.ask(patience, get_memory=body)) is None:
        return _NO_ANSWER
    return answer.memory if answer.HasField("memory") else _TOO_OLD


def _of_process(agent: Agent, report: MemoryReport, steps_per_s: float) -> ProcessMemory:
    curve = report.curve
    on_host = [a + b for a, b in zip(curve.own_bytes, curve.shared_bytes, strict=False)]
    growth = growth_in(curve, on_host)
    # Tensors on a device have holders too, and the faster growth is the one to explain.
    sizes = max(
        on_host, list(curve.device_bytes), key=lambda each: growth_in(curve, each) or Growth()
    )
    leaks = tuple(find_leaks(_evidence(agent, report, sizes, steps_per_s))) if growth else ()
    if growth and not leaks and growth.gain < MIN_TOLD_BYTES:
        growth = Growth()
    held = report.host_tensor_bytes + report.step_peak_bytes
    return ProcessMemory(
        process=agent.process,
        bytes=report.resident_bytes,
        growth_bytes_per_s=growth.bytes_per_s if growth else None,
        growth_bytes_per_step=growth.bytes_per_s / steps_per_s if growth and steps_per_s else None,
        tensors=wire.value(report.tensors, TensorBytes),
        step_peak_bytes=report.step_peak_bytes,
        other_bytes=max(report.resident_bytes - held, 0),
        leaks=leaks,
        notes=tuple(notes_on(report, takes_steps=bool(agent.process.step))),
        snapshot=wire.value(report.snapshot, MemorySnapshot)
        if report.HasField("snapshot")
        else None,
    )


def _of_worker(
    agent: Agent,
    report: MemoryReport,
    own: list[Point],
    steps_per_s: float,
    together: Growth | None,
) -> ProcessMemory:
    """Workers that are replaced in each epoch grow one by one, but their sum is a sawtooth."""
    growth = lasting_growth(own)
    rate = growth.bytes_per_s if growth and together and together.bytes_per_s else 0.0
    seen = _evidence(agent, report, report.curve.own_bytes, steps_per_s)
    # A page that is copied was resident before, so only the worker's own part of that grows.
    if growth and rate > 2 * seen.growth.bytes_per_s:
        seen = seen._replace(copied=Growth(rate - seen.growth.bytes_per_s, growth.seconds))
    return ProcessMemory(
        process=agent.process,
        bytes=int(own[-1][1]) if own else 0,
        growth_bytes_per_s=rate if growth else None,
        growth_bytes_per_step=rate / steps_per_s if growth and steps_per_s else None,
        leaks=tuple(find_leaks(seen)) if rate and report.seconds else (),
    )


def _evidence(
    agent: Agent, report: MemoryReport, sizes: Sequence[int], steps_per_s: float
) -> Evidence:
    points, growth = points_in(report.curve, sizes), growth_in(report.curve, sizes) or Growth()
    watched = [each for each in points if -each[0] <= report.seconds + 1]
    gain = max(size for _, size in watched[-2:]) - watched[0][1] if watched[1:] else 0
    is_still = gain > 0 and gain >= 0.3 * growth.bytes_per_s * (watched[-1][0] - watched[0][0])
    return Evidence(
        agent.pid, report, growth, is_still, steps_per_s, -points[0][0] if points else 0
    )
