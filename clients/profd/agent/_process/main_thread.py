"""Runs a function on the job's main thread, with no signal. It imports ctypes, which is slow."""

from __future__ import annotations

import ctypes
from _weakref import ref
from collections.abc import Callable
from functools import partial

from profd.agent._process.guard import uncompiled


class _Calls(list[Callable[[], bool]]):
    """Testing its truth takes out one call, makes it, and frees it, all from C.

    With a ctypes callback, a KeyboardInterrupt raised inside would be printed and lost.
    PyObject_IsTrue passes an exception on in the way that Python's queue expects.
    """

    __bool__ = property(list.pop)


def raising(error: BaseException) -> Callable[[], object]:
    """A function in C that has the main thread raise this at its next bytecode."""
    return _queueing(_Calls([partial((False for _ in ()).throw, error)]))


def _queueing(calls: _Calls) -> Callable[[], int]:
    api, held = ctypes.pythonapi, ctypes.py_object(calls)
    api["Py_IncRef"](held)  # the queue holds no reference
    return partial(api["Py_AddPendingCall"], api["PyObject_IsTrue"], held)


class MainThreadCall:
    """Asks the main thread to call a function between two of its bytecodes.

    No call is queued until the last one has wholly returned. Python 3.11 cannot serve the second
    during the first, and if the thread is being traced, it tries again at one bytecode for ever.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._calls = _Calls()
        self._unfinished: Callable[[], object] = type(None)
        self._queue = _queueing(self._calls)

    def request(self) -> None:
        if self._unfinished() is None:
            self._calls.append(partial(self._run))
            self._unfinished = ref(self._calls[-1])
            if self._queue() != 0:
                self._calls.clear()

    @uncompiled
    def _run(self) -> bool:
        self._function()
        return False
