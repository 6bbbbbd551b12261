"""Keeps a curve of each resource for each process, within a fixed share of the daemon's time."""

from __future__ import annotations

import asyncio
import time
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from profd._diagnosis.memory.resources import RESOURCES
from profd.daemon._resources.kernel import Kernel
from profd.daemon._resources.readers import READERS, Item, Reading, Subject
from profd.model._memory import Usage
from profd.model._secrets import mask

_ROUND_S = 0.5
_BUDGET = 0.01
"""The share of the time for counting one resource in all processes, and again for listing it."""
_KEPT = 40
"""So many of the newest readings are all kept, and so many of the older ones."""
_LISTINGS, _GROUPS = 4, 8
_MAX_TEXT = 300
_WORKERS_KEPT = 64
_LAST_MOMENTS_S = 3.0
_WORKER_TO_TRAINER_S = 15.0


class _Track:
    """One resource of one process. One thread writes it, by replacing what another may read."""

    def __init__(self) -> None:
        self.curve = array("d")
        """Unix times and amounts, in turn. Tuples would take 100 MB for 1,000 processes."""
        self.last = Reading(0, None, "")
        self.listed = 0
        """The amount at the last listing."""
        self.kind, self.own_share = "", 0.0
        self._listings: deque[tuple[int, int, Counter[str]]] = deque(maxlen=_LISTINGS)

    def points(self) -> list[tuple[float, float]]:
        curve = self.curve
        return list(zip(curve[::2], curve[1::2], strict=True))

    def add(self, reading: Reading, now: float) -> None:
        curve = self.curve + array("d", (now, reading.used))
        if len(curve) > 2 * 3 * _KEPT:
            points = list(zip(curve[::2], curve[1::2], strict=True))
            # Spread evenly, the older ones still show a leak that comes once in an epoch.
            older, first = points[:-_KEPT], points[0][0]
            width = max(older[-1][0] - first, 1) / (_KEPT - 1)
            spread = {int((at - first) / width): (at, used) for at, used in reversed(older)}
            curve = array("d", chain(*sorted(spread.values()), *points[-_KEPT:]))
        self.curve, self.last = curve, reading

    def is_worth_listing(self, least_gain: int) -> bool:
        """Only at a new peak, so that a steady job is soon left alone."""
        return not self._listings or self.last.used >= self.listed + least_gain // 2

    def note(self, items: Iterable[Item]) -> None:
        """What has been gained over the last few listings, and so not what it began with."""
        amounts, texts = Counter[str](), {}
        for group, text, amount in items:
            amounts[group] += amount
            texts[group] = text
        used, total, earlier = self._listings[0] if self._listings else (0, 0, Counter[str]())
        self.listed, gain = self.last.used, amounts.total() - total
        self._listings.append(
            (self.listed, amounts.total(), Counter(dict(amounts.most_common(_GROUPS))))
        )
        [(group, most)] = (amounts - earlier).most_common(1) or [("", 0)]
        kind = mask(texts[group])[:_MAX_TEXT] if most > gain / 2 > 0 else ""
        self.kind = kind.encode(errors="replace").decode()  # a file's name need not be UTF-8
        self.own_share = min(max(gain / max(self.listed - used, 1), 0), 1)


class Resources:
    """One process's. They outlast it, for its post-mortem."""

    def __init__(self, pid: int) -> None:
        self.subject = Subject(pid)
        self.tracks: dict[str, _Track] = {name: _Track() for name in READERS}
        self._workers: dict[Resources, None] = {}

    def add_worker(self, worker: Resources) -> None:
        if worker not in self._workers:
            self._workers = dict.fromkeys([*self._workers, worker][-_WORKERS_KEPT:])

    def now(self) -> tuple[Usage, ...]:
        found = ((name, track.points()) for name, track in self.tracks.items())
        return tuple(self._usage(name, points, time.time()) for name, points in found if points)

    def at_death(self, moment: float) -> tuple[Usage, ...]:
        """Of each resource its own use, or a worker's if that came nearer to the limit.

        A loader's worker passes its exception on to the trainer, and then exits cleanly.
        """
        found = defaultdict(list)
        for each in (self, *self._workers):
            for name in READERS:
                usage = each._until(name, moment)
                if usage and (each is self or usage.age_s[-1] < _WORKER_TO_TRAINER_S):
                    found[name].append(usage)
        nearest = (max(each, key=lambda usage: round(usage.share, 1)) for each in found.values())
        return tuple(map(_without_flat_curve, nearest))

    def _until(self, name: str, moment: float) -> Usage | None:
        """Up to its last peak: a process that fails gives much back before it has ended."""
        if not (points := [point for point in self.tracks[name].points() if point[0] <= moment]):
            return None
        last = (point for point in points if point[0] >= points[-1][0] - _LAST_MOMENTS_S)
        peak = max(last, key=lambda point: point[::-1])
        return self._usage(name, points[: points.index(peak) + 1], moment)

    def _usage(self, name: str, points: list[tuple[float, float]], now: float) -> Usage:
        track = self.tracks[name]
        return Usage(
            resource=name,
            pid=self.subject.pid,
            age_s=tuple(round(max(now - at, 0), 2) for at, _ in points),
            used=tuple(int(used) for _, used in points),
            limit=track.last.limit,
            limit_name=track.last.limit_name,
            kind=track.kind,
            own_share=track.own_share,
        )


def _without_flat_curve(usage: Usage) -> Usage:
    if usage.used[-1] - min(usage.used) >= RESOURCES[usage.resource].least_gain:
        return usage
    return replace(usage, age_s=usage.age_s[-1:], used=usage.used[-1:])


class Meter:
    """Every method reads files, so call it in a thread."""

    def __init__(self) -> None:
        self._kernel = Kernel()
        self._due: dict[object, float] = {}

    def read(self, processes: list[Resources]) -> None:
        self._kernel.begin_round()
        for name, reader in READERS.items():
            for work in (self._count, self._list):
                if (began := time.monotonic()) < self._due.get((name, work), 0):
                    continue
                used_s = time.thread_time()
                for each in processes:
                    # Sandboxes such as gVisor leave some of /proc empty.
                    with suppress(OSError, IndexError, ValueError):
                        work(name, each.subject, each.tracks[name])
                rest_s = max((time.thread_time() - used_s) / _BUDGET, reader.interval_s)
                self._due[name, work] = began + rest_s

    def _count(self, name: str, subject: Subject, track: _Track) -> None:
        reading = READERS[name].read(subject, self._kernel)
        # Children that have all been ended, as at an exit, do not take their limit with them.
        track.add(reading if reading.used else track.last._replace(used=0), time.time())

    def _list(self, name: str, subject: Subject, track: _Track) -> None:
        if track.curve and track.is_worth_listing(RESOURCES[name].least_gain):
            track.note(READERS[name].items(subject, self._kernel))


async def follow(processes: Callable[[], list[Resources]]) -> None:
    meter = Meter()
    while True:
        if found := processes():
            await asyncio.to_thread(meter.read, found)
        await asyncio.sleep(_ROUND_S)
