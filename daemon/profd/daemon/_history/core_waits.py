"""Reads from outside how long a trainer and its workers have waited for a core."""

from __future__ import annotations

import time
from collections.abc import Iterable

from profd import host

_MAX_THREADS = 48
"""A pool's threads all wait alike, so its first ones stand for the rest."""


class CoreWaits:
    def __init__(self, pid: int, started: float) -> None:
        self.read_at = started
        self._pid = pid
        self._totals: dict[int, int] = {}

    def share(self, workers: Iterable[int]) -> float | None:
        """Of the time since the last call, for the thread that has waited most."""
        tasks = [(self._pid, tid) for tid in sorted(host.thread_ids(self._pid))[:_MAX_THREADS]]
        totals = {}
        for pid, tid in (*tasks, *((worker, worker) for worker in workers)):
            if words := host.proc_file(pid, f"task/{tid}/schedstat").split():
                totals[tid] = int(words[1])
        waits = [total - self._totals.get(tid, 0) for tid, total in totals.items()]
        since, self.read_at, self._totals = self.read_at, time.time(), totals
        return min(max(*waits, 0) / 1e9 / max(self.read_at - since, 1e-3), 1) if waits else None
