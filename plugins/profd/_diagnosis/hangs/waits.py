"""The graph of waits below one rank: which threads and child processes each thread waits for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from profd._diagnosis import libraries, places
from profd._diagnosis.frames import Stack, line_label
from profd._diagnosis.hangs.frames import as_stack
from profd._diagnosis.libraries import matches, shows
from profd.agent._shared.protocol import FEEDER, THREAD
from profd.model import ProcessStacks, Role, Thread
from profd.model._watching import Wait

_WAITING_CODE = f"{libraries.WAITS_FOR_THREAD}|{libraries.WAITS_FOR_PROCESS}|{libraries.BETWEEN}"
_NOT_ON_PYTHON = ("running", "stopped", "uninterruptible")
"""The kernel's states in which a thread is in no wait of Python's."""


class Kind(Enum):
    NONE = auto()
    """It runs, or waits for something that profd cannot follow."""
    EXIT = auto()
    BATCH = auto()
    THREAD = auto()
    PROCESS = auto()
    POOL = auto()
    LOCK = auto()
    OBJECT = auto()
    """A queue, an event or the like."""
    SHARED = auto()
    """The same, between processes."""
    FILE = auto()
    """A pipe, or a file's lock."""


@dataclass(eq=False)
class Node:
    """A thread, or else a process that has died."""

    owner: ProcessStacks
    thread: Thread = field(default_factory=Thread)
    is_gone: bool = False

    def __post_init__(self) -> None:
        stack = as_stack(self.thread.frames)
        # A forked child still has its parent's frames.
        forks = [at for at, frame in enumerate(stack) if matches(frame, libraries.FORKS)]
        self.stack: Stack = (
            stack[forks[-1] + 1 :] if forks and forks[-1] + 1 < len(stack) else stack
        )
        own = places.own_frames(self.stack)
        self.calls = self.stack[own[-1] + 1 :] if own else self.stack
        """The library's frames below the job's own line."""
        self.wait = self.thread.wait or Wait()
        self.kind = Kind.NONE if self.is_gone else self._kind()

    @property
    def pid(self) -> int:
        return self.owner.process.pid

    @property
    def place(self) -> str:
        return line_label(site) if (site := places.site(self.stack)) else ""

    @property
    def speaks_for_process(self) -> bool:
        return self.thread.training or not self.owner.threads

    @property
    def is_forked(self) -> bool:
        return len(self.stack) < len(self.thread.frames)

    @property
    def is_exiting(self) -> bool:
        return shows(self.stack, libraries.ENDS_PROGRAM)

    @property
    def is_writing(self) -> bool:
        return "write" in self.thread.system_call

    @property
    def is_idle(self) -> bool:
        """Whether it is a library's worker that waits to be given work."""
        if places.own_frames(self.stack) or self.is_gone or self.thread.state in _NOT_ON_PYTHON:
            return False
        if not self.stack:
            return "resource_tracker" in self.owner.process.command
        serves = [at for at, f in enumerate(self.stack) if matches(f, libraries.SERVES_WORK)]
        if not serves or self.is_writing:
            return False
        if below := self.stack[serves[-1] + 1 :]:
            return _trailing(below, _WAITING_CODE) == len(below)
        return "futex" in self.thread.system_call  # it waits on a queue in C, and runs no task in C

    def _kind(self) -> Kind:
        last, wait = self.calls[-1:], self.wait
        if self.thread.state in _NOT_ON_PYTHON:
            return Kind.NONE
        if shows(last, libraries.SHUTS_DOWN):
            return Kind.EXIT
        if wait.type == "lock":
            return Kind.LOCK
        waiting = self.calls[len(self.calls) - _trailing(self.calls, _WAITING_CODE) :]
        above = self.calls[: len(self.calls) - len(waiting)]
        for frames, row, kind in (
            (above[-1:] if waiting else (), libraries.LOADER, Kind.BATCH),
            (waiting, libraries.AWAITS_POOL, Kind.POOL),
            (waiting, libraries.JOINS_THREAD, Kind.THREAD),
            (waiting, libraries.JOINS_PROCESS, Kind.PROCESS),
        ):
            if shows(frames, row):
                return kind
        if self.thread.system_call in ("wait4", "waitid"):
            return Kind.PROCESS
        if shows(waiting, libraries.BETWEEN) or wait.type.startswith("multiprocessing."):
            return Kind.FILE if self.is_writing and wait.pids else Kind.SHARED
        if wait.pids:
            return Kind.FILE
        is_python = shows(last, r"/(threading|queue)\.py:")
        return Kind.OBJECT if wait.type == "SimpleQueue" or is_python else Kind.NONE


def _trailing(stack: Stack, row: str) -> int:
    """How many of the innermost frames match, up to the function that runs the thread's work."""
    frames = reversed(stack)
    ends = (not matches(f, row) or matches(f, libraries.RUNS_THREAD) for f in frames)
    return next((count for count, is_end in enumerate(ends) if is_end), len(stack))


class Chain(NamedTuple):
    nodes: list[Node]
    """Each waits for the next. In a cycle, the last is also an earlier one."""
    rivals: int = 0
    """How many ends, in other places, would have fitted as well."""

    @property
    def is_cycle(self) -> bool:
        return self.nodes[-1] in self.nodes[:-1]

    @property
    def has_wait(self) -> bool:
        return self.nodes[0].kind is not Kind.NONE


class Family:
    """One process, with its descendants."""

    def __init__(self, root: ProcessStacks) -> None:
        self._nodes: dict[int, list[Node]] = {}
        """By pid."""
        for owner in (root, *root.children):
            own = [Node(owner, thread) for thread in owner.threads]
            if owner.ending and not own:
                own.append(Node(owner, Thread(frames=owner.ending.frames), is_gone=True))
            own += (Node(owner, thread, is_gone=True) for thread in owner.gone)
            self._nodes.setdefault(owner.process.pid, own)
        self._parents = {each.process.pid: each.process.parent for each in root.children}

    def leader(self, pid: int) -> Node | None:
        """The thread that speaks for a process: the one that trains, or else its main one."""
        own = [node for node in self._of(pid) if not node.is_gone or not node.owner.threads]
        ending = (node for node in own if shows(node.stack, libraries.SHUTS_DOWN))
        training = (node for node in own if node.thread.training)
        return next(training, None) or next(ending, None) or next(reversed(own), None)

    def awaited(self, node: Node) -> list[Node]:
        """Those that could end its wait. Without the agent's word, that is all of the kind."""
        others = [each for each in self._of(node.pid) if each is not node]
        named = [e for e in self._of(node.pid) if e.thread.tid in node.wait.threads]
        living = [each for each in others if not each.is_gone]
        below = self._leaders(pid for pid in self._parents if self._is_below(pid, node.pid))
        is_known = node.thread.wait is not None
        if node.kind in (Kind.EXIT, Kind.THREAD):
            return [each for each in named if not each.is_gone] or living
        if node.kind is Kind.LOCK:
            return named
        if node.kind is Kind.OBJECT:
            # Another consumer would not fill the queue. A thread that died may have been meant to.
            users = [each for each in named if not _waits_alike(each, node)]
            failed = self._failures([node], THREAD)
            return (users or failed) if is_known else [*failed, *living]
        if node.kind in (Kind.PROCESS, Kind.FILE):
            return self._leaders(node.wait.pids) if node.wait.pids else _children(below)
        if node.kind is Kind.BATCH:
            workers = [each for each in below if each.owner.process.role is Role.WORKER]
            pinning = [each for each in living if shows(each.stack, libraries.PINS_MEMORY)]
            return [*workers, *pinning, *self._failures([node, *workers], THREAD, FEEDER)]
        if node.kind is Kind.POOL:
            if running := [each for each in named if shows(each.stack, libraries.POOL_WORKER)]:
                return running
            pool = [
                each for each in (node, *living, *below) if shows(each.stack, libraries.POOL_WORKER)
            ]
            dead = [each for each in below if each.is_gone]
            return [*pool, *dead, *self._failures([node], THREAD, FEEDER)]
        if node.kind is Kind.SHARED:
            parent = self._leaders([self._parents.get(node.pid) or 0])
            siblings = self._leaders(p for p, up in self._parents.items() if p != node.pid)
            peers = _children(siblings if parent else below)
            peers = [each for each in (*named, *peers, *parent) if not _waits_alike(each, node)]
            return [*peers, *self._failures([node, *peers], FEEDER)]
        return []

    def _of(self, pid: int) -> list[Node]:
        return self._nodes.get(pid, [])

    def _leaders(self, pids: Iterable[int]) -> list[Node]:
        return [node for node in map(self.leader, pids) if node is not None]

    def _is_below(self, pid: int, ancestor: int) -> bool:
        above: int | None = pid
        return any((above := self._parents.get(above or 0)) == ancestor for _ in self._parents)

    def _failures(self, nodes: Iterable[Node], *kinds: str) -> list[Node]:
        pids = dict.fromkeys(node.pid for node in nodes)
        return [node for pid in pids for node in self._of(pid) if node.thread.failed_as in kinds]


def _children(nodes: list[Node]) -> list[Node]:
    """A loader's workers answer only to their loader."""
    return [node for node in nodes if node.owner.process.role is not Role.WORKER]


def _waits_alike(one: Node, other: Node) -> bool:
    """Whether both make the same call, as `get`, on the same kind of object."""
    calls = [node.calls[:1] and node.calls[0][:2] for node in (one, other)]
    names = [node.wait.name.rpartition(".")[2] for node in (one, other)]
    return one.kind is other.kind and calls[0] == calls[1] and names[0] == names[1]
