"""How much memory and CPU this process can get: from its machine, its cgroups and its limits."""

from __future__ import annotations

import errno
import os
import re
import resource
from collections.abc import Iterator, Mapping
from contextlib import suppress

_RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_MEMORY_FILES_V1 = ("limit_in_bytes", "usage_in_bytes", "total_")
# Address space goes faster than memory: vectors double, and glibc reserves heaps of 64 MB.
_ADDRESSES_PER_BYTE = 1.5
_RESERVED_BYTES = {resource.RLIMIT_AS: 70 << 20, resource.RLIMIT_DATA: 4 << 20}
_THREAD_BYTES = {resource.RLIMIT_AS: 74 << 20, resource.RLIMIT_DATA: 9 << 20}
"""A new thread's stack and first heap."""


def headroom(new_threads: int = 0) -> int | None:
    """This process's share of the tightest limit. None if the figures cannot be read just now."""
    try:
        return min([free_bytes() // ranks_on_host(os.environ), *_below_rlimits(new_threads)])
    except OSError:
        return None


def room() -> int | None:
    """How much more this process can take, with no margin for the agent."""
    try:
        return min([free_bytes() // ranks_on_host(os.environ), *_left_of_rlimits().values()])
    except OSError:
        return None


def never_overcommits() -> bool:
    return read("/proc/sys/vm/overcommit_memory").strip() == "2"


def peak_resident_bytes() -> int:
    """`getrusage` is the last resort: after an exec, it still counts the launcher's peak."""
    with suppress(OSError):
        if found := re.search(r"^VmHWM:\s*([0-9]+)", read("/proc/self/status"), re.MULTILINE):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def ranks_on_host(env: Mapping[str, str]) -> int:
    """Slurm lists every node's count, as in `8(x3),4`, and the largest is the safe one."""
    counts = (re.findall(r"(?:^|,)([0-9]{1,6})", env.get(name, "")) for name in _RANKS_ON_HOST)
    return max([1, *(int(count) for found in counts for count in found)])


def _below_rlimits(new_threads: int) -> list[int]:
    return [
        max(
            int(
                (left - _RESERVED_BYTES[kind] - new_threads * _THREAD_BYTES[kind])
                / _ADDRESSES_PER_BYTE
            ),
            0,
        )
        for kind, left in _left_of_rlimits().items()
    ]


def _left_of_rlimits() -> dict[int, int]:
    """What `ulimit -v` and `ulimit -d` leave."""
    limits = {kind: resource.getrlimit(kind)[0] for kind in _RESERVED_BYTES}
    limits = {kind: limit for kind, limit in limits.items() if limit != resource.RLIM_INFINITY}
    pages = read("/proc/self/statm").split() if limits else []
    if not pages:
        return {}
    used = {resource.RLIMIT_AS: int(pages[0]), resource.RLIMIT_DATA: int(pages[5])}
    return {kind: max(limits[kind] - used[kind] * resource.getpagesize(), 0) for kind in limits}


def free_bytes(proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> int:
    """The memory available on the machine or in the tightest cgroup, whichever is less."""
    free = [fields(f"{proc}/meminfo").get("MemAvailable:", 1 << 20) * 1024]
    for folder, unified in cgroup_folders("memory", proc, cgroups):
        files = ("max", "current", "") if unified else _MEMORY_FILES_V1
        limit, used = (read(f"{folder}/memory.{name}").strip() for name in files[:2])
        if limit.isdecimal() and used.isdecimal():
            stat = fields(f"{folder}/memory.stat")  # the kernel can drop the page cache
            cache = sum(stat.get(files[2] + key, 0) for key in ("inactive_file", "active_file"))
            free.append(int(limit) - int(used) + cache)
    return max(min(free), 0)


def cpu_quota(proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> tuple[float, str] | None:
    """The tightest quota in cores, and the file that counts its throttling."""
    quotas = []
    for folder, unified in cgroup_folders("cpu", proc, cgroups):
        names = ("max",) if unified else ("cfs_quota_us", "cfs_period_us")
        words = " ".join(read(f"{folder}/cpu.{name}") for name in names).split()
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append((int(words[0]) / int(words[1]), f"{folder}/cpu.stat"))
    return min(quotas, default=None)


def cgroup_folders(
    controller: str, proc: str, cgroups: str, process: int | str = "self"
) -> Iterator[tuple[str, bool]]:
    """The folders of a process's cgroup, after its ancestors', and whether each is of version 2."""
    for line in read(f"{proc}/{process}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            root = f"{cgroups}/{controller}" if controllers else cgroups
            parts = path.rstrip("/").split("/")
            for depth in range(1, len(parts) + 1):
                yield root + "/".join(parts[:depth]), not controllers


def fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def read(path: str) -> str:
    """Raises if the job is out of descriptors, which must not look like having no limit."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return ""
