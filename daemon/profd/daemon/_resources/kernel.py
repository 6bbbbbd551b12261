"""What the kernel says of the host's tasks and limits. Processes that are read together share it.

psutil has most of this, but it reads every process's files again for each one's children, and it
cannot give the limits of another user's process.
"""

from __future__ import annotations

import os
import re
import resource
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from profd.agent._process import limits

T = TypeVar("T")

_FAR_FROM_LIMIT = 10


class Task(NamedTuple):
    name: str
    is_zombie: bool
    parent: int
    threads: int
    addresses: int
    """In bytes."""


def task(pid: int | str) -> Task | None:
    head, _, tail = limits.read(f"/proc/{pid}/stat").rpartition(")")
    if len(words := tail.split()) < 21:
        return None
    name = head.partition("(")[2]
    return Task(name, words[0] == "Z", int(words[1]), int(words[17]), int(words[20]))


def rlimits(pid: int) -> dict[str, int]:
    """The soft ones that are set, by the kernel's names, such as "open files"."""
    rows = re.findall(r"^Max (.+?) +([0-9]+) ", limits.read(f"/proc/{pid}/limits"), re.MULTILINE)
    return {name: int(value) for name, value in rows}


class Kernel:
    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._known: dict[object, Any] = {}

    def begin_round(self) -> None:
        self._known.clear()

    def once(self, key: object, read: Callable[[], T]) -> T:
        """Reads at most once in a round."""
        if key not in self._known:
            self._known[key] = read()
        found: T = self._known[key]
        return found

    def number(self, path: str) -> int | None:
        text = self.once(path, partial(limits.read, path)).strip()
        return int(text) if text.isdecimal() else None

    def children(self, pid: int) -> list[int]:
        """Zombies too."""
        return self.once("children", self._by_parent).get(pid, [])

    def room_for_tasks(self, pid: int, cgroups: list[str]) -> Iterator[tuple[int, str]]:
        """How many more each limit allows, and its name. Threads and processes both count."""
        load = self.once("load", partial(limits.read, "/proc/loadavg"))
        on_host = int(load.split()[3].partition("/")[2])
        for name in ("threads-max", "pid_max"):
            if most := self.number(f"/proc/sys/kernel/{name}"):
                yield most - on_host, f"kernel.{name}"
        for folder in cgroups:
            if most := self.number(f"{folder}/pids.max"):
                yield most - (self.number(f"{folder}/pids.current") or 0), "its cgroup's pids.max"
        user = os.stat(f"/proc/{pid}").st_uid
        if user and (most := rlimits(pid).get("processes")):  # it does not bind root
            is_far = most > _FAR_FROM_LIMIT * on_host
            yield most - (on_host if is_far else self.once("users", _by_user)[user]), "ulimit -u"

    def _by_parent(self) -> dict[int, list[int]]:
        """A process is read when it is new, and again only once its parent has ended."""
        pids, known = set(_pids()), self._parents
        self._parents = {pid: known[pid] for pid in pids if known.get(pid) in pids}
        for pid in pids - self._parents.keys():
            if found := task(pid):
                self._parents[pid] = found.parent
        children = defaultdict(list)
        for pid, parent in self._parents.items():
            children[parent].append(pid)
        return children


def room_for_stacks(pid: int, addresses: int) -> Iterator[tuple[int, str]]:
    """Each thread reserves the addresses of its whole stack. glibc's default is `ulimit -s`."""
    if most := (own := rlimits(pid)).get("address space"):
        stack = max(own.get("stack size", 2 << 20), resource.getpagesize())
        yield (most - addresses) // stack, "ulimit -v, for their stacks"


def _pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdecimal())


def _by_user() -> dict[int, int]:
    """A process's folder of tasks has two links, and one more for each thread."""
    tasks: dict[int, int] = defaultdict(int)
    for pid in _pids():
        with suppress(OSError):
            folder = os.stat(f"/proc/{pid}/task")
            tasks[folder.st_uid] += folder.st_nlink - 2
    return tasks
