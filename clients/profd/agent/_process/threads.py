"""The process's real threads, and their primitives. No other module takes those from Python.

gevent and eventlet patch `_thread`, `threading`, `time` and `select`, before the agent starts or
after. A patched thread is a greenlet on the job's own thread, a patched ident names a greenlet, and
a patched wait runs the job's other greenlets. They also patch `os`, `signal` and `socket`, but not
`posix`, `_signal` and `_socket`, so the agent uses those.
"""

from __future__ import annotations

import _imp
import _thread
import gc
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, islice
from operator import indexOf, methodcaller
from types import BuiltinFunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

__all__ = [
    "POLLIN",
    "RLock",
    "allocate_lock",
    "get_ident",
    "get_native_id",
    "local",
    "main_ident",
    "poll",
    "sleep",
]

T = TypeVar("T")

_STACK_BYTES = 8 << 20
call = methodcaller("__call__")
"""With `map`, it makes several calls from C: no signal handler or other thread comes in between."""
own_idents = memoryview(bytearray(64)).cast("Q")
"""Those of the agent's threads, among zeros. `gil.cpp` reads them."""


def _private_copy(module: ModuleType) -> Any:
    """Another instance of a module that is written in C. Nobody else can find it to patch it."""
    spec: Any = module.__spec__
    copy = spec.loader.create_module(spec)
    _imp.exec_builtin(copy)
    return copy


def _is_patched(module: ModuleType, name: str) -> bool:
    return not isinstance(getattr(module, name, None), BuiltinFunctionType)


def _original(module: ModuleType, name: str) -> Any:
    return getattr(_private_copy(module) if _is_patched(module, name) else module, name)


if TYPE_CHECKING:
    from _thread import RLock, allocate_lock, get_ident, get_native_id
    from select import POLLIN, poll
    from time import sleep

    _real, local = _thread, _thread._local
else:
    # Always a copy, whose types are its own: eventlet replaces every RLock of Python's type.
    _real = _private_copy(_thread)
    RLock, allocate_lock, local = _real.RLock, _real.allocate_lock, _real._local
    get_ident, get_native_id = _real.get_ident, _real.get_native_id
    POLLIN, poll, sleep = select.POLLIN, _original(select, "poll"), _original(time, "sleep")


def start(function: Callable[[], None]) -> None:
    """Start a thread with a full stack, whatever `threading.stack_size` the job has chosen."""
    jobs_size: list[int] = []
    swap = partial(jobs_size.extend, map(_real.stack_size, (_STACK_BYTES,)))
    swap_back: Callable[[], object] = partial(list, map(_real.stack_size, jobs_size))
    try:
        list(map(call, (swap, partial(_real.start_new_thread, function, ()), swap_back)))
    finally:
        swap_back()  # it does nothing the second time


def note_own(running: bool) -> None:
    """On a thread of the agent's, as it begins and as it ends."""
    old, new = (0, get_ident()) if running else (get_ident(), 0)
    if old in own_idents:
        own_idents[indexOf(own_idents, old)] = new


def forget_own() -> None:
    """In a forked child."""
    own_idents.cast("B")[:] = bytes(own_idents.nbytes)


def idents() -> list[int]:
    """The threads that are running Python code, newest first."""
    return atomically(partial(list, chain.from_iterable(once(sys._current_frames))))


def main_ident() -> int:
    """What `get_ident` returns on the main thread."""
    main = getattr(sys.modules.get("threading"), "_main_thread", None)
    if main is None or _is_patched(_thread, "get_ident"):
        return (idents() or [0])[-1]
    return main.ident or 0


def listed() -> dict[int, tuple[int, str]]:
    """The native id and name of each thread that `threading` lists, by ident.

    `threading.enumerate` takes a lock that a hung job may hold.
    """
    active = dict(getattr(sys.modules.get("threading"), "_active", {}))
    found = {
        ident: (getattr(thread, "native_id", 0) or 0, str(getattr(thread, "name", "")))
        for ident, thread in active.items()
    }
    if not _is_patched(_thread, "get_ident"):
        # After a fork, `threading` may keep the parent's id. The agent may be younger than that.
        if (main := main_ident()) in found and not cpu_time_ns(found[main][0]):
            found[main] = os.getpid(), found[main][1]
        return found
    # Greenlets are listed too, and the main thread is listed as one.
    real = {ident: found[ident] for ident in idents() if ident in found}
    return {**real, main_ident(): (os.getpid(), "MainThread")}


def cpu_time_ns(tid: int) -> int:
    """A thread's CPU time, or 0 if it has ended. The GIL is not released."""
    try:
        # The kernel's name for a thread's clock. pthread_getcpuclockid can crash on a dead one.
        return time.clock_gettime_ns(~tid << 3 | 6)
    except OSError:
        return 0


def readable(descriptor: int, seconds: float) -> bool:
    """Wait until it is, for at most this long. With -1, just sleep."""
    waiter = poll()
    if descriptor >= 0:
        waiter.register(descriptor, POLLIN)
    return bool(waiter.poll(seconds * 1000))


def once(function: Callable[[], T]) -> Iterator[T]:
    """An iterator that makes one call, from C."""
    return islice(iter(function, None), 1)


def atomically(look: Callable[[], list[T]]) -> list[T]:
    """Read other threads' frames without ever releasing the GIL. `look` must run no bytecode.

    Before Python 3.12, reading a frame can start a collection, whose finalisers let the other
    thread run and free the frame that is being read: a crash. So the collector is off for the
    walk, and all of it is driven from C, so no other thread ever sees it off.
    """
    if sys.version_info[:3] == (3, 11, 0):  # it shows frames that are being torn down
        return []
    # The collector is turned on again only if it was on at the start of this same C call.
    was_on: list[bool] = []
    note = partial(was_on.extend, once(gc.isenabled))
    steps = chain((note, gc.disable, look), compress((gc.enable,), was_on))
    try:
        return list(map(call, steps))[2]  # type: ignore[no-any-return]
    except BaseException:
        if was_on == [True]:
            gc.enable()
        raise
