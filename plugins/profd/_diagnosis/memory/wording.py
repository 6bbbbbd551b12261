"""Says how fast a job's memory grows, and how long it has left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from profd._diagnosis.memory.growth import SETTLING_BYTES, Growth
from profd._diagnosis.memory.resource_leaks import Shortage
from profd._diagnosis.memory.resources import NEAR_LIMIT, RESOURCES, level
from profd.model import ProcessMemory
from profd.model._memory import Usage
from profd.model._memory_report import Holder, MemoryReport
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
    left = []
    if on_host and room is not None:
        left.append((room / on_host, "memory", f"its limit of {size(limit or 0)}"))
    if on_device and (capacity := report.device_capacity_bytes):
        room = max(capacity - report.curve.device_bytes[-1], 0)
        left.append((room / on_device, "device_memory", f"the device's {size(capacity)}"))
    rate = max(on_host, on_device) or sum(leak.bytes_per_s for leak in leaks)
    pace = f"{size(rate / steps_per_s)} a step" if steps_per_s else f"{size(rate)} a second"
    seconds, first, limit_text = min(left, default=(None, "", ""))
    filling = _filling(report)
    if own.growth_bytes_per_s is None:
        sentences = ["It has run too briefly to tell growth from warm-up. Try again in a moment."]
    elif not rate:
        sentences = ["Its memory is not growing."]
    elif filling and not leaks and (seconds is None or _seconds_to_fill(filling) <= seconds):
        seconds, first = None, ""
        sentences = [_still_filling(filling, rate, pace)]
    else:
        where = "Its workers'" if of_workers.bytes_per_s > rate / 2 else "Its"
        sentences = [f"{'Its device' if on_device > on_host else where} memory grows by {pace}."]
        if seconds is not None:
            sentences.append(f"At that rate it reaches {limit_text} in {rough_duration(seconds)}.")
        sentences.append(leaks[0].description if leaks else _no_leak(report))
        explained = sum(leak.bytes_per_s for leak in leaks)
        if on_host and 0.4 <= explained / on_host < 0.7 and not filling:
            sentences.append(
                f"That explains {explained / on_host:.0%}. The rest is probably gaps in the heap, "
                "between the blocks that it keeps."
            )
    finding = " ".join(sentences)
    return replace(
        own, limit_bytes=limit, seconds_to_limit=seconds, first_limit=first, finding=finding
    )


def with_first_limit(
    own: ProcessMemory, workers: list[ProcessMemory], shortages: list[Shortage]
) -> ProcessMemory:
    """Puts the resource that runs out first before memory, or else after it."""
    if not shortages:
        return own
    first = min(shortages, key=lambda each: each.seconds_left)
    usage, noun = first.usage, RESOURCES[first.usage.resource].noun
    is_worker = usage.pid != own.process.pid
    subject = f"Its loader worker (pid {usage.pid})" if is_worker else "It"
    sentences = [f"{subject} keeps gaining {noun}, {first.pace}, and is at {level(usage)}."]
    if not first.is_own:
        sentences = [
            f"/dev/shm fills by {first.pace}, and is at {level(usage)}. This process has not "
            "mapped most of that, so it may be another's, or files that were left there."
        ]
    leaks = (leak for each in (own, *workers) for leak in each.leaks)
    its_leaks = [leak for leak in leaks if (leak.pid, leak.kind) == (usage.pid, usage.resource)]
    what = [leak.description for leak in its_leaks if leak.description]
    kinds = {each.usage.resource for each in shortages if each.is_own} - {usage.resource}
    if others := [each.noun for name, each in RESOURCES.items() if name in kinds]:
        what.append(f"It is also gaining {' and '.join(others)}.")
    memory_s = float("inf") if own.seconds_to_limit is None else own.seconds_to_limit
    if first.seconds_left >= memory_s:
        return replace(own, finding=" ".join([own.finding, *sentences, *what]))
    unless = ", unless the epoch ends first" if is_worker else ""
    sentences.append(f"At that rate it runs out in {rough_duration(first.seconds_left)}{unless}.")
    if own.seconds_to_limit is not None:
        what.append("Its memory grows too, but would last longer.")
    return replace(
        own,
        seconds_to_limit=first.seconds_left,
        first_limit=usage.resource,
        leaks=tuple(sorted(own.leaks, key=lambda leak: leak not in its_leaks)),
        finding=" ".join([*sentences, *what]),
    )


def _filling(report: MemoryReport) -> Holder | None:
    """Of the holders with a bound, the one that gains the most."""
    found = (each for each in report.holders if each.is_bounded and each.bytes_per_s)
    return max(found, key=lambda each: each.bytes_per_s, default=None)


def _seconds_to_fill(holder: Holder) -> float:
    """Zero if that is unknown."""
    missing = max(holder.capacity - holder.length, 0)
    return missing / holder.items_per_s if holder.items_per_s else 0.0


def _still_filling(holder: Holder, rate: float, pace: str) -> str:
    text = f"`{holder.name}` is still filling, by {pace}, and will stop at its own fixed size"
    if not (seconds := _seconds_to_fill(holder)):
        return f"{text}."
    return (
        f"{text}: it has {holder.length:,} of {holder.capacity:,} items, and takes "
        f"{size(rate * seconds)} more in {rough_duration(seconds)}."
    )


def _no_leak(report: MemoryReport) -> str:
    if holder := _filling(report):
        return (
            f"`{holder.name}` is still filling, and its bound of {holder.capacity:,} items is more "
            "than there is room for."
        )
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


def notes_on_limits(usages: Sequence[Usage]) -> Iterator[str]:
    """A process that has reached a limit no longer grows, and may hang rather than die."""
    for usage in usages:
        if usage.share >= NEAR_LIMIT:
            yield f"It is near its limit on {RESOURCES[usage.resource].noun}, at {level(usage)}."
