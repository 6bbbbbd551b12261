"""What a job can run out of besides memory, and what is known about each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from profd.model._memory import CHILDREN, DESCRIPTORS, MAPPINGS, SHARED_MEMORY, THREADS, Usage
from profd.model._text import size
from profd.model._watching import Thread

_RUNNERS = ("/threading.py", "/concurrent/futures/thread.py")
_NEVER = "(?!)"
_NO_TASK = r"Resource temporarily unavailable|can't start new thread"
NEAR_LIMIT = 0.9


class Resource(NamedTuple):
    noun: str
    least_gain: int
    """Less growth than this is a pool or a queue that fills."""
    classes: str
    """A pattern for the names of the classes whose objects hold some."""
    makers: dict[str, str]
    """The names by which code usually takes some, by a pattern for their `Usage.kind`."""
    advice: str
    sure_errors: str = _NEVER
    """Patterns for the errors that prove it has run out, that suggest it, and that only fit it."""
    likely_errors: str = _NEVER
    possible_errors: str = _NEVER


RESOURCES = {
    DESCRIPTORS: Resource(
        noun="file descriptors",
        least_gain=16,
        classes=r"shared tensor|FileIO|socket|mmap|Connection|FileID|Popen|Pool|.*LoaderIter",
        makers={
            "files|$": "open mkstemp NamedTemporaryFile TemporaryFile File FileHandler dup memmap",
            "files.*tfevents": "SummaryWriter",
            "sockets|$": "socket socketpair create_connection accept",
            "pipes|$": "pipe Pipe Popen Pool Process DataLoader",
        },
        advice="Close each one after use, as `with` does. A higher `ulimit -n` only buys time.",
        sure_errors=r"Too many open files(?! in system)",
        likely_errors=r"received 0 items of ancdata|unable to open shared memory object",
    ),
    CHILDREN: Resource(
        noun="child processes",
        least_gain=4,
        classes=r"Popen|BaseProcess|Pool|ProcessPoolExecutor|.*LoaderIter",
        makers={
            "$|forks|.*(python|pt_data_worker)": "Process Pool ProcessPoolExecutor DataLoader fork",
            "(?!forks)": "Popen posix_spawn",
        },
        advice="Make a pool or a loader once, or close it after use, and wait for each child.",
        possible_errors=_NO_TASK,
    ),
    THREADS: Resource(
        noun="threads",
        least_gain=8,
        classes=r"Thread|ThreadPool|ThreadPoolExecutor",
        makers={"$|.*Thread": "Thread Timer ThreadPool ThreadPoolExecutor start_new_thread"},
        advice="Let each thread end, or give the work to one pool that is made once.",
        likely_errors=r"can't start new thread|[Tt]hread creation failed",
        possible_errors=_NO_TASK,
    ),
    SHARED_MEMORY: Resource(
        noun="shared memory",
        least_gain=4 << 20,
        classes=r"shared tensor|SharedMemory",
        makers={"tensors": "share_memory_", "files": "SharedMemory"},
        advice="Keep less there, or give /dev/shm more room, as with docker's --shm-size.",
        sure_errors=r"</torch_.*No space left|No space left.*/dev/shm",
        likely_errors=r"SIGBUS|Bus error|unable to write to file </torch_",
    ),
    MAPPINGS: Resource(
        noun="memory mappings",
        least_gain=200,
        classes=r"shared tensor|mmap|memmap",
        makers={"files": "mmap memmap from_file"},
        advice="Close each mapping after use, or copy out what is needed and drop it.",
        possible_errors=r"allocate memory|MemoryError|can't start new thread",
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


def makers(usage: Usage) -> list[str]:
    by_kind = RESOURCES[usage.resource].makers.items()
    return [name for kind, names in by_kind if re.match(kind, usage.kind) for name in names.split()]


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
