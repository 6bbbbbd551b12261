"""The kernel's counters of what a process gets from its machine. A capture keeps their changes."""

from __future__ import annotations

import os
import posix
import resource
import sys
from contextlib import suppress
from time import clock_gettime, monotonic

from profd.agent._process import limits, threads
from profd.agent._process.descriptors import Descriptor

_MAX_THREADS = 32
_MAX_FILE_BYTES = 1 << 17
_TIMES = ("running_s", "runnable_s")


class Usage:
    def __init__(self, tid: int) -> None:
        """`tid` is the thread that takes the steps."""
        self._tid = tid
        self._cores: set[int] = set()
        self._quota: tuple[float, str] | None = None
        self._first: dict[str, float] = {}
        self._scheduled: dict[int, tuple[float, float]] = {}
        with suppress(OSError, ValueError):
            self._cores, self._quota = os.sched_getaffinity(tid), limits.cpu_quota()
            self._scheduled = self._scheduled_times()
            self._first = self._read()

    def lap(self, tid: int = 0) -> dict[str, float]:
        """The changes since it was made, or since the last lap. Empty if they cannot be read.

        `tid` is the thread that takes the steps now, if that may have changed.
        """
        self._tid = tid or self._tid
        with suppress(OSError, ValueError):
            first, self._first = self._first, self._read() if self._first else {}
            found = {name: now - first[name] for name, now in self._first.items() if name in first}
            quota = {"quota": self._quota[0]} if self._quota else {}
            if found:
                cores = {"cores": len(self._cores), "first_core": min(self._cores)}
                return {**found, **self._thread_changes(), **quota, **cores}
        return {}

    def _thread_changes(self) -> dict[str, float]:
        """The thread that takes the steps may only hand them to a pool, so all are read."""
        found = dict.fromkeys(("pool_running_s", "pool_runnable_s"), 0.0)
        first, self._scheduled = self._scheduled, self._scheduled_times()
        for tid in first.keys() & self._scheduled.keys():
            for name, now, before in zip(_TIMES, self._scheduled[tid], first[tid], strict=True):
                found[f"pool_{name}"] += now - before
                if tid == self._tid:
                    found[name] = now - before
        return found

    def _scheduled_times(self) -> dict[int, tuple[float, float]]:
        """For how long each living thread has run, and for how long it has waited for a core."""
        found = {}
        for tid in {self._tid, *[each for each, _ in threads.listed().values()][:_MAX_THREADS]}:
            ran = threads.cpu_time_ns(tid) / 1e9 if tid else 0
            if tid in self._scheduled and ran == self._scheduled[tid][0]:
                found[tid] = self._scheduled[tid]
            elif ran:
                waited = _read_start(f"/proc/self/task/{tid}/schedstat").split()[1:] or ["0"]
                found[tid] = ran, int(waited[0]) / 1e9
        return found

    def _read(self) -> dict[str, float]:
        own = resource.getrusage(resource.RUSAGE_SELF)
        found = {
            "seconds": monotonic(),
            "user_s": own.ru_utime,
            "system_s": own.ru_stime,
            "minor_faults": own.ru_minflt,
            "major_faults": own.ru_majflt,
            "switches": own.ru_nvcsw + own.ru_nivcsw,
        }
        if self._quota:
            stat = limits.fields(self._quota[1])
            throttled = stat.get("throttled_usec", stat.get("throttled_time", 0) / 1e3)
            found["throttled_s"] = throttled / 1e6
        return {**found, **self._core_times(), "children_s": self._children_time()}

    def _children_time(self) -> float:
        """The CPU time of the processes that the job has started, ended ones included."""
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = ended.ru_utime + ended.ru_stime
        for child in self._children():
            with suppress(OSError):
                seconds += clock_gettime(~child << 3 | 2)  # the kernel's name for a process's clock
        return seconds

    def _children(self) -> set[int]:
        """Not every kernel lists them. `multiprocessing` also knows those of a fork server."""
        listed = _read_start(f"/proc/self/task/{self._tid}/children").split()
        started = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
        pids = (getattr(getattr(each, "_popen", None), "pid", 0) for each in started)
        return {*map(int, listed), *(pid for pid in pids if type(pid) is int and pid > 0)}

    def _core_times(self) -> dict[str, float]:
        """Added up over the cores that the thread may use."""
        names, idle, stolen = {f"cpu{core}" for core in self._cores}, 0, 0
        for line in _read_start("/proc/stat").partition("\nintr")[0].splitlines():
            name, *ticks = line.split()
            if name in names and len(ticks) >= 8:
                idle, stolen = idle + int(ticks[3]) + int(ticks[4]), stolen + int(ticks[7])
        second = os.sysconf("SC_CLK_TCK")
        return {"idle_s": idle / second, "stolen_s": stolen / second}


def _read_start(path: str) -> str:
    """This runs in every job, which may close and reuse the number at any moment."""
    try:
        file = Descriptor(posix.open(path, os.O_RDONLY))
    except (FileNotFoundError, PermissionError):
        return ""
    try:
        return posix.pread(file.fileno(), _MAX_FILE_BYTES, 0).decode(errors="replace")
    finally:
        file.close()
