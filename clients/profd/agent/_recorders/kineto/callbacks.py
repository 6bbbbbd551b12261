"""Lets any thread stop Kineto from recording operators.

Kineto registers its RecordFunction callback for one thread, and each task that the thread starts
gets a copy. Only the thread itself can switch that off, so one long TorchScript call or forked task
would fill the memory. The agent therefore disables the thread's callback, and registers the same
functions for all threads. They do nothing on a thread with no profiler, and any thread can remove
them. They are called through the scope guard, if profd's native library is there.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_bool, c_double, c_uint64, c_void_p
from functools import partial
from typing import Any

from profd.agent._process.pytorch import symbols
from profd.agent._recorders.kineto.native import LIBRARY
from profd.agent._recorders.kineto.scope_guard import GUARD


class _Callback(ctypes.Structure):
    """at::RecordFunctionCallback"""

    _fields_ = (
        ("start", c_void_p),
        ("end", c_void_p),
        ("sampling_probability", c_double),
        ("flags", c_uint64 * 2),
    )


class _Entry(ctypes.Structure):
    """at::RecordFunctionCallbacksEntry"""

    _fields_ = (("callback", _Callback), ("enabled", c_bool), ("handle", c_uint64))


class _Vector(ctypes.Structure):
    """The std::vector of entries with which at::RecordFunctionTLS begins."""

    _fields_ = (("begin", c_void_p), ("end", c_void_p))


class SharedCallback:
    def __init__(self) -> None:
        """Call this on the recording thread, just before it enables the profiler."""
        self._handles: list[int] = []
        self.guarded = False
        """Whether a scope that outlives the session is harmless."""
        usable = _functions and (GUARD or not _serves_rpcs())
        self._size_before = self._size() if usable else None
        if usable and GUARD:
            GUARD.guard_fast_scopes()

    def take_over(self) -> None:
        """Call this just after. If torch's layout is not the known one, it changes nothing."""
        if self._size_before is None or self._size() - self._size_before != ctypes.sizeof(_Entry):
            return
        entry = _Entry.from_address(self._vector().end - ctypes.sizeof(_Entry))
        if entry.enabled and entry.callback.sampling_probability == 1:
            if not self._handles:
                callback = _Callback.from_buffer_copy(entry.callback)
                if GUARD:
                    GUARD.wrap(callback)
                # C stores the handle, so that a signal handler cannot lose it.
                self._handles.extend(map(_functions["add_global"], (callback,)))
            _functions["disable"](entry.handle)
            self.guarded = GUARD is not None

    def end_session(self, *, in_child: bool = False) -> None:
        """Call this before the events are freed. Scopes that are still open get no end."""
        if GUARD:
            GUARD.end_session(in_child=in_child)

    def remove(self) -> bool:
        """Safe on any thread. Returns whether that has stopped the recording."""
        return bool(self._handles) and bool(list(map(_functions["remove"], self._take_handles())))

    def _take_handles(self) -> Any:
        """Pops inside the C call that removes, so that two threads never remove one handle."""
        self._handles.insert(0, 0)
        return iter(self._handles.pop, 0)

    def _vector(self) -> _Vector:
        return _Vector.from_address(_functions["thread_callbacks"]())

    def _size(self) -> int:
        vector = self._vector()
        return int((vector.end or 0) - (vector.begin or 0))


def _serves_rpcs() -> bool:
    """An RPC can start the legacy profiler on another thread, whose state Kineto would misread."""
    rpc: Any = sys.modules.get("torch.distributed.rpc")
    return bool(getattr(rpc, "_is_current_rpc_agent_set", bool)())


def _bind() -> dict[str, Any]:
    """The calls keep the GIL, so that no fork can come while one holds torch's lock."""
    bind = partial(LIBRARY.bind, hold_gil=True)
    try:
        return {
            "thread_callbacks": bind(symbols.THREAD_CALLBACKS, c_void_p),
            "add_global": bind(symbols.ADD_CALLBACK, c_uint64, _Callback),
            "disable": bind(symbols.DISABLE_CALLBACK, None, c_uint64),
            "remove": bind(symbols.REMOVE_CALLBACK, None, c_uint64),
        }
    except AttributeError:
        return {}


_functions = _bind()
