"""Reads from outside what no agent has told: Python stacks with py-spy, and native frames."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from profd import host
from profd._diagnosis.hangs import family
from profd._diagnosis.hangs.chain import follow, is_halted
from profd._diagnosis.hangs.frames import may_wait_for_ranks
from profd._diagnosis.hangs.waits import Kind, Node
from profd.agent._shared.paths import starts_agent_threads
from profd.client._diagnose.hang_diagnosis import FROM_PY_SPY, ProcessSnapshot
from profd.client._outside import pyspy
from profd.model import Denied, Frame, Process, ProcessStacks, ProfdError, Thread

_CHILDREN_AT_ONCE = 8
_IDLE_CORES = 0.05
_SURELY_HUNG_S = 10.0
_MAX_NATIVE_FRAMES = 40


def complete(stacks: ProcessStacks, snapshot: ProcessSnapshot, is_local: bool) -> ProcessStacks:
    """For a process that takes no steps. `snapshot` has its threads, whoever has read them."""
    pid = stacks.process.pid
    if not (is_local and snapshot.threads and is_halted(stacks.process)):
        return stacks
    if snapshot.source == FROM_PY_SPY and not stacks.children:
        living = (ProcessStacks(process=each) for each in family.descendants(pid))
        dead = map(family.dead_child, family.failed_children(pid))
        stacks = replace(stacks, children=(*living, *dead))
    unread = [each for each in stacks.children if _is_unread_python(each)]
    if unread or snapshot.source == FROM_PY_SPY:
        look = family.Look([pid, *(each.process.pid for each in stacks.children)])
        with ThreadPoolExecutor(_CHILDREN_AT_ONCE) as pool:
            read = list(pool.map(_with_threads, unread))
        own = replace(stacks, threads=snapshot.threads, children=tuple(read))
        own = look.complete(own, {})
        stacks = _with_owners(stacks, [*own.children, own][: len(read) + (not stacks.threads)])
    chain = follow(stacks)
    if chain and _is_stuck_in_native_code(end := chain.nodes[-1], stacks.process):
        return _with_owners(stacks, [_with_native_frames(end)])
    return stacks


def _with_owners(stacks: ProcessStacks, newer: list[ProcessStacks]) -> ProcessStacks:
    by_pid = {each.process.pid: each for each in newer}
    children = tuple(by_pid.get(each.process.pid, each) for each in stacks.children)
    return replace(by_pid.get(stacks.process.pid, stacks), children=children)


def _is_unread_python(child: ProcessStacks) -> bool:
    is_read = child.ending or any(thread.frames for thread in child.threads)
    return not is_read and (
        not child.threads or "python" in host.proc_file(child.process.pid, "maps")
    )


def _with_threads(child: ProcessStacks) -> ProcessStacks:
    try:
        threads, _ = read_threads(child.process.pid, prefer_gil_holder=child.process.stale)
    except Denied as error:
        return replace(child, unread=str(error))
    except ProfdError:  # it runs no Python, or has ended
        return child
    return replace(child, threads=threads)


def _is_stuck_in_native_code(end: Node, root: Process) -> bool:
    """Reading native frames stops the process, so it must be idle, or hung beyond doubt."""
    thread = end.thread
    if end.kind is not Kind.NONE or end.is_gone or may_wait_for_ranks(thread.frames):
        return False
    if thread.state == "sleeping":  # in any other call, the kernel has said all that matters
        return "futex" in thread.system_call and end.owner.busy_cores < _IDLE_CORES
    longest_s = max((root.longest_step_ms or 0) / 1e3 * 3, _SURELY_HUNG_S)
    return (
        thread.state == "running" and bool(thread.frames) and (root.since_step_s or 0) > longest_s
    )


def _with_native_frames(end: Node) -> ProcessStacks:
    owner = end.owner
    try:
        dumped = pyspy.dump(end.pid, native=True)
    except ProfdError as error:
        return replace(owner, unread=str(error))
    place = end.thread.frames[-1:]
    for each in dumped:
        is_there = [(f.file, f.line) for f in place] == [frame[1:] for frame in each.frames[-1:]]
        if is_there and (each.tid == end.thread.tid or each.name == end.thread.name):
            thread = replace(end.thread, native_frames=_frames(each.native[-_MAX_NATIVE_FRAMES:]))
            return replace(
                owner, threads=tuple(thread if t is end.thread else t for t in owner.threads)
            )
    return owner


def _frames(stack: tuple[tuple[str, str, int], ...]) -> tuple[Frame, ...]:
    return tuple(Frame(function=f, file=at, line=max(line, 0)) for f, at, line in stack)


def read_threads(pid: int, prefer_gil_holder: bool) -> tuple[tuple[Thread, ...], bool]:
    """The job's threads, and whether one of them holds the GIL.

    The first is marked as the training thread. That is the GIL's holder if `prefer_gil_holder` is
    set and there is one, and otherwise the main thread.
    """
    dumped = [thread for thread in pyspy.dump(pid) if not _is_agent_thread(thread)]
    dumped.sort(key=lambda thread: not (prefer_gil_holder and thread.holds_gil))
    threads = [
        Thread(
            tid=thread.tid,
            name=thread.name,
            training=thread is dumped[0],
            frames=_frames(thread.frames),
        )
        for thread in dumped
    ]
    return tuple(threads), any(thread.holds_gil for thread in dumped)


def _is_agent_thread(thread: pyspy.Thread) -> bool:
    return not thread.frames or starts_agent_threads(thread.frames[0][1])
