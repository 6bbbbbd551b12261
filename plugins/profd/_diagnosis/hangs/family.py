"""Adds what /proc says to the stacks of a process that takes no steps, and of its descendants.

The daemon and a client share it. All of it blocks.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from profd import host
from profd.host import threads
from profd.model import Death, Process, ProcessStacks, Role, Thread
from profd.model._postmortems import WORKER
from profd.model._secrets import mask
from profd.model._watching import Wait

MAX_CHILDREN = 128
LOOK_S = 0.1
_BUSY_SHARE = 0.1
_RETRIES, _RETRY_S = 3, 0.007
_MAX_TEXT = 300

SystemCalls = Mapping[int, Mapping[int, str]]
"""By pid and thread id, what agents have read of their own threads."""


def descendants(pid: int) -> list[Process]:
    """Parents come before their children."""
    children, found = host.children_by_parent(pid), [Process(pid=pid)]
    for parent in found:
        for child in children.pop(parent.pid, ())[: MAX_CHILDREN + 1 - len(found)]:
            role = Role.WORKER if host.name(child) == "pt_data_worker" else Role.PROCESS
            command = mask(host.command(child))[:_MAX_TEXT]
            found.append(Process(pid=child, parent=parent.pid, role=role, command=command))
    return found[1:]


def failed_children(parent: int) -> list[Death]:
    """Those whose parent has yet to notice. They may have died before any agent was heard."""
    return [
        Death(
            pid=pid,
            ancestors=(parent,),
            signal=os.WTERMSIG(status) or None,
            exit_status=None if os.WIFSIGNALED(status) else os.WEXITSTATUS(status),
        )
        for pid, status in host.unreaped(parent).items()
        if status
    ]


def dead_child(death: Death) -> ProcessStacks:
    role = Role.WORKER if death.role == WORKER else Role.PROCESS
    process = Process(pid=death.pid, parent=death.ancestors[0], role=role, command=death.command)
    return ProcessStacks(process=process, ending=death)


class Look:
    """Tells the threads that work from those that wait, by the CPU time that they use meanwhile."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._before = {pid: (time.monotonic(), threads.cpu_times(pid)) for pid in pids}

    def complete(self, stacks: ProcessStacks, calls: SystemCalls) -> ProcessStacks:
        """A process that was not read gets its main thread, with no frames."""
        began = max(at for at, _ in self._before.values())
        time.sleep(max(began + LOOK_S - time.monotonic(), 0))
        children = tuple(self._complete(child, calls) for child in stacks.children)
        return replace(self._complete(stacks, calls), children=children)

    def _complete(self, stacks: ProcessStacks, calls: SystemCalls) -> ProcessStacks:
        pid = stacks.process.pid
        if pid not in self._before or not host.is_alive(pid):
            return stacks
        (began, before), after = self._before[pid], threads.cpu_times(pid)
        elapsed_ns = (time.monotonic() - began) * 1e9
        used = {tid: (ns - before.get(tid, ns)) / elapsed_ns for tid, ns in after.items()}
        is_contained = threads.inner_id(pid) != pid
        outer = {threads.inner_id(tid): tid for tid in used} if is_contained else {}
        pids = {threads.inner_id(each): each for each in self._before} if is_contained else {}

        def completed(thread: Thread) -> Thread:
            if (tid := outer.get(thread.tid, thread.tid)) not in used:
                return thread
            call, wait = calls.get(pid, {}).get(thread.tid, ""), thread.wait
            seen = threads.activity(pid, tid, call, self._before)
            # One that runs Python waits for the GIL while its agent looks.
            if used[tid] > _BUSY_SHARE and seen.state in (threads.RUNNING, threads.SLEEPING):
                return replace(thread, state=threads.RUNNING, wait=None)
            # One that polls may have been caught awake, or on its way back to the GIL.
            for _ in range(_RETRIES if used[tid] and thread.training and not wait else 0):
                if seen.state == threads.RUNNING or "futex" in seen.call:
                    time.sleep(_RETRY_S)
                    seen = threads.activity(pid, tid, "", self._before)
            named = tuple(pids.get(each, each) for each in wait.pids) if wait else ()
            if named or seen.pids:
                wait = replace(wait or Wait(), pids=named or seen.pids)
            file = mask(seen.file)[-_MAX_TEXT:]
            return replace(thread, wait=wait, state=seen.state, system_call=seen.call, file=file)

        known = stacks.threads or (Thread(tid=pid, training=True),)
        return replace(stacks, threads=tuple(map(completed, known)), busy_cores=sum(used.values()))
