"""Lists the job's threads, each with the object that it waits on and the threads that use that.

A lock does not know its holder, nor a queue its producer. But a thread that is to release or fill
one has it named in the code that it is running.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from time import monotonic
from types import FrameType
from typing import Any

from profd.agent._process import guard, stacks, threads
from profd.agent._waits import failures, uses

_WAITING_CODE = re.compile(
    r"/(threading|queue|subprocess|selectors|concurrent/futures/_base|multiprocessing/\w+)\.py$"
)
_ENTRY = re.compile(r"run|_bootstrap\w*|worker|_feed|_handle_\w+|_run_finalizers")
"""The functions of those modules that run a thread's whole work."""
_WITH_C_METHODS = ("_queue", "multiprocessing.synchronize")
_PLUMBING = re.compile(r"/torch/utils/data/|/multiprocessing/(queues|pool)\.py$")
_OWNER = re.compile(r"owner=([0-9]+)")
_DEPTH, _MAX_TEXT = 30, 200
_STILL_S, _BUDGET_S = 0.01, 0.3


def thread_list(training: int) -> dict[str, Any]:
    """A `ThreadList` message."""
    listed = stacks.threads(training)
    before = {ident: threads.cpu_time_ns(each["tid"]) for ident, each in listed.items()}
    threads.sleep(_STILL_S)
    calls = {str(each["tid"]): _system_call(each["tid"]) for each in listed.values()}
    reading = _Reading(listed)
    for ident, thread in listed.items():
        if threads.cpu_time_ns(thread["tid"]) - before[ident] < _STILL_S * 1e9 / 10:
            guard.attempt(partial(reading.add_wait, ident))
        if thread["training"] and "wait" not in thread:
            break  # the job may only be slow, so leave its variables and its GIL alone
    gone = [*reading.at_fork.values(), *(each.thread for each in reading.failures)]
    return {"threads": list(listed.values()), "gone": gone, "system_calls": calls}


class _Reading:
    def __init__(self, listed: dict[int, dict[str, Any]]) -> None:
        self.failures = [each for kept in failures.recent.values() for each in list(kept)]
        self.at_fork: dict[int, dict[str, Any]] = {}
        """The parent's threads that had taken one of the locks which are waited for."""
        self._listed = listed
        self._deadline = monotonic() + _BUDGET_S
        self._reach: dict[int, set[int]] = {}

    def add_wait(self, ident: int) -> None:
        frames = stacks.frames_of(ident)
        wait = self._wait_of(ident, frames) if frames and monotonic() < self._deadline else None
        if wait and monotonic() < self._deadline:  # otherwise some of its users may be missing
            self._listed[ident]["wait"] = wait

    def _wait_of(self, ident: int, frames: list[FrameType]) -> dict[str, Any] | None:
        """A `Wait` message."""
        if frames[0].f_code.co_name == "_shutdown":
            return {"threads": _joined_at_exit(ident)}
        waiting = list(takewhile(_only_waits, frames))
        selves = [each for each in map(uses.self_of, waiting) if each is not None]
        for field, attribute in (("pids", "pid"), ("threads", "_native_id")):
            numbers = (uses.attribute(each, attribute) for each in selves)
            if joined := next((each for each in numbers if type(each) is int), None):
                return {field: [joined]}
        # Any other lock in those modules is one that a condition sleeps on.
        may_lock = not waiting or frames[0].f_code.co_name == "__enter__"
        on_line = self._on_line(frames[0]) if may_lock or not selves else []
        lock = next((value for _, value in on_line if may_lock and _is_locked(value)), None)
        # The job has called the outermost of these methods, as `Queue.get` above `Condition.wait`.
        in_c = (value for _, value in on_line if value is lock or _waits_in_c(value))
        if (awaited := selves[-1] if selves else next(in_c, None)) is None:
            return None
        caller = frames[min(len(waiting), len(frames) - 1)]
        if _PLUMBING.search(caller.f_code.co_filename):  # each idle worker would search in vain
            return {"type": "multiprocessing.Queue"}
        name = next((path for path, value in self._on_line(caller) if value is awaited), "")
        name = name[:_MAX_TEXT]
        if lock is not None:
            return {
                "type": "lock",
                "name": name,
                "threads": self._holders(ident, name, awaited, lock),
            }
        is_shared = str(_module_of(awaited)).startswith("multiprocessing.")
        kind = "multiprocessing." * is_shared + type(awaited).__name__[:_MAX_TEXT]
        users = (
            each
            for each in self._listed
            if each != ident and id(awaited) in self._ids_in_reach(each)
        )
        return {"type": kind, "name": name, "threads": [*self._tids(users), *self._failed(awaited)]}

    def _on_line(self, frame: FrameType) -> list[tuple[str, Any]]:
        here = [use for use in uses.uses_in(frame.f_code) if use.line == frame.f_lineno]
        return list(uses.objects_of(frame, here))

    def _frames(self, ident: int) -> Iterator[FrameType]:
        return takewhile(lambda _: monotonic() < self._deadline, stacks.frames_of(ident)[:_DEPTH])

    def _ids_in_reach(self, ident: int) -> set[int]:
        if ident not in self._reach:
            self._reach[ident] = set().union(*map(uses.ids_in_reach, self._frames(ident)))
        return self._reach[ident]

    def _holds(self, ident: int, lock: Any) -> bool:
        for frame in self._frames(ident):
            held = [
                u for u in uses.uses_in(frame.f_code) if u.line < frame.f_lineno <= u.holds_until
            ]
            if any(value is lock for _, value in uses.objects_of(frame, held)):
                return True
        return False

    def _holders(self, ident: int, name: str, awaited: Any, lock: Any) -> list[int]:
        """A thread may wait for itself. In a forked child, the holder may have stayed behind."""
        owner = int(found[1]) if (found := _OWNER.search(repr(lock))) else None
        takers = [each for each in self._listed if self._holds(each, awaited)]
        takers = [each for each in takers if owner in (None, each)]
        # The owner's ident counts last, as a child's new thread may have that of its parent's.
        return (
            self._tids(each for each in takers if each != ident)
            or self._tids(takers)
            or list(self._holders_at_fork(name, owner))
            or self._tids(each for each in self._listed if each == owner)
            or self._failed(awaited)
        )

    def _holders_at_fork(self, name: str, owner: int | None) -> Iterator[int]:
        """Their variables are gone, so a lock with no owner goes by its name."""
        last_name = name.rpartition(".")[2]
        for ident, (tid, thread, positions) in stacks.parents_threads.items():
            taken = (
                use.names
                for code, line in positions[:_DEPTH]
                for use in uses.uses_in(code)
                if use.line <= (line or 0) <= use.holds_until
            )
            if ident == owner if owner else any(last_name in names for names in taken):
                frames = stacks.frames(stacks.to_stack(positions))
                self.at_fork[ident] = {"tid": tid, "name": thread[:_MAX_TEXT], "frames": frames}
                yield tid

    def _tids(self, idents: Iterable[int]) -> list[int]:
        return [self._listed[ident]["tid"] for ident in idents]

    def _failed(self, awaited: Any) -> list[int]:
        return [each.thread["tid"] for each in self.failures if each.reached(awaited)]


def _joined_at_exit(main: int) -> list[int]:
    active = dict(sys.modules["threading"]._active)
    return [t.native_id for ident, t in active.items() if ident != main and not t._daemonic]


def _only_waits(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(_WAITING_CODE.search(code.co_filename)) and not _ENTRY.fullmatch(code.co_name)


def _module_of(value: object) -> object:
    """Past any property of a metaclass."""
    return type.__dict__["__module__"].__get__(type(value))


def _is_locked(value: object) -> bool:
    return _module_of(value) == "_thread" and repr(value).startswith("<locked ")


def _waits_in_c(value: object) -> bool:
    return _module_of(value) in _WITH_C_METHODS


def _system_call(tid: int) -> str:
    """Another process would need ptrace rights to read this."""
    with suppress(OSError), open(f"/proc/self/task/{tid}/syscall") as file:
        return file.read(_MAX_TEXT)
    return ""
