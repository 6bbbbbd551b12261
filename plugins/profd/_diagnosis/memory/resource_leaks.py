"""Finds the resources that a process keeps gaining, what holds them, and how long they last."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from profd._diagnosis.memory import resources
from profd._diagnosis.memory.growth import growth_of, slope
from profd._diagnosis.memory.leaks import gaining
from profd._diagnosis.memory.resources import RESOURCES, amount, makers
from profd.model import Leak
from profd.model._memory import MAPPINGS, SHARED_MEMORY, Usage
from profd.model._memory_report import Holder, MemoryCurve, MemoryReport
from profd.model._watching import Thread

_OWN_SHARE = 0.3
_FILLED_BY_OTHERS = 0.1
_LINES_SHOWN = 3


class Shortage(NamedTuple):
    """A resource that grows."""

    usage: Usage
    per_s: float
    per_step: float | None

    @property
    def seconds_left(self) -> float:
        if self.usage.limit is None:
            return float("inf")
        room = self.usage.limit - self.usage.used[-1]
        return max(room / self.per_s - self.usage.age_s[-1], 0)

    @property
    def is_own(self) -> bool:
        """Other jobs may fill the same /dev/shm."""
        return self.usage.resource != SHARED_MEMORY or self.usage.own_share >= _OWN_SHARE

    @property
    def pace(self) -> str:
        rate = amount(self.usage.resource, self.per_step or self.per_s)
        return f"{rate} a {'step' if self.per_step else 'second'}"


def shortages(usages: Sequence[Usage], steps: MemoryCurve) -> list[Shortage]:
    """The nearest limit first. `steps` is the trainer's curve, also for a worker."""
    found = []
    for usage in usages:
        counts = [_step_at(steps, age_s) for age_s in usage.age_s]
        growth = growth_of(usage.age_s, counts, usage.used, RESOURCES[usage.resource].least_gain)
        if growth and growth.bytes_per_s:
            # Against the steps themselves, as their pace may have changed meanwhile.
            rows = zip(usage.age_s, counts, usage.used, strict=True)
            oldest = usage.age_s[-1] + growth.seconds
            per_step = slope([(step, used) for age_s, step, used in rows if age_s <= oldest])
            found.append(Shortage(usage, growth.bytes_per_s, per_step or None))
    found = [each for each in found if each.is_own or each.usage.share >= _FILLED_BY_OTHERS]
    found.sort(key=lambda each: each.seconds_left)
    # Threads' stacks and shared tensors are mappings too, so those seldom add anything.
    return [each for each in found if each.usage.resource != MAPPINGS or each is found[0]]


def leaks_of(
    found: Sequence[Shortage], report: MemoryReport, threads: Sequence[Thread]
) -> Iterator[Leak]:
    for shortage in (each for each in found if each.is_own):
        usage, rate, per_step = shortage
        sentences = [resources.what_they_are(usage, threads)]
        if holder := _holder(shortage, report):
            where = holder.where
            sentences.append(gaining(holder, "objects that hold them"))
        else:
            uses = [h for h in report.holders if h.kind == "use" and h.name in makers(usage)]
            lines = sorted({use.where for use in uses if use.is_near} or {u.where for u in uses})
            where = lines[0] if len(lines) == 1 else ""
            if report.seconds:
                sentences.append("No variable that profd can reach holds them.")
            if 0 < len(lines) <= _LINES_SHOWN:
                sentences.append(f"By its code, they are probably made in {' or '.join(lines)}.")
        is_bytes = usage.resource == SHARED_MEMORY
        yield Leak(
            pid=usage.pid,
            kind=usage.resource,
            holder=holder.name if holder else "",
            where=where,
            bytes_per_s=rate if is_bytes else 0,
            bytes_per_step=per_step if is_bytes else None,
            count_per_s=0 if is_bytes else rate,
            count_per_step=None if is_bytes else per_step,
            description=" ".join(filter(None, sentences)),
            advice=resources.advice(usage),
        )


def _holder(shortage: Shortage, report: MemoryReport) -> Holder | None:
    """A list of losses gains an item in each step too, so it goes by what the items are."""
    classes = re.compile(RESOURCES[shortage.usage.resource].classes)
    found = (
        each
        for each in report.holders
        if each.kind == "growing" and any(map(classes.fullmatch, each.classes))
    )
    return max(found, key=lambda each: each.items_per_s, default=None)


def _step_at(curve: MemoryCurve, age_s: float) -> int:
    """Between two readings of the curve, or just past the last."""
    rows = list(zip(curve.age_s, curve.step, strict=False))
    at = min(sum(age >= age_s for age, _ in rows), len(rows) - 1)
    if at < 1 or rows[at - 1][0] <= rows[at][0]:
        return 0
    (older, first), (newer, last) = rows[at - 1 : at + 1]
    return round(first + (last - first) * (older - age_s) / (older - newer))
