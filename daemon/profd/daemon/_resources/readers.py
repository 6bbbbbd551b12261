"""How much of each resource a process has, what limits that, and what it consists of.

A reader raises `OSError` for a process that has ended, or that the daemon may not read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from profd import host
from profd.agent._process import limits
from profd.daemon._resources.kernel import Kernel, Task, rlimits, room_for_stacks, task
from profd.model import _memory as names

_SHM = "/dev/shm"
_SAMPLED_CHILDREN = 8


class Reading(NamedTuple):
    used: int
    limit: int | None
    limit_name: str


class Item(NamedTuple):
    group: str
    """Items that are alike share it."""
    text: str
    """What all of that group are called, as in "files such as /data/7.h5"."""
    amount: int = 1


class Subject:
    """A process, with what does not change about it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    @cached_property
    def cgroups(self) -> list[str]:
        return [folder for folder, _ in limits.cgroup_folders("pids", "/proc", self.pid)]

    def task(self) -> Task:
        if (found := task(self.pid)) is None or found.is_zombie:
            raise ProcessLookupError
        return found


def _descriptors(process: Subject, kernel: Kernel) -> Reading:
    folder = f"/proc/{process.pid}/fd"
    used = os.stat(folder).st_size or len(os.listdir(folder))  # the size is from Linux 6.2 on
    return Reading(used, rlimits(process.pid).get("open files"), "ulimit -n")


def _each_descriptor(process: Subject, kernel: Kernel) -> Iterator[Item]:
    for number in os.listdir(folder := f"/proc/{process.pid}/fd"):
        with suppress(OSError):
            target = os.readlink(f"{folder}/{number}")
            if target.startswith("/"):
                yield _file(target)
            else:  # as in "socket:[123]" and "anon_inode:[eventfd]"
                kind = re.sub(r"^anon_inode:|:\[[0-9]+\]$|[][]", "", target)
                yield Item(kind, f"{kind}s" if kind in ("socket", "pipe") else f"of type {kind}")


def _threads(process: Subject, kernel: Kernel) -> Reading:
    own = process.task()
    rooms = (
        *kernel.room_for_tasks(process.pid, process.cgroups),
        *room_for_stacks(process.pid, own.addresses),
    )
    return _within(own.threads, rooms)


def _each_thread(process: Subject, kernel: Kernel) -> Iterator[Item]:
    """A thread that nobody has named has its process's name, which says nothing."""
    own = process.task().name
    for tid in os.listdir(folder := f"/proc/{process.pid}/task"):
        name = limits.read(f"{folder}/{tid}/comm").rstrip("\n")
        yield Item(re.sub("[0-9]+", "", name), "" if name == own else f"named like `{name}`")


def _children(process: Subject, kernel: Kernel) -> Reading:
    if not (children := kernel.children(process.pid)):
        return Reading(0, None, "")
    sampled = [each.threads for each in map(task, children[-_SAMPLED_CHILDREN:]) if each]
    threads_each = max(sum(sampled) / max(len(sampled), 1), 1)
    rooms = kernel.room_for_tasks(process.pid, process.cgroups)
    return _within(len(children), ((int(room / threads_each), name) for room, name in rooms))


def _each_child(process: Subject, kernel: Kernel) -> Iterator[Item]:
    own = host.command(process.pid)
    for pid in kernel.children(process.pid):
        if (child := task(pid)) is None:
            continue
        if child.is_zombie:
            text = f"zombies of `{child.name}`, which have ended and were never waited for"
        elif (command := host.command(pid)) == own:
            text = "forks of itself, as the workers of a pool or a loader are"
        else:
            text = f"commands such as `{command}`"
        yield Item(f"{child.is_zombie} {child.name}", text)


def _shared_memory(process: Subject, kernel: Kernel) -> Reading:
    """Of the whole file system, as this process sees it. That is what fills."""
    mounts = os.readlink(f"/proc/{process.pid}/ns/mnt")
    sizes = kernel.once(mounts, partial(_shm_of, process.pid))
    used = (sizes.f_blocks - sizes.f_bfree) * sizes.f_frsize
    return Reading(used, sizes.f_blocks * sizes.f_frsize or None, f"the size of {_SHM}")


def _shm_of(pid: int) -> os.statvfs_result:
    """The mount is the job's. Only a tmpfs is asked, as a FUSE one might never answer."""
    rows = (line.split() for line in limits.read(f"/proc/{pid}/mounts").splitlines())
    if [row[2] for row in rows if row[1:2] == [_SHM]][-1:] != ["tmpfs"]:
        raise FileNotFoundError
    return os.statvfs(f"/proc/{pid}/root{_SHM}")


def _each_segment(process: Subject, kernel: Kernel) -> Iterator[Item]:
    """Those that this process has mapped."""
    rows = (line.split(maxsplit=5) for line in _maps(process) if f" {_SHM}/" in line)
    for span, *_, path in {row[4]: row for row in rows}.values():  # by inode
        start, end = (int(address, 16) for address in span.split("-"))
        yield _file(path)._replace(amount=end - start)


def _mappings(process: Subject, kernel: Kernel) -> Reading:
    most = kernel.number("/proc/sys/vm/max_map_count")
    return Reading(len(_maps(process)), most, "vm.max_map_count")


def _each_mapping(process: Subject, kernel: Kernel) -> Iterator[Item]:
    for line in _maps(process):
        path = "".join(line.split(maxsplit=5)[5:])
        yield _file(path) if path.startswith("/") else Item("", "anonymous")


def _maps(process: Subject) -> list[str]:
    """Unlike smaps, it walks no page table, and the kernel lets go of its lock after every 4 KB."""
    if not (text := limits.read(f"/proc/{process.pid}/maps")):
        raise ProcessLookupError
    return text.split("\n")[:-1]


def _file(path: str) -> Item:
    if path.startswith(f"{_SHM}/torch_"):
        return Item("torch", "tensors in shared memory, as a loader's workers send them")
    path = path.removesuffix(" (deleted)")
    top = re.sub("[0-9]+", "", "/".join(path.split("/")[:-1][:3]))
    return Item(f"{top} {os.path.splitext(path)[1]}", f"files such as {path}")


def _within(used: int, rooms: Iterable[tuple[int, str]]) -> Reading:
    room, name = min(rooms, default=(0, ""))
    return Reading(used, used + max(room, 0) if name else None, name)


class Reader(NamedTuple):
    read: Callable[[Subject, Kernel], Reading]
    items: Callable[[Subject, Kernel], Iterable[Item]]
    interval_s: float = 0.5


READERS = {
    names.DESCRIPTORS: Reader(_descriptors, _each_descriptor),
    names.THREADS: Reader(_threads, _each_thread),
    names.CHILDREN: Reader(_children, _each_child),
    names.SHARED_MEMORY: Reader(_shared_memory, _each_segment),
    names.MAPPINGS: Reader(_mappings, _each_mapping, interval_s=2.0),
}
