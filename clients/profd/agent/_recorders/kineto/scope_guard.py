"""Binds `scope_guard.cpp`, with which a scope may outlive the Kineto session that it began in."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p, py_object
from typing import Any

import torch

from profd.agent._process.pytorch import symbols
from profd.agent._recorders.kineto.native import LIBRARY
from profd.agent._recorders.ring import build

_TP_METHODS = 64
_NO_ARGUMENTS, _POSITIONAL = 4, 1
_WAIT_MS = 200
# Taken now, since a window of the ring replaces it. A torch that lacks it fails its check.
RecordFunctionFast: Any = getattr(torch._C._profiler, "_RecordFunctionFast", None)


class _Method(ctypes.Structure):
    """PyMethodDef"""

    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_void_p))


class ScopeGuard:
    def __init__(self) -> None:
        """Raises OSError or AttributeError if profd's library or torch's function is missing."""
        self._with_gil, self._without_gil = ctypes.PyDLL(build.LIBRARY), ctypes.CDLL(build.LIBRARY)
        kineto = int(torch._C._profiler.ActiveProfilerType.KINETO.value)
        self._with_gil.scope_guard_bind(LIBRARY.bind(symbols.PROFILER_TYPE), kineto)

    def wrap(self, callback: ctypes.Structure) -> None:
        """Make a copy of Kineto's RecordFunctionCallback call Kineto through the guard."""
        self._with_gil.scope_guard_wrap(ctypes.byref(callback))

    def end_session(self, *, in_child: bool) -> None:
        self._without_gil.scope_guard_end_session(0 if in_child else _WAIT_MS)

    def guard_fast_scopes(self) -> None:
        """For good: a scope that is open now may close under any later profiler."""
        get_slot = ctypes.PYFUNCTYPE(c_void_p, py_object, c_int)(
            ("PyType_GetSlot", ctypes.pythonapi)
        )
        table = RecordFunctionFast and get_slot(RecordFunctionFast, _TP_METHODS)
        if not table:
            return
        methods = (_Method * 2).from_address(table)
        found = [(method.name, method.flags) for method in methods]
        if found != [(b"__enter__", _NO_ARGUMENTS), (b"__exit__", _POSITIONAL)]:
            return
        # With all three arguments, the one empty field is the pointer to the scope.
        probe = RecordFunctionFast("", [], {})
        offsets = range(object.__basicsize__, type(probe).__basicsize__, ctypes.sizeof(c_void_p))
        empty = [at for at in offsets if not c_void_p.from_address(id(probe) + at).value]
        if len(empty) == 1:
            self._with_gil.scope_guard_fast_scopes(
                *(ctypes.byref(method, _Method.function.offset) for method in methods),
                c_size_t(empty[0]),
                py_object(None),
                ctypes.pythonapi["Py_IncRef"],
            )


def _load() -> ScopeGuard | None:
    try:
        return ScopeGuard()
    except (OSError, AttributeError):
        return None


GUARD = _load()
