"""Tells what an asyncio or uvloop event loop is doing. It only reads, and imports neither."""

from __future__ import annotations

import gc
import sys
from _weakref import ref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from profd.agent._process import stacks
from profd.agent._shared.installed import marked

Frames = Sequence[tuple[str, str, int]]

BLOCKED_S = 0.1
"""A callback blocks its loop from this length on. asyncio's debug mode has the same limit."""

_PYTHON_LOOP = "/asyncio/base_events.py"
_HANDLE = "/asyncio/events.py"
_RUNNERS = ("/asyncio/runners.py", "/uvloop/__init__.py")


def callback_start(stack: Frames) -> int | None:
    """Where the running callback's frames begin, or None if the stack shows no event loop.

    It is the stack's length while the loop waits, or is between two callbacks.
    """
    start = None
    for at, (function, file, _) in enumerate(stack):
        name = function.rpartition(".")[2]
        if file.endswith(_PYTHON_LOOP) and name in ("run_until_complete", "run_forever"):
            start = len(stack)
        elif (file.endswith(_HANDLE) and name == "_run") or (
            file.endswith(_RUNNERS) and name == "run"  # a loop in C adds no frame of its own
        ):
            start = at + 1
    return start


def is_interactive(callback: Frames) -> bool:
    """Whether a callback runs top-level code, as a notebook does with each cell, by design."""
    for function, file, _ in callback:
        if "importlib" in file or function == "<module>":
            return function == "<module>"
    return False


def running_tasks() -> list[tuple[Any, tuple[str, str]]]:
    """Each loop that is inside a task, with the function and the file of the task's coroutine.

    From Python 3.14 on, asyncio no longer keeps this where another thread can read it.
    """
    found = []
    tasks = getattr(sys.modules.get("asyncio.tasks"), "_current_tasks", {})
    for loop, task in dict(tasks).items():
        with suppress(AttributeError):
            code = task._coro.cr_code  # before 3.12.5, `get_coro` crashes on an ended eager task
            found.append((loop, (stacks.function_name(code), marked(code.co_filename))))
    return found


def loop_on(thread: int) -> Any:
    """From the frame that runs it, or None. Before 3.13, reading its variables would copy them."""
    if sys.version_info < (3, 13):
        return None
    for code in stacks.codes_of(thread):
        is_loop = code.co_filename.endswith(_PYTHON_LOOP) and code.co_name == "run_forever"
        if is_loop or (code.co_filename.endswith(_RUNNERS) and code.co_qualname == "Runner.run"):
            for frame in stacks.frames_of(thread, code):
                owner = frame.f_locals.get("self")
                return owner if is_loop else getattr(owner, "_loop", None)
    return None


class Progress:
    """Tells one long callback from many short ones, whose stacks may all be the same."""

    def __init__(self, loop: Any) -> None:
        """Raises TypeError for a kind of loop that cannot be followed."""
        self.loop = ref(loop)
        self._ready = ref(_ready_queue(loop))
        self._unchanged: Iterator[object] | None = None
        self._head: ref[Any] | None = None

    def has_moved(self) -> bool:
        """Whether the loop is known to have begun another callback since the last call.

        Each callback is taken from the head of a queue, and any thread may add to its tail.
        """
        if (ready := self._ready()) is None:
            return True
        unchanged, before = self._unchanged, self._head
        try:
            self._unchanged, self._head = iter(ready), None
            self._head = ref(ready[0])
        except (IndexError, TypeError):
            pass
        if before is not None:
            return self._head is None or self._head() is not before()
        try:
            next(unchanged or iter(()), None)
        except RuntimeError:  # a deque's iterator notices any change
            return self._head is None
        return False


def _ready_queue(loop: Any) -> deque[object]:
    """uvloop does not expose its queue. Its clock is no substitute: reading that changes it."""
    members = [loop._ready] if hasattr(loop, "_ready") else gc.get_referents(loop)
    queues = [member for member in members if type(member) is deque]
    if len(queues) != 1:
        raise TypeError("the loop has no queue of callbacks")
    return queues[0]
