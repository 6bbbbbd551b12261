"""Remembers the exceptions that end no process, but leave another thread waiting for ever.

They are those of a thread, of a future, and of the thread that pickles for a queue of
multiprocessing's. `threading.excepthook` stays the job's.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from time import monotonic
from types import FrameType
from typing import Any, NamedTuple

from profd.agent._process import exceptions, guard, import_hooks, threads
from profd.agent._shared.paths import is_own
from profd.agent._shared.protocol import FEEDER, TASK, THREAD
from profd.agent._waits import uses

_AWAITABLE = ("queue", "_queue", "threading", "_thread", "concurrent", "multiprocessing")
_KEPT, _MAX_FRAMES = 8, 5
_TASK_EVERY_S = 1.0
"""A job may have thousands of futures fail, and expect it."""


class Failure(NamedTuple):
    thread: dict[str, Any]
    """A `Thread` message."""
    time: float
    objects: dict[int, weakref.ref[Any] | None]
    """By id, those that were in its reach."""

    def reached(self, awaited: object) -> bool:
        """A queue that died with the thread may have left its address to another."""
        reference = self.objects.get(id(awaited))
        return id(awaited) in self.objects if reference is None else reference() is awaited


recent: dict[str, deque[Failure]] = {kind: deque(maxlen=_KEPT) for kind in (THREAD, TASK, FEEDER)}


def install() -> None:
    _wrap("threading", "", "_make_invoke_excepthook", _observe_threads)
    _wrap("concurrent.futures._base", "Future", "set_exception", partial(_noting, TASK))
    _wrap("multiprocessing.queues", "Queue", "_on_queue_feeder_error", partial(_noting, FEEDER))


def forget() -> None:
    for kept in recent.values():
        kept.clear()


def _wrap(module: str, owner: str, name: str, wrap: Callable[[Any], Any]) -> None:
    @guard.shield
    def replace() -> None:
        holder = getattr(sys.modules[module], owner, None) if owner else sys.modules[module]
        if (original := getattr(holder, name, None)) is not None:
            wrapper = wraps(original)(guard.uncompiled(wrap(original)))
            is_static = isinstance(vars(holder).get(name), staticmethod)
            setattr(holder, name, staticmethod(wrapper) if is_static else wrapper)

    import_hooks.when_imported(module, replace)


def _observe_threads(make_hook: Callable[[], Any]) -> Callable[[], Any]:
    """Each `Thread` makes such a hook as it is constructed, and calls it in its last `except`."""
    return lambda: _noting(THREAD, make_hook())


def _noting(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @guard.uncompiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            _note(kind, args)
            return function(*args, **kwargs)
        except BaseException as error:
            guard.drop_own_frame(error)
            raise

    return wrapper


@guard.shield
def _note(kind: str, arguments: tuple[object, ...]) -> None:
    """Of the exception that this thread is handling. Nothing of the job's is kept alive."""
    error, kept = sys.exc_info()[1], recent[kind]
    is_rare = not kept or monotonic() - kept[-1].time > _TASK_EVERY_S
    is_due = kind == THREAD or (is_rare and id(error) in map(id, arguments))
    if error is not None and is_due and not isinstance(error, SystemExit):
        guard.attempt(lambda: kept.append(_describe(kind, error)))


def _describe(kind: str, error: BaseException) -> Failure:
    described = exceptions.describe(error)
    tid, name = threads.listed().get(threads.get_ident(), (0, ""))
    thread = {"tid": tid, "name": name[:200], "failed_as": kind}
    thread.update(exception=described["exception"], frames=described["frames"][-20:])
    frames: list[FrameType] = [frame for frame, _ in exceptions.walk(error)]
    frames = [frame for frame in frames if is_own(frame.f_code.co_filename)] or frames
    reach = (each for frame in frames[:_MAX_FRAMES] for each in uses.in_reach(frame))
    return Failure(thread, monotonic(), {id(each): _reference(each) for each in reach})


def _reference(value: object) -> weakref.ref[Any] | None:
    """Only to Python's own queues, locks and futures: torch will not swap a tensor that has one."""
    bases = type.__dict__["__mro__"].__get__(type(value))
    modules = (type.__dict__["__module__"].__get__(base) for base in bases)
    if any(type(name) is str and name.partition(".")[0] in _AWAITABLE for name in modules):
        with suppress(TypeError):
            return weakref.ref(value)
    return None
