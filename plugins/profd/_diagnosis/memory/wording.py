"""Says how fast a job's memory grows, and how long it has left."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from profd._diagnosis.memory.growth import SETTLING_BYTES, Growth
from profd.model import ProcessMemory
from profd.model._memory_report import MemoryReport
from profd.model._text import rough_duration, size


def with_finding(
    own: ProcessMemory,
    workers: list[ProcessMemory],
    report: MemoryReport,
    of_workers: Growth,
    of_device: Growth,
    steps_per_s: float,
) -> ProcessMemory:
    leaks = sorted(
        (leak for each in (own, *workers) for leak in each.leaks),
        key=lambda leak: (leak.kind == "unknown", -leak.bytes_per_s),
    )
    if not any(each.leaks for each in workers) and of_workers.gain < SETTLING_BYTES:
        of_workers = Growth()
    on_host = (own.growth_bytes_per_s or 0) + of_workers.bytes_per_s
    on_device = of_device.bytes_per_s
    room = report.room_bytes
    limit = None if room is None else min(report.used_bytes + room, 1 << 63)
    left = {}
    if on_host and room is not None:
        left[f"its limit of {size(limit or 0)}"] = room / on_host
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
        explained = sum(leak.bytes_per_s for leak in leaks)
        if on_host and 0.4 <= explained / on_host < 0.7 and not _filling(report):
            sentences.append(
                f"That explains {explained / on_host:.0%}. The rest is probably gaps in the heap, "
                "between the blocks that it keeps."
            )
    seconds = min(left.values(), default=None)
    return replace(own, limit_bytes=limit, seconds_to_limit=seconds, finding=" ".join(sentences))


def _filling(report: MemoryReport) -> str:
    return next((each.name for each in report.holders if each.is_bounded and each.bytes_per_s), "")


def _no_leak(report: MemoryReport) -> str:
    if name := _filling(report):
        return f"`{name}` is still filling, and will stop at its own fixed size."
    if report.problem:
        return (
            "Its objects could not be looked at. If it is short of room, run `profctl memory` "
            "earlier in the next run, or give `watch` a lower --memory."
        )
    return "No holder was found, and it may only be settling. Look again in a minute."


def notes_on(report: MemoryReport, takes_steps: bool) -> Iterator[str]:
    if report.problem:
        yield f"What holds its memory is unknown, as {report.problem}."
    elif report.is_partial:
        yield "It has so many objects that only those nearest to its variables were looked at."
    if report.skipped:
        kinds = ", ".join(report.skipped)
        yield f"Objects that could not be read are left out. Their types are: {kinds}."
    if takes_steps and not (report.steps or report.problem):
        yield (
            "It took no step while it was watched, so what its steps hold and add is unknown. "
            "Try again, or give a longer --duration."
        )
