"""The process's memory since it imported torch, in a fixed number of readings."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from profd.agent._process import limits
from profd.agent._process.pytorch import allocator
from profd.agent._shared.protocol import SHARED, WORKERS
from profd.agent._steps import gauges

_KEPT = 200
_OTHERS = (WORKERS, SHARED, gauges.DEVICE_ALLOCATED)


class MemoryCurve:
    def __init__(self) -> None:
        self._rows: list[tuple[float, ...]] = []  # replaced and never changed, for other threads

    def add(self, step: int, readings: Mapping[str, float]) -> None:
        """The older half stays evenly spread, and the newer half keeps every reading."""
        if (own := gauges.anonymous_bytes()) is None:
            return
        rows = [*self._rows, (monotonic(), step, own, *(readings.get(n, 0) for n in _OTHERS))]
        if len(rows) > _KEPT:
            del rows[min(range(1, _KEPT // 2), key=lambda at: rows[at + 1][0] - rows[at - 1][0])]
        self._rows = rows

    def restart(self) -> None:
        self._rows = []

    def levels(self) -> dict[str, Any]:
        """The part of a `MemoryReport` message that takes no time."""
        found = {"resident_bytes": gauges.resident_bytes(), "room_bytes": limits.room()}
        with suppress(Exception):  # a CUDA error is the job's, and it will meet it itself
            found["device_capacity_bytes"] = allocator.capacity()
        return {**found, "curve": self.columns()}

    def columns(self) -> dict[str, Any]:
        """A `MemoryCurve` message."""
        now, rows = monotonic(), self._rows
        names = enumerate(("step", "own_bytes", "workers_bytes", "shared_bytes", "device_bytes"), 1)
        columns = {name: [int(row[at]) for row in rows] for at, name in names}
        return {"age_s": [round(now - row[0], 3) for row in rows], **columns}
