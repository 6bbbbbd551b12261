"""Binds `gil.cpp` to this Python, if its GIL is laid out as that file assumes."""

from __future__ import annotations

import ctypes
import platform
import sys
from ctypes import c_char, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache

from profd.agent._process import guard
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.pytorch import features, symbols
from profd.agent._process.threads import get_ident, own_idents
from profd.agent._recorders.ring import build

# For each version of Python, offsets in the interpreter's state: of the recursion limit, the
# pointer to the GIL, the request to drop it, and the eval breaker. None where there is none.
_INTERPRETER = {
    (3, 10): (64, None, 72, 68),
    (3, 11): (96, None, 104, 100),
    (3, 12): (376, 384, 372, 368),
    (3, 13): (8, 16, None, None),
    (3, 14): (8, 16, None, None),
    (3, 15): (8, 16, None, None),
}
_GIL_IN_RUNTIME = {(3, 10): 352, (3, 11): 360}
_THREAD_INTERPRETER_AT, _THREAD_BREAKER_AT = 16, 24
_THREAD_STATE_BYTES, _INTERPRETER_BYTES, _GIL_BYTES = 200, 100_000, 208

_SLEEPS = {b"7", b"23", b"35", b"230", b"232", b"270", b"271", b"281", b"441"}
"""x86-64's numbers for nanosleep, poll, select and epoll_wait, and their variants."""
_FUTEX = b"202"


class _Python(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("save", "restore", "finalizing", "own_state", "running")),
        *((name, c_void_p) for name in ("gil", "drop", "breaker", "agent_threads")),
        ("breaker_at", c_size_t),
        ("ident_at", c_size_t),
    )


class _File(ctypes.Structure):
    _fields_ = (("number", c_int64), ("device", c_uint64), ("inode", c_uint64))


class _Moment(ctypes.Structure):
    _fields_ = (("time", c_uint64), ("holder", c_uint64), ("system_call", c_char * 48))


class Gil:
    def __init__(self, python: _Python) -> None:
        library = ctypes.PyDLL(build.LIBRARY)
        self._wait, self.stop = library.gil_wait, library.gil_stop
        self._wait.restype = ctypes.c_bool
        self._wait.argtypes = (c_int, c_uint64, c_void_p, c_void_p)
        self._address = python.gil
        library.gil_bind(ctypes.byref(python))

    def wait(self, socket: int, ns: int, file: Descriptor | None) -> tuple[int, int, str] | None:
        """Wait for this long, and take the GIL at once. None if the socket became readable first.

        Otherwise it returns the Unix time, the ident of the GIL's holder or 0, and the state of the
        thread whose `syscall` file in /proc this is.
        """
        moment, identity = _Moment(), _File(*file.identity) if file else _File(-1)
        if self._wait(socket, ns, ctypes.byref(identity), ctypes.byref(moment)):
            return None
        return moment.time, moment.holder, self._state(moment)

    def _state(self, moment: _Moment) -> str:
        """What the kernel said of the thread, as docs/dev/formats.md names it. Empty if nothing."""
        number, first = [*bytes(moment.system_call).split(), b"", b""][:2]
        if number == _FUTEX:
            return "gil" if 0 <= int(first, 16) - self._address < _GIL_BYTES else "lock"
        if number in _SLEEPS:
            return "sleep"
        return "run" if number == b"running" else "io" if number else ""


def is_tested() -> bool:
    """A later Python is checked with the newest layout that is known."""
    return sys.version_info[:2] in _INTERPRETER


def can_sample() -> bool:
    """The numbers of system calls are known only there."""
    return platform.machine() == "x86_64"


def bind() -> Gil | None:
    """None if there is no library, or this Python's GIL is not as assumed."""
    is_off = features.problem(features.TIMED_SAMPLES)
    if is_off or platform.machine() not in symbols.MACHINES or "t" in sys.abiflags:
        return None
    return _bind()


@cache
def _bind() -> Gil | None:
    try:
        python = _find(min(sys.version_info[:2], max(_INTERPRETER)))
        return None if python is None else Gil(python)
    except (OSError, AttributeError, ValueError) as error:
        if guard.raised_by_signal_handler(error):
            raise
        return None


def _find(version: tuple[int, int]) -> _Python | None:
    limit_at, gil_at, drop_at, breaker_at = _INTERPRETER[version]
    thread, interpreter = _call("PyThreadState_Get"), _call("PyInterpreterState_Get")
    if gil_at is None:
        gil = _address("_PyRuntime") + _GIL_IN_RUNTIME[version]
    elif not 0 < (gil := _word(interpreter + gil_at)) - interpreter < _INTERPRETER_BYTES:
        return None
    idents = [at for at in range(0, _THREAD_STATE_BYTES, 8) if _word(thread + at) == get_ident()]
    as_assumed = (
        len(idents) == 1
        and _word(thread + _THREAD_INTERPRETER_AT) == interpreter
        and c_int.from_address(interpreter + limit_at).value == sys.getrecursionlimit()
        and _word(gil) == round(sys.getswitchinterval() * 1e6)
        and (_word(gil + 8), c_int.from_address(gil + 16).value) == (thread, 1)
    )
    if not as_assumed:
        return None
    finalizing, running = "_Py_IsFinalizing", "_PyThreadState_UncheckedGet"
    if version >= (3, 13):
        finalizing, running = "Py_IsFinalizing", "PyThreadState_GetUnchecked"
    own = "PyGILState_GetThisThreadState"
    names = ("PyEval_SaveThread", "PyEval_RestoreThread", finalizing, own, running)
    flags = (at and interpreter + at for at in (drop_at, breaker_at))
    ours = ctypes.addressof(c_char.from_buffer(own_idents))
    return _Python(*map(_address, names), gil, *flags, ours, _THREAD_BREAKER_AT, idents[0])


def _address(symbol: str) -> int:
    return ctypes.addressof(c_char.in_dll(ctypes.pythonapi, symbol))


def _call(name: str) -> int:
    function = ctypes.pythonapi[name]  # a copy, whose result type is ours to set
    function.restype = c_void_p
    return int(function())


def _word(address: int) -> int:
    return c_uint64.from_address(address).value
