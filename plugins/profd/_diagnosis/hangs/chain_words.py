"""Words a chain of waits: a sentence for each link, and then what is at its end."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from profd._diagnosis import libraries, places
from profd._diagnosis.deaths.order import describe_end, one_line
from profd._diagnosis.frames import line_label
from profd._diagnosis.hangs.waits import Chain, Kind, Node
from profd.agent._shared.protocol import FEEDER, TASK, THREAD
from profd.model import Role

_NATIVE_SHOWN, _MAX_COMMAND = 3, 80
_USE_SPAWN = "Start children with spawn or forkserver, or before the parent uses"


def describe(chain: Chain, subject: str = "") -> str:
    """`subject` stands for a thread that waits for no other, whose line has been told."""
    nodes = chain.nodes
    if not chain.has_wait:
        state = _state(nodes[0])
        said = [f"{subject or _name(nodes[0])} {state}."] if state else []
    else:
        said = [
            f"{_again(chain, at)} {_waits(node, awaited)}."
            for at, (node, awaited) in enumerate(pairwise(nodes))
        ]
        said += _cycle(chain) if chain.is_cycle else _end(nodes[-1], _again(chain, len(nodes) - 1))
        if chain.rivals and not (chain.is_cycle or nodes[-1].is_idle):
            said.append(f"The wait could also be for {chain.rivals} more, in other places.")
    said += _about_native_code(nodes[-1])
    if any(libraries.shows(node.calls, libraries.JOINS_QUEUE) for node in nodes):
        said.append("A queue's join() returns only after a task_done() for every item.")
    died = [thread for thread in nodes[-1].owner.gone if thread.failed_as == THREAD]
    if died and not (nodes[-1].is_gone or chain.is_cycle):  # it may poll for that thread's work
        last = Node(nodes[-1].owner, died[-1], is_gone=True)
        said += _gone(last, f"Before that, its {_name(last, last)}")
    return " ".join(text[:1].upper() + text[1:] for text in said)


def _waits(node: Node, awaited: Node | None = None) -> str:
    """To follow the thread's name."""
    whom = "" if awaited is None else "itself" if awaited is node else _name(awaited, node)
    name = f" `{node.wait.name}`" if node.wait.name else ""
    is_own = bool(places.own_frames(node.stack))
    waits = f"waits at {node.place}" if node.place and (is_own or not node.is_exiting) else "waits"
    if node.is_exiting:
        waits = f"has ended its program, and cannot exit while it {waits}"
    match node.kind:
        case Kind.LOCK:
            verb = "was" if awaited and awaited.is_gone else "is"
            return f"{waits} for the lock{name}" + f", which {verb} held by {whom}" * bool(whom)
        case Kind.OBJECT | Kind.SHARED:
            what = f"the {node.wait.type}{name}" if node.wait.type else "a queue or the like"
            if is_own and node.calls:
                what += f" in {node.calls[0].function.rpartition('.')[2]}()"
            is_sure = awaited and awaited.thread.tid in node.wait.threads
            return f"{waits} on {what}" + f", {'probably ' * (not is_sure)}for {whom}" * bool(whom)
        case Kind.FILE:
            whom = whom or ", ".join(f"pid {pid}" for pid in node.wait.pids[:3])
            if not node.thread.file.startswith("pipe:"):
                return f"{waits} to lock {node.thread.file}, whose lock is held by {whom}"
            action = "write to a full" if node.is_writing else "read from a"
            return f"{waits} to {action} pipe, whose other end is open in {whom}"
        case Kind.BATCH | Kind.POOL:
            what = "a batch" if node.kind is Kind.BATCH else "a pool's result"
            return f"{waits} for {what}" + f" from {whom}" * bool(whom)
    whom = whom or ("a child process" if node.kind is Kind.PROCESS else "a thread")
    why = ", which is no daemon thread" if node.kind is Kind.EXIT else " to end"
    return f"{waits} for {whom}{why}"


def _cycle(chain: Chain) -> Iterator[str]:
    cycle = chain.nodes[chain.nodes.index(chain.nodes[-1]) : -1]
    yield "They wait for each other in a cycle: a deadlock." if cycle[1:] else "That is a deadlock."
    if any(node.is_writing for node in cycle):
        yield "Read what the child sends before waiting for it to end."
    elif all(node.kind is Kind.POOL for node in cycle):
        yield "The pool's workers all wait for tasks that are queued behind them."


def _end(end: Node, who: str) -> Iterator[str]:
    if end.is_gone:
        yield from _gone(end, who)
    elif end.is_idle:
        yield f"{who} is idle, as are any others, so that work was lost or never given out."
    elif end.kind is Kind.NONE:
        parts = [f"is in {end.place}" * bool(end.place), _state(end)]
        yield f"{who} {', and '.join(filter(None, parts)) or 'could not be read'}."
    else:
        yield f"{who} {_waits(end)}."
        if end.kind is Kind.LOCK:
            fork = ", or was held when the process was forked" * end.is_forked
            yield f"No living thread is seen to hold it, so it was never released{fork}."
        elif end.kind is Kind.OBJECT and end.thread.wait:
            yield "No other thread is seen to use it."
        elif end.kind in (Kind.SHARED, Kind.POOL, Kind.BATCH) and end.thread.state:
            yield "No living child is there to end that wait."


def _gone(end: Node, who: str) -> Iterator[str]:
    thread, place = end.thread, f", in {end.place}" * bool(end.place)
    if not end.owner.threads and (death := end.owner.ending):
        seen = f", and was last seen{place[1:]}" if death.where_age_s is not None else place
        yield f"{who} is dead: it {describe_end(death).rstrip('.')}{seen * bool(place)}."
    elif not thread.exception:
        yield f"That thread was{place[1:]} when the process was forked, and is not in the child."
        yield f"{_USE_SPAWN} that lock."
    else:
        error = f"{one_line(thread.exception).rstrip('.')}{place}"
        if thread.failed_as == FEEDER:
            yield f"{who} could not pickle what it was to send, and dropped it: {error}."
        elif thread.failed_as == TASK:
            yield f"That task failed with {error}. Only its future has the exception."
        else:
            yield f"{who} died of {error}."


def _about_native_code(end: Node) -> Iterator[str]:
    if end.owner.unread:
        what = "native frames" if end.stack else "stack"
        yield f"Its {what} could not be read. {end.owner.unread}"
    files = (frame.file.rpartition("/")[2] for frame in end.thread.native_frames)
    if end.is_forked and any(file.startswith(("libgomp", "libiomp", "libomp")) for file in files):
        yield "OpenMP's threads do not survive a fork."
        yield f"{_USE_SPAWN} several threads, or call torch.set_num_threads(1) in the child."


def _state(node: Node) -> str:
    """The kernel's word and the native frames, to follow the thread's name."""
    thread = node.thread
    call = f" in {thread.system_call}" * bool(thread.system_call)
    call += f" on {thread.file}" * bool(thread.file)
    text = thread.state and f"is {thread.state}"
    if thread.state == "uninterruptible":
        text = f"cannot be interrupted{call}, as with a disk, a network file system or a driver"
    elif thread.state == "sleeping" and "nanosleep" not in call:
        text = f"is blocked{call}"
    if text and node.calls and places.own_frames(node.stack):
        text += f", within {line_label(node.calls[-1])}"
    named = [frame for frame in thread.native_frames if not frame.function.startswith("0x")]
    labels = (f"{_plain(f.function)} ({f.file.rpartition('/')[2]})" for f in named)
    shown = list(dict.fromkeys(labels))[-_NATIVE_SHOWN:]
    if thread.native_frames and thread.native_frames[-1].file not in [f.file for f in named[-1:]]:
        shown.append(thread.native_frames[-1].file.rpartition("/")[2])
    return f"{text or 'is'}, in native code: {' > '.join(shown)}" if shown else text


def _plain(symbol: str) -> str:
    """Without its parameters, its template's, and any lambda inside it."""
    return re.split("[(<]", symbol.replace("(anonymous namespace)::", ""))[0] or symbol


def _name(node: Node, waiter: Node | None = None) -> str:
    process, thread = node.owner.process, node.thread
    if process.parent is None:
        owner = process.label
    elif process.role is Role.WORKER:
        owner = f"the loader's worker (pid {node.pid})"
    elif node.stack or node.is_gone or not process.command:
        owner = f"the child process (pid {node.pid})"
    else:
        owner = f"the child `{process.command[:_MAX_COMMAND]}` (pid {node.pid})"
    is_beside = waiter is not None and waiter.pid == node.pid
    if node.speaks_for_process and not is_beside:
        return owner
    name = f"{'a task on ' * (thread.failed_as == TASK)}thread {thread.name or thread.tid}"
    if node.is_gone and not thread.exception:
        return f"the parent's {name}"
    return name if is_beside else f"{name} of {owner}"


def _again(chain: Chain, at: int) -> str:
    """The name of one that the sentence before has named, unless it is the first."""
    node = chain.nodes[at]
    if not at:
        return _name(node)
    if node.pid == chain.nodes[at - 1].pid or not node.speaks_for_process:
        return "that thread"
    return "that worker" if node.owner.process.role is Role.WORKER else "that process"
