"""How much memory and CPU this process can get: from its machine, its cgroups and its limits."""

from __future__ import annotations

import errno
import os
import re
import resource
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

Cgroup = tuple[str, bool]
"""Its folder, and whether it is of version 2."""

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


def free_bytes(proc: str = "/proc") -> int:
    """The memory available on the machine or in the tightest cgroup, whichever is less."""
    free = [fields(f"{proc}/meminfo").get("MemAvailable:", 1 << 20) * 1024]
    for folder, unified in cgroup_folders("memory", proc):
        files = ("max", "current", "") if unified else _MEMORY_FILES_V1
        limit, used = (read(f"{folder}/memory.{name}").strip() for name in files[:2])
        if limit.isdecimal() and used.isdecimal():
            stat = fields(f"{folder}/memory.stat")  # the kernel can drop the page cache
            cache = sum(stat.get(files[2] + key, 0) for key in ("inactive_file", "active_file"))
            free.append(int(limit) - int(used) + cache)
    return max(min(free), 0)


def cpu_quota(proc: str = "/proc") -> tuple[float, str] | None:
    """The tightest quota in cores, and the file that counts its throttling."""
    quotas = []
    for folder, unified in cgroup_folders("cpu", proc):
        names = ("max",) if unified else ("cfs_quota_us", "cfs_period_us")
        words = " ".join(read(f"{folder}/cpu.{name}") for name in names).split()
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append((int(words[0]) / int(words[1]), f"{folder}/cpu.stat"))
    return min(quotas, default=None)


def cgroup_folders(controller: str, proc: str, process: int | str = "self") -> list[Cgroup]:
    """A process's cgroup, after those of its ancestors that can be seen from here.

    It is empty if no mount here has that cgroup, as when the process is in another container.
    """
    found: list[Cgroup] = []
    for line in read(f"{proc}/{process}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            folders = _locate(proc, process, controllers, path)
            found += [(folder, not controllers) for folder in folders]
    return found


@lru_cache(maxsize=8)  # a host may have thousands of mounts, and a capture asks four times a second
def _locate(proc: str, process: int | str, controllers: str, path: str) -> tuple[str, ...]:
    mounts = {}
    for line in read(f"{proc}/self/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        is_unified = not controllers and system[:1] == ["cgroup2"]
        options = system[-1].split(",") if system[:1] == ["cgroup"] else ()
        if is_unified or controllers.partition(",")[0] in options:
            mounts[_unescaped(mount[4])] = _unescaped(mount[3])  # it hides any earlier one
    pid = os.getpid() if process == "self" else int(process)
    chains = (_chain(folder, root, path, pid) for folder, root in mounts.items())
    # Its own container's limit is a safer guess for the agent than none.
    return max(chains, key=len, default=()) or (tuple(mounts)[:1] if process == "self" else ())


def _chain(mount: str, root: str, path: str, pid: int) -> tuple[str, ...]:
    """The folders from a mount of the cgroup `root` down to the cgroup `path`.

    The kernel gives both from the reader's cgroup namespace, with `..` for each level above it.
    So a mount of the host's tree lacks the names between its root and where the two paths part.
    """
    top, names = ([name for name in each.split("/") if name] for each in (root, path))
    if names[: len(top)] == top and ".." not in names[len(top) :]:
        routes = [names[len(top) :]]
    elif set(top) == {".."} and (unnamed := len(top) - names.count("..")) > 0:
        routes = [[]]
        for _ in range(unnamed):
            routes = [[*route, name] for route in routes for name in _subfolders(mount, route)]
        routes = [[*route, *names[names.count("..") :]] for route in routes]
        lists = ((route, os.path.join(mount, *route, "cgroup.procs")) for route in routes)
        routes = [route for route, file in lists if str(pid) in read(file).split()]
    else:
        return ()
    for route in routes[:1]:
        return tuple(os.path.join(mount, *route[:depth]) for depth in range(len(route) + 1))
    return ()


def _subfolders(mount: str, route: list[str]) -> list[str]:
    try:
        with os.scandir(os.path.join(mount, *route)) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
    except (FileNotFoundError, PermissionError):
        return []


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), text)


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
