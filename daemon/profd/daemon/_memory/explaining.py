"""Asks a process and its loader workers about their memory, and says what grows."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from profd.agent._memory.inspection import MAX_EXTRA_S
from profd.daemon._agents.queries import ANSWER_TIMEOUT_S
from profd.daemon._agents.registry import Agent
from profd.daemon._agents.sanitizing import sanitize
from profd.daemon._memory.leaks import Evidence, find_leaks
from profd.daemon._memory.workers import Workers
from profd.model import MemorySnapshot, ProcessMemory, TensorBytes, wire
from profd.model._growth import Growth, Point, lasting_growth, points_of
from profd.model._text import rough_duration, size
from profd.v1.agent_pb2 import MemoryCurve, MemoryReport

DEFAULT_S = 3.0
_WALKS_S = 20.0
_PACE_S = 30.0
_MIN_TOLD_BYTES = 12 << 20
"""Less growth than this, with no holder, is a heap that settles."""
_MAX_WORKERS = 4
_MAX_READINGS = 400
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
        None if isinstance(levels, str) else _growth(levels.curve, levels.curve.workers_bytes)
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
        _growth(curve, each) for each in (curve.workers_bytes, curve.own_bytes, curve.device_bytes)
    ]
    together = growths[0]
    steps_per_s = _pace(curve, max(each or Growth() for each in growths).seconds or _PACE_S)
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
    return [_with_finding(own, found, report, together or Growth(), steps_per_s), *found]


async def _ask(agent: Agent, seconds: float, snapshot: bool = False) -> MemoryReport | str:
    """Or else why it gave none."""
    patience = seconds + MAX_EXTRA_S + _WALKS_S if seconds else ANSWER_TIMEOUT_S
    body = {"seconds": seconds, "snapshot": snapshot}
    if (answer := await agent.connection.ask(patience, get_memory=body)) is None:
        return _NO_ANSWER
    return answer.memory if answer.HasField("memory") else _TOO_OLD


def used_bytes(report: MemoryReport) -> int:
    """On the host, with its workers."""
    return report.resident_bytes + sum(report.curve.workers_bytes[-1:])


def _of_process(agent: Agent, report: MemoryReport, steps_per_s: float) -> ProcessMemory:
    curve = report.curve
    on_host = [a + b for a, b in zip(curve.own_bytes, curve.shared_bytes, strict=False)]
    growth = _growth(curve, on_host)
    # Tensors on a device have holders too, and the faster growth is the one to explain.
    sizes = max(
        on_host, list(curve.device_bytes), key=lambda each: _growth(curve, each) or Growth()
    )
    leaks = tuple(find_leaks(_evidence(agent, report, sizes, steps_per_s))) if growth else ()
    if growth and not leaks and growth.gain < _MIN_TOLD_BYTES:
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
        notes=tuple(_notes(report)),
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
    points, growth = _points(report.curve, sizes), _growth(report.curve, sizes) or Growth()
    watched = [each for each in points if -each[0] <= report.seconds + 1]
    gain = max(size for _, size in watched[-2:]) - watched[0][1] if watched[1:] else 0
    is_still = gain > 0 and gain >= 0.3 * growth.bytes_per_s * (watched[-1][0] - watched[0][0])
    return Evidence(
        agent.pid, report, growth, is_still, steps_per_s, -points[0][0] if points else 0
    )


def _with_finding(
    own: ProcessMemory,
    workers: list[ProcessMemory],
    report: MemoryReport,
    of_workers: Growth,
    steps_per_s: float,
) -> ProcessMemory:
    leaks = sorted(
        (leak for each in (own, *workers) for leak in each.leaks),
        key=lambda leak: -leak.bytes_per_s,
    )
    if not any(each.leaks for each in workers) and of_workers.gain < _MIN_TOLD_BYTES:
        of_workers = Growth()
    on_host = (own.growth_bytes_per_s or 0) + of_workers.bytes_per_s
    on_device = (_growth(report.curve, report.curve.device_bytes) or Growth()).bytes_per_s
    has_room = report.HasField("room_bytes")
    limit = min(used_bytes(report) + report.room_bytes, 1 << 63) if has_room else None
    left = {}
    if on_host and has_room:
        left[f"its limit of {size(limit or 0)}"] = report.room_bytes / on_host
    if on_device and (capacity := report.device_capacity_bytes):
        room = max(capacity - report.curve.device_bytes[-1], 0)
        left[f"the device's {size(capacity)}"] = room / on_device
    rate = max(on_host, on_device) or sum(leak.bytes_per_s for leak in leaks)
    pace = f"{size(rate / steps_per_s)} a step" if steps_per_s else f"{size(rate)} a second"
    if own.growth_bytes_per_s is None:
        sentences = ["It has run too briefly to tell growth from warm-up. Try again in a moment."]
    elif not rate:
        sentences = ["Its memory is not growing."]
    else:
        where = "Its workers'" if of_workers.bytes_per_s > rate / 2 else "Its"
        sentences = [f"{'Its device' if on_device > on_host else where} memory grows by {pace}."]
        left = {} if _filling(report) and not leaks else left
        for name in sorted(left, key=left.__getitem__)[:1]:
            sentences.append(f"At that rate it reaches {name} in {rough_duration(left[name])}.")
        sentences.append(leaks[0].description if leaks else _no_leak(report))
    seconds = min(left.values(), default=None)
    return replace(own, limit_bytes=limit, seconds_to_limit=seconds, finding=" ".join(sentences))


def _filling(report: MemoryReport) -> str:
    return next(
        (sanitize(each.name) for each in report.holders if each.is_bounded and each.bytes_per_s), ""
    )


def _no_leak(report: MemoryReport) -> str:
    if name := _filling(report):
        return f"`{name}` is still filling, and will stop at its own fixed size."
    return "No holder was found, and it may only be settling. Look again in a minute."


def _notes(report: MemoryReport) -> Iterator[str]:
    if report.problem:
        yield f"What holds its memory is unknown, as {sanitize(report.problem)}."
    elif report.is_partial:
        yield "It has so many objects that only those nearest to its variables were looked at."


def _points(curve: MemoryCurve, sizes: Sequence[int]) -> list[Point]:
    return points_of([sanitize(age) for age in curve.age_s[:_MAX_READINGS]], curve.step, sizes)


def _growth(curve: MemoryCurve, sizes: Sequence[int]) -> Growth | None:
    return lasting_growth(_points(curve, sizes))


def _pace(curve: MemoryCurve, last_s: float) -> float:
    """Steps a second, over the time that a growth was measured in."""
    points = _points(curve, curve.step)
    recent = [point for point in points if point[0] >= points[-1][0] - last_s]
    seconds = recent[-1][0] - recent[0][0] if recent else 0
    return max(recent[-1][1] - recent[0][1], 0) / seconds if seconds > 0 else 0.0
