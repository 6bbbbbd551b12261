"""What the kernel says about this host's processes, for both the daemon and the client.

Every function returns an empty value for a process that has ended or may not be read. psutil is
slow to import, so a module that every profctl command loads imports this one only where needed.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil

from profd.agent._process.identity import join_command

T = TypeVar("T")

_ENDED = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
EXIT_CODE = 49
"""A field of /proc/PID/stat, counted from the one after the command's name."""
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def _query(pid: int, getter: Callable[[psutil.Process], T], default: T) -> T:
    # psutil raises ValueError for a negative pid, which a damaged manifest may hold.
    with suppress(psutil.Error, OSError, ValueError):
        return getter(psutil.Process(pid))
    return default


def state(pid: int) -> str:
    """One of psutil's `STATUS_` values, such as "running", "sleeping" or "stopped"."""
    found: str = _query(pid, psutil.Process.status, psutil.STATUS_DEAD)
    return "" if found in _ENDED else found


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    return state(pid) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def age(start_time: float) -> float:
    """Seconds since a process's `start_time`."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_time


def start_time(pid: int) -> float | None:
    """Seconds from boot to the process's start. With the pid, it identifies one process for good.

    Manifests and saved rules hold this value and compare it exactly, so it must stay the kernel's
    count of ticks divided by their rate. psutil adds the boot time, which moves when the wall clock
    is set, so the boot time is subtracted again and the result rounded to whole ticks.
    """
    with suppress(OSError):  # such as having no descriptor left to read the boot time with
        while True:
            # This call must come first: it refreshes the boot time that psutil before 7.1 caches.
            boot = psutil.boot_time()
            created = _query(pid, psutil.Process.create_time, None)
            if created is None or not state(pid):
                return None
            if psutil.boot_time() == boot:  # otherwise the clock was set in between
                return round((created - boot) * _TICKS_PER_SECOND) / _TICKS_PER_SECOND
    return None


def is_alive(pid: int, started: float | None = None) -> bool:
    """Whether the process is running. A zombie is not.

    With `started`, a value from `start_time`, a later process with the same pid does not count.
    """
    return bool(state(pid)) if started is None else start_time(pid) == started


def ancestors(pid: int) -> list[int]:
    """The pids of a process's parent, grandparent and so on, nearest first."""
    found = []
    while pid := _query(pid, psutil.Process.ppid, 0):
        found.append(pid)
    return found


def children_by_parent(root: int) -> dict[int, list[int]]:
    """The live children of `root` and of each of its descendants, in the order of their pids."""
    children = defaultdict(list)
    below: list[psutil.Process] = _query(root, lambda top: top.children(recursive=True), [])
    for pid in sorted(process.pid for process in below):
        if state(pid):
            children[_query(pid, psutil.Process.ppid, 0)].append(pid)
    return children


def unreaped(parent: int) -> dict[int, int]:
    """The children that have ended and not been waited for, with their statuses as from `wait`."""
    children: list[psutil.Process] = _query(parent, psutil.Process.children, [])
    ended = (child.pid for child in children if not state(child.pid))
    fields = {pid: proc_file(pid, "stat").rpartition(")")[2].split() for pid in ended}
    return {pid: int(found[EXIT_CODE]) for pid, found in fields.items() if found[EXIT_CODE:]}


def owner(pid: int) -> int | None:
    """The process's effective user id."""
    return _query(pid, lambda process: process.uids().effective, None)


def name(pid: int) -> str:
    return _query(pid, psutil.Process.name, "")


def command(pid: int) -> str:
    return _query(pid, lambda process: join_command(process.cmdline()).strip(), "")


def environment(pid: int) -> dict[str, str]:
    """The variables that the process was started with."""
    return _query(pid, psutil.Process.environ, {})


def thread_ids(pid: int) -> list[int]:
    return _query(pid, lambda process: [thread.id for thread in process.threads()], [])


def wakeups(pid: int) -> int | None:
    """How often the main thread has gone to sleep. It changes only if that thread runs."""
    return _query(pid, lambda process: process.num_ctx_switches().voluntary, None)


def status_field(pid: int, field: str) -> str:
    """A field of /proc/PID/status that psutil does not offer, such as "Tgid" or "TracerPid"."""
    return proc_file(pid, "status").partition(f"\n{field}:")[2].partition("\n")[0].strip()


@cache
def boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""


def proc_file(pid: int, file: str) -> str:
    """A file under /proc/PID, for what psutil does not offer.

    That includes "maps": psutil reads "smaps", which walks the job's page tables under a lock.
    """
    with suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/{file}").read_bytes())
    return ""
