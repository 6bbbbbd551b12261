"""The C++ profiler, called through ctypes, which drops the GIL for the length of each call.

torch's own bindings hold the GIL while they stop the profiler and save its trace: seconds, for a
fraction of a second of a dense job. A C++ exception that crosses ctypes aborts the process, so
each function here says in which state it is safe.
"""

from __future__ import annotations

import ctypes
import os
import platform
import posix
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int, c_uint64, c_void_p
from typing import Any

from profd.agent._process import threads
from profd.agent._process.pytorch import cxx, features, symbols
from profd.agent._process.pytorch.symbols import Symbol
from profd.agent._recorders.kineto.scratch import Save

LIBC = ctypes.CDLL(None)
_EVENTS_PER_BLOCK = 512
_SILENT = 6
_ERRORS = 2
_BAD_BIT = 1


class _SmartPointer(ctypes.Structure):
    """Padded past 16 bytes, so that it is returned by hidden pointer, as C++ returns those.

    That pointer is the first argument on x86-64, but has a register of its own, x8, on aarch64.
    """

    _fields_ = (("pointer", c_void_p), ("control", c_void_p), ("padding", c_void_p * 2))


class Library:
    """The functions and variables of this process's libtorch that the agent uses."""

    def __init__(self) -> None:
        self._problem = ""
        self._blocks = self._severity = self._c10_level = None
        try:
            # By name, the loader finds the loaded copy: conda does not keep it in torch's folder.
            loaded = ("libtorch_cpu.so", os.RTLD_NOLOAD)
            self._without_gil, self._with_gil = ctypes.CDLL(*loaded), ctypes.PyDLL(*loaded)
            self._blocks = self._variable(c_uint64, symbols.BLOCK_COUNTER)
            self._severity = self._variable(c_int, symbols.KINETO_LOG_LEVEL)
            self._c10_level = self._variable(c_int, symbols.C10_LOG_LEVEL)
            self._bind()
        except (OSError, AttributeError) as error:
            self._problem = f"this build of torch lacks what the hand-off calls ({error})"
        if platform.machine() not in symbols.MACHINES:
            self._problem = f"the hand-off is untested on {platform.machine()}"

    @property
    def unusable(self) -> str:
        """Why the profiler cannot be handed off to the finisher thread. Empty if it can."""
        failed = features.problem(features.HAND_OFF)
        return self._problem or (failed and f"the hand-off is switched off, as {failed}")

    def bind(self, symbol: Symbol, result: Any = None, *takes: Any, hold_gil: bool = False) -> Any:
        library = self._with_gil if hold_gil else self._without_gil
        function = library[symbol.name_in(library)]
        function.restype, function.argtypes = result, takes
        return function

    def _bind(self) -> None:
        bind = self.bind
        self._leave = bind(symbols.LEAVE, hold_gil=True)
        self._join = bind(symbols.JOIN)
        self._disable = bind(symbols.DISABLE, _SmartPointer)
        self._save = bind(symbols.SAVE, None, c_void_p, c_void_p)
        self._string = cxx.OldString if self._save.__name__ == symbols.SAVE_OLD_ABI else cxx.String
        self._destroy = bind(symbols.DESTROY, None, c_void_p)
        self._delete = cxx.operator_delete(self._without_gil)
        self._current = bind(symbols.CURRENT_STATE, _SmartPointer, hold_gil=True)
        self._force = bind(symbols.FORCE_STATE, None, c_void_p)

    def _variable(self, kind: Any, symbol: Symbol) -> Any:
        try:
            return kind.in_dll(self._without_gil, symbol.name_in(self._without_gil))
        except ValueError:
            return None

    def operators(self) -> int | None:
        """How many operators this process has ever recorded, to the next 512; None if unknown."""
        return None if self._blocks is None else self._blocks.value * _EVENTS_PER_BLOCK

    def silence(self, *, kineto: bool, warnings: bool) -> Callable[[], None]:
        """Mute Kineto's log, c10's warnings, or both. Returns a function that restores them.

        Kineto logs every capture. While it records allocations, c10 warns about every
        thousandth tensor that is older than the capture.
        """
        levels = [
            (self._severity if kineto else None, _SILENT),
            (self._c10_level if warnings else None, _ERRORS),
        ]
        before = [(level, level.value) for level, _ in levels if level is not None]
        for level, quiet in levels:
            if level is not None:
                level.value = max(level.value, quiet)

        def undo() -> None:
            for level, value in before:
                level.value = value

        return undo

    def reset_log_level(self) -> None:
        """Give Kineto the level that torch gives it when KINETO_LOG_LEVEL is not set."""
        with suppress(AttributeError):  # Kineto's levels are numbered differently by release
            self.bind(symbols.DEFAULT_LOG_LEVEL, hold_gil=True)()

    @property
    def can_silence(self) -> bool:
        return self._severity is not None

    def hold_state(self, held: list[Any], enable: Callable[[], None] = lambda: None) -> None:
        """Call `enable`, and put in `held` a reference to the profiler state that it makes.

        Otherwise a thread that ends or calls `exit` would destroy the running profiler, and crash.
        C code stores it: a reference that a signal handler made us lose would look like sharing.
        """
        held.extend(filter(None, map(threads.call, (enable, self._current))))

    def state_is_shared(self, state: _SmartPointer, known: int = 1) -> bool:
        """Whether some thread or pending collective may yet write to the recorded events.

        Work that torch sends to another thread takes a copy of the sender's thread-local state,
        and closes its scope whenever it ends. The reference count follows the vtable pointer.
        """
        return bool(state.control) and c_int.from_address(state.control + 8).value > known

    def release(self, state: _SmartPointer) -> None:
        """Drop a reference. Only on a thread that has no profiler state of its own."""
        self._force(ctypes.addressof(state))
        self._force(ctypes.byref(_SmartPointer()))

    def leave(self) -> None:
        """Detach this thread from the profiler, in microseconds. It must be running one."""
        self._leave()

    def finish(self, save: Save) -> None:
        """Stop the profiler and save its trace.

        Only on a fresh thread, after `leave`, with no other profiler started or stopped since.
        """
        self._join()
        result = self._disable().pointer
        save(lambda path: self._save(result, ctypes.byref(self._string(os.fsencode(path)))))
        self._destroy(result)
        self._delete(result)


@contextmanager
def muted_c_stderr() -> Iterator[None]:
    """Drop what C's fprintf(stderr) prints. Python's and C++'s own streams go on working."""
    LIBC.fopen.restype = c_void_p
    stream = c_void_p.in_dll(LIBC, "stderr")
    # Never closed, since another thread may be in the middle of printing to it.
    before, stream.value = stream.value, LIBC.fopen(b"/dev/null", b"we") or stream.value
    try:
        yield
    finally:
        stream.value = before


@contextmanager
def muted_while_proc_is_unreadable() -> Iterator[None]:
    """Stopping Kineto reads the process's name in /proc, and complains on std::cerr if it cannot.

    That is so if the job is out of descriptors, or its first thread has ended.
    """
    try:
        posix.close(posix.open("/proc/self/exe", os.O_PATH))
        is_unreadable = False
    except OSError:
        is_unreadable = True
    if is_unreadable:
        _set_cerr_state(_BAD_BIT)
    try:
        yield
    finally:
        if is_unreadable:
            _set_cerr_state(0)


def _set_cerr_state(state: int) -> None:
    """A C++ stream that is in an error state drops what is written to it."""
    with suppress(OSError, AttributeError, ValueError):
        library = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)
        stream = ctypes.c_size_t.in_dll(library, symbols.CERR)
        # Its std::ios is a virtual base, whose offset is three words before the vtable.
        base = ctypes.addressof(stream) + ctypes.c_ssize_t.from_address(stream.value - 24).value
        library[symbols.SET_STREAM_STATE](ctypes.c_void_p(base), state)


LIBRARY = Library()
