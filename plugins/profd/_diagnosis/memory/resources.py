"""What a job can run out of besides memory, and what is known about each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from profd.model._memory import CHILDREN, DESCRIPTORS, MAPPINGS, SHARED_MEMORY, THREADS, Usage
from profd.model._text import size
from profd.model._watching import Thread

_RUNNERS = ("/threading.py", "/concurrent/futures/thread.py")


class Resource(NamedTuple):
    noun: str
    least_gain: int
    """Less growth than this is a pool or a queue that fills."""
    classes: str
    """A pattern for the names of the classes whose objects hold some."""
    makers: tuple[str, ...]
    """The names by which code usually takes some."""
    errors: str
    """A pattern for the errors that prove it has run out."""
    hints: str
    """And one for those that it would explain, but which have other causes too."""
    advice: str


RESOURCES = {
    DESCRIPTORS: Resource(
        "file descriptors",
        16,
        r"shared tensor|FileIO|socket|mmap|Connection|FileID|Popen|Pool|SharedMemory|.*LoaderIter",
        (
            *("open", "mkstemp", "NamedTemporaryFile", "TemporaryFile", "File", "FileHandler"),
            *("SummaryWriter", "socket", "socketpair", "create_connection", "pipe", "Pipe", "dup"),
        ),
        r"Too many open files(?! in system)",
        r"received 0 items of ancdata|unable to open shared memory object",
        "Close each one when it is done with, as `with` does. A higher `ulimit -n` only buys time.",
    ),
    CHILDREN: Resource(
        "child processes",
        4,
        r"Popen|BaseProcess|Pool|ProcessPoolExecutor|.*LoaderIter",
        ("Popen", "fork", "posix_spawn", "Process", "Pool", "ProcessPoolExecutor", "DataLoader"),
        "",
        r"Resource temporarily unavailable|can't start new thread",
        "Make a pool or a loader once, or close it after use, and `wait` for or `join` each child.",
    ),
    THREADS: Resource(
        "threads",
        8,
        r"Thread|ThreadPool|ThreadPoolExecutor",
        ("Thread", "Timer", "ThreadPool", "ThreadPoolExecutor", "start_new_thread"),
        "",
        r"Resource temporarily unavailable|can't start new thread|[Tt]hread creation failed",
        "Let each thread end, or give the work to one pool that is made once.",
    ),
    SHARED_MEMORY: Resource(
        "shared memory",
        4 << 20,
        r"shared tensor|SharedMemory",
        ("share_memory_", "SharedMemory"),
        r"(shared memory|</torch_).*No space left|No space left.*/dev/shm",
        r"SIGBUS|Bus error|unable to write to file </torch_",
        "Free each segment after use, or give /dev/shm more room, as with docker's --shm-size.",
    ),
    MAPPINGS: Resource(
        "memory mappings",
        200,
        r"shared tensor|mmap|memmap",
        ("mmap", "memmap", "from_file"),
        "",
        r"Cannot allocate memory|allocate memory|MemoryError|can't start new thread",
        "Close each mapping after use, or copy out what is needed and drop it.",
    ),
}
_CLONE = "Keep a `.clone()` of what a loader's workers send, and not the tensor itself."


def amount(resource: str, value: float) -> str:
    if resource == SHARED_MEMORY:
        return size(value)
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def level(usage: Usage) -> str:
    """As in "286 of 500 (ulimit -n)"."""
    used = amount(usage.resource, usage.used[-1])
    if usage.limit is None:
        return used
    return f"{used} of {amount(usage.resource, usage.limit)} ({usage.limit_name})"


def advice(usage: Usage) -> str:
    return _CLONE if usage.kind.startswith("tensors") else RESOURCES[usage.resource].advice


def what_they_are(usage: Usage, threads: Sequence[Thread]) -> str:
    """A sentence, or nothing. The kernel does not know what a thread of Python's runs."""
    if usage.kind:
        return f"The new ones are mostly {usage.kind}."
    if usage.resource == THREADS:
        targets = Counter(filter(None, (_target(each) for each in threads if not each.training)))
        for target, count in targets.most_common(1):
            if count > max(targets.total() / 2, 2):
                return f"Most of them {target}."
    return ""


def _target(thread: Thread) -> str:
    """Of very many threads, the last have only their innermost frame, which is not the target."""
    if not thread.frames[1:]:
        return ""
    if frame := next((each for each in thread.frames if not each.file.endswith(_RUNNERS)), None):
        return f"run `{frame.function}` ({frame.file})"
    is_pool = thread.frames[-1].file.endswith(_RUNNERS[1])
    return "are idle workers of a ThreadPoolExecutor" if is_pool else "wait in `threading`"
