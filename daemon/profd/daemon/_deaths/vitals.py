"""Follows each process's memory from outside, and the OOM killer's counts.

The agent could do neither at the end: it needs the GIL, and it dies with the job. Every method
reads files, so call it in a thread.
"""

from __future__ import annotations

import resource
import threading
import time
from weakref import WeakValueDictionary

from profd.agent._process import limits

_READINGS = 120
_KILL_TO_EXIT_S = 5.0
_NO_LIMIT = 1 << 60


class _OomKills:
    """One count of the kernel's. Each kill that it counts explains one death."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._count = self._read()
        self._unclaimed: list[float] = []
        self._lock = threading.Lock()

    def update(self) -> bool:
        """False if the count cannot be read, as once its cgroup has been removed."""
        with self._lock:
            if (count := self._read()) is None:
                return False
            now, new = time.monotonic(), min(count - (self._count or 0), 10_000)
            recent = [t for t in self._unclaimed if now - t < _KILL_TO_EXIT_S]
            self._unclaimed, self._count = recent + [now] * new, count
            return True

    def claim(self) -> bool:
        with self._lock:
            claimed = bool(self._unclaimed)
            del self._unclaimed[:1]
            return claimed

    def _read(self) -> int | None:
        return limits.fields(self._file).get("oom_kill")


class Vitals:
    """One process's."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.memory: list[tuple[float, int]] = []
        """Unix times and resident bytes. The older they are, the further they lie apart."""
        self.limit: int | None = None
        self.is_cgroup_hidden = False
        self.oom_kills: list[_OomKills] | None = None
        """The count of its cgroup, and then that of the whole host."""


class Monitor:
    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._counts: WeakValueDictionary[str, _OomKills] = WeakValueDictionary()

    def read(self, processes: list[Vitals]) -> None:
        for vitals in processes:
            if vitals.oom_kills is None:
                self._find_cgroup(vitals)
            pages = limits.read(f"{self._proc}/{vitals.pid}/statm").split()
            if pages and (size := int(pages[1]) * resource.getpagesize()):  # a zombie has none
                readings, half = [*vitals.memory, (time.time(), size)], _READINGS // 2
                is_full = len(readings) > _READINGS
                vitals.memory = readings[:half:2] + readings[half:] if is_full else readings
        for count in list(self._counts.values()):
            count.update()

    def was_oom_killed(self, vitals: Vitals) -> bool:
        """For a process that has just died of SIGKILL."""
        readable = [count for count in vitals.oom_kills or () if count.update()]
        is_killed = bool(readable) and readable[0].claim()
        if is_killed and readable[1:]:
            readable[1].claim()
        return is_killed

    def _find_cgroup(self, vitals: Vitals) -> None:
        files, sizes = [], []
        folders = limits.cgroup_folders("memory", self._proc, vitals.pid)
        vitals.is_cgroup_hidden = not folders and bool(
            limits.read(f"{self._proc}/{vitals.pid}/cgroup")
        )
        for folder, unified in folders:
            events, limit = ("events", "max") if unified else ("oom_control", "limit_in_bytes")
            if "oom_kill" in limits.fields(f"{folder}/memory.{events}"):
                files = [f"{folder}/memory.{events}"]
            if (size := limits.read(f"{folder}/memory.{limit}").strip()).isdecimal():
                sizes.append(int(size))
        vitals.limit = min((size for size in sizes if size < _NO_LIMIT), default=None)
        files.append(f"{self._proc}/vmstat")
        vitals.oom_kills = [self._counts.setdefault(file, _OomKills(file)) for file in files]
