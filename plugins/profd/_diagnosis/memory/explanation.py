"""Explains the memory of a process and its loader workers, from what their agents reported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from profd._diagnosis.memory.growth import (
    SETTLING_BYTES,
    Growth,
    Point,
    growth_of,
    lasting_growth,
    pace,
    points_of,
)
from profd._diagnosis.memory.leaks import Evidence, find_leaks
from profd._diagnosis.memory.resource_leaks import Shortage, leaks_of
from profd._diagnosis.memory.wording import (
    notes_on,
    notes_on_limits,
    with_finding,
    with_first_limit,
)
from profd.model import Process, ProcessMemory, Thread
from profd.model._memory import Usage
from profd.model._memory_report import MemoryCurve, MemoryReport

_PACE_S = 30.0


class Seen(NamedTuple):
    """What is known of one process."""

    process: Process
    report: MemoryReport
    own_bytes: Sequence[Point] = ()
    """For a worker: the pages that it shares with no other process."""
    resources: Sequence[Usage] = ()
    shortages: Sequence[Shortage] = ()
    threads: Sequence[Thread] = ()


def explain_memory(trainer: Seen, workers: Sequence[Seen]) -> list[ProcessMemory]:
    """The process comes first, with the finding."""
    process, report, curve = trainer.process, trainer.report, trainer.report.curve
    of_workers, on_host, on_device = (
        growth_in(curve, each) or Growth()
        for each in (curve.workers_bytes, curve.own_bytes, curve.device_bytes)
    )
    steps = points_of(curve.age_s, curve.step, curve.step)
    steps_per_s = pace(steps, max(of_workers, on_host, on_device).seconds or _PACE_S)
    own = _of_process(process, report, steps_per_s)
    pace_now = report.steps / report.seconds if report.seconds else 0
    found = [_of_worker(_per_step(each, pace_now), steps_per_s, of_workers) for each in workers]
    own = with_finding(own, found, report, of_workers, on_device, steps_per_s)
    own, *found = map(_with_resources, (own, *found), (trainer, *workers))
    shortages = [shortage for each in (trainer, *workers) for shortage in each.shortages]
    return [with_first_limit(own, found, shortages), *found]


def growth_in(curve: MemoryCurve, sizes: Sequence[int]) -> Growth | None:
    return growth_of(curve.age_s, curve.step, sizes)


def _of_process(process: Process, report: MemoryReport, steps_per_s: float) -> ProcessMemory:
    curve = report.curve
    on_host = tuple(a + b for a, b in zip(curve.own_bytes, curve.shared_bytes, strict=False))
    growth = growth_in(curve, on_host)
    # Tensors on a device have holders too, and the faster growth is the one to explain.
    sizes = max(on_host, curve.device_bytes, key=lambda each: growth_in(curve, each) or Growth())
    points = points_of(curve.age_s, curve.step, sizes)
    seen = _evidence(process, report, points, growth_in(curve, sizes), steps_per_s)
    leaks = tuple(find_leaks(seen)) if growth else ()
    if growth and not leaks and growth.gain < SETTLING_BYTES:
        growth = Growth()
    held = report.host_tensor_bytes + report.step_peak_bytes
    return ProcessMemory(
        process=process,
        bytes=report.resident_bytes,
        growth_bytes_per_s=growth.bytes_per_s if growth else None,
        growth_bytes_per_step=growth.bytes_per_s / steps_per_s if growth and steps_per_s else None,
        tensors=report.tensors,
        step_peak_bytes=report.step_peak_bytes,
        other_bytes=max(report.resident_bytes - held, 0),
        leaks=leaks,
        notes=tuple(notes_on(report, takes_steps=bool(process.step))),
        snapshot=report.snapshot,
    )


def _with_resources(found: ProcessMemory, seen: Seen) -> ProcessMemory:
    leaks = (*found.leaks, *leaks_of(seen.shortages, seen.report, seen.threads))
    last = (replace(each, age_s=each.age_s[-1:], used=each.used[-1:]) for each in seen.resources)
    notes = (*found.notes, *notes_on_limits(seen.resources))
    return replace(found, leaks=leaks, resources=tuple(last), notes=notes)


def _per_step(worker: Seen, steps_per_s: float) -> Seen:
    """A worker takes no steps, so its holders' rates are for a step of its trainer."""
    if not steps_per_s:
        return worker
    holders = (
        replace(h, bytes_per_step=h.bytes_per_s / steps_per_s) for h in worker.report.holders
    )
    return worker._replace(report=replace(worker.report, holders=tuple(holders)))


def _of_worker(worker: Seen, steps_per_s: float, together: Growth) -> ProcessMemory:
    """Workers that are replaced in each epoch grow one by one, but their sum is a sawtooth."""
    process, report, own = worker.process, worker.report, worker.own_bytes
    growth = lasting_growth(own)
    rate = growth.bytes_per_s if growth and together.bytes_per_s else 0.0
    resident = points_of(report.curve.age_s, report.curve.step, report.curve.own_bytes)
    seen = _evidence(process, report, resident, lasting_growth(resident), steps_per_s)
    # A page that is copied was resident before, so only the worker's own part of that grows.
    if growth and rate > 2 * seen.growth.bytes_per_s:
        seen = seen._replace(copied=Growth(rate - seen.growth.bytes_per_s, growth.seconds))
    return ProcessMemory(
        process=process,
        bytes=int(own[-1][1]) if own else 0,
        growth_bytes_per_s=rate if growth else None,
        growth_bytes_per_step=rate / steps_per_s if growth and steps_per_s else None,
        leaks=tuple(find_leaks(seen)) if rate and report.seconds else (),
    )


def _evidence(
    process: Process,
    report: MemoryReport,
    points: Sequence[Point],
    growth: Growth | None,
    steps_per_s: float,
) -> Evidence:
    age_s = -points[0][0] if points else 0
    return Evidence(process.pid, report, growth or Growth(), steps_per_s, age_s)
