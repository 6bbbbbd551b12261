"""Loads the native library, and checks that this torch is laid out as the library assumes."""

from __future__ import annotations

import ctypes
import platform
import sys
from ctypes import c_bool, c_double, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from struct import unpack_from

from profd.agent._process.pytorch import features, symbols
from profd.agent._recorders.kineto.native import LIBRARY
from profd.agent._recorders.ring import build, layout

_MACHINES = ("x86_64",)
_USER_SCOPE = 7
_MAX_FUNCTION_BYTES = 4096


class Unusable(Exception):
    """Says why this process has no flight recorder."""


class _Torch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("add_callback", "remove_callback", "name")),
        *((name, c_size_t) for name in ("thread", "scope", "sequence", "forward_thread")),
    )


class Native:
    """The functions of `ring.cpp`. Each call keeps the GIL, which is their only lock."""

    def __init__(self) -> None:
        _check_platform()
        if problem := build.problem():
            raise Unusable(problem)
        try:
            library = ctypes.PyDLL(build.LIBRARY)
            for name, result, takes in (
                ("size", c_size_t, ()),
                ("bind", c_bool, (c_void_p,)),
                ("start", None, (c_void_p,)),
                ("stop", None, ()),
                ("step", None, (c_uint64,)),
                ("set_share", None, (c_uint64,)),
                ("sample_operators", None, (c_double,)),
                ("switch", None, (c_bool,)),
                ("hold", None, (c_int,)),
                ("time_on", c_uint64, ()),
                ("scopes_begun", c_uint64, ()),
                ("fence", c_uint64, (c_int,)),
                ("begin", None, None),  # with no argument types, a call takes half as long
                ("end", None, None),
                ("begin_operator", None, None),
                ("end_operator", None, None),
            ):
                function = getattr(library, f"ring_{name}")
                function.restype = result
                if takes is not None:
                    function.argtypes = takes
            needed = (symbols.ADD_CALLBACK, symbols.REMOVE_CALLBACK, symbols.FUNCTION_NAME)
            addresses = [ctypes.cast(LIBRARY.bind(symbol), c_void_p) for symbol in needed]
            offsets = _probe_offsets()
        except (OSError, AttributeError) as error:
            raise Unusable(f"its library cannot be loaded ({error})") from None
        if library.ring_size() != layout.JOURNAL_AT:
            raise Unusable("its library is from another version of profd. Install profd again")
        if not library.ring_bind(ctypes.byref(_Torch(*addresses, *offsets))):
            raise Unusable("the probe did not find this torch's list of callbacks")
        self.start, self.stop, self.step = library.ring_start, library.ring_stop, library.ring_step
        self.set_share, self.switch = library.ring_set_share, library.ring_switch
        self.hold, self.time_on = library.ring_hold, library.ring_time_on
        self.fence, self.begin, self.end = library.ring_fence, library.ring_begin, library.ring_end
        self.sample_operators = library.ring_sample_operators
        self.scopes_begun = library.ring_scopes_begun
        self.begin_operator = library.ring_begin_operator
        self.end_operator = library.ring_end_operator


def _check_platform() -> None:
    if problem := features.problem(features.RING):
        raise Unusable(problem)
    if platform.machine() not in _MACHINES:
        raise Unusable(f"it is untested on {platform.machine()}")
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise Unusable("it is untested on Python without the GIL")


def _probe_offsets() -> tuple[int, int, int, int]:
    """Where an at::RecordFunction keeps its thread, scope, sequence number and forward thread.

    One is made from known values and never started, so no operator runs and no callback sees it.
    """
    make = LIBRARY.bind(symbols.MAKE_FUNCTION, None, c_void_p, c_void_p, hold_gil=True)
    destroy = LIBRARY.bind(symbols.DESTROY_FUNCTION, None, c_void_p, hold_gil=True)
    callbacks = _StepCallbacks(capacity=4, thread=0x5EED5EED, scope=_USER_SCOPE)
    callbacks.begin = ctypes.addressof(callbacks) + _StepCallbacks.pairs.offset
    function = ctypes.create_string_buffer(b"\xaa" * _MAX_FUNCTION_BYTES)
    make(function, ctypes.byref(callbacks))
    words = unpack_from(f"<{_MAX_FUNCTION_BYTES // 8}q", function.raw)
    destroy(function)
    # After the vtable pointer comes a copy of the callbacks. Two later fields begin as -1: the
    # sequence number, and a debug handle that lies three words after the forward thread.
    thread, scope = 8 + _StepCallbacks.thread.offset, 8 + _StepCallbacks.scope.offset
    unset = [index for index, word in enumerate(words) if word == -1]
    copied = words[thread // 8] == callbacks.thread and words[scope // 8] & 0xFF == _USER_SCOPE
    if not (copied and len(unset) == 2 and words[unset[1] - 3 : unset[1] - 1] == (0, 0)):
        raise Unusable("the probe found that this torch lays out its records in an unknown way")
    return thread, scope, 8 * unset[0], 8 * (unset[1] - 3)


class _StepCallbacks(ctypes.Structure):
    """at::StepCallbacks, which begins with a c10::SmallVector."""

    _fields_ = (
        ("begin", c_void_p),
        ("size", ctypes.c_uint32),
        ("capacity", ctypes.c_uint32),
        ("pairs", c_void_p * 8),
        ("thread", c_uint64),
        ("scope", c_uint8),
        ("needs", c_bool * 3),
        ("spare", c_uint64 * 32),  # in case another torch's is longer
    )
