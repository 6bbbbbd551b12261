"""Puts `crash_stacks.cpp` in front of faulthandler's handlers, and of torch's in a loader worker.

That happens as soon as either has set them, since a job may crash on its next line.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any

from profd.agent._process import guard, import_hooks
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.patches import Patches
from profd.agent._shared.exit_file import SLOT_BYTES, SLOTS_AT

_FAULTHANDLER, _TORCH = range(2)
_TORCH_SIGNALS = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE)
_FAULTHANDLER_SIGNALS = (*_TORCH_SIGNALS, _signal.SIGABRT, _signal.SIGILL)
_DUMPERS = ("_Py_DumpTraceback", "PyUnstable_DumpTraceback")
_HIDE_THEIR_DUMPER = ((3, 10), (3, 13), (3, 14))
_LINES = ("PyFrame_GetLineNumber", "PyUnstable_InterpreterFrame_GetLine")
_FRAME_IN_OBJECT_AT = 24
_WORKER_SIGNALS = "torch.utils.data._utils.signal_handling"

first_slot: memoryview | None = None
"""Of this process's file, once that is mapped."""
_file: Descriptor | None = None
_library: Any = None


def install(library_path: str) -> None:
    """The library is loaded only for a job that has torch, or has enabled faulthandler."""
    if os.environ.get("PROFD_RECORDER") != "off":
        load = cache(lambda: _load(library_path))
        import_hooks.when_imported("faulthandler", guard.shield(lambda: _hook_faulthandler(load)))
        import_hooks.when_imported("torch", guard.shield(lambda: _hook_workers(load)))


def write_to(file: Descriptor | None) -> None:
    global _file, first_slot
    _file, first_slot = file, None
    _map()


def _map() -> None:
    """The link thread opens the file, and any thread may load the library, in either order."""
    global first_slot
    if _library is not None and (file := _file) is not None:
        from ctypes import c_char

        if address := _library.crash_map(*file.identity, SLOTS_AT):
            first_slot = memoryview((c_char * SLOT_BYTES).from_address(address)).cast("B")


def _hook_faulthandler(load: Callable[[], bool]) -> None:
    faulthandler = sys.modules["faulthandler"]

    @guard.shield
    def stand_in() -> None:
        if faulthandler.is_enabled() and load():
            _stand_in(_FAULTHANDLER, _FAULTHANDLER_SIGNALS)

    _after(faulthandler, "enable", stand_in)
    stand_in()


def _hook_workers(load: Callable[[], bool]) -> None:
    module, name = sys.modules.get(_WORKER_SIGNALS), "_set_worker_signal_handlers"
    if load() and hasattr(module, name):
        _after(module, name, guard.shield(lambda: _stand_in(_TORCH, _TORCH_SIGNALS)))


def _after(module: object, name: str, then: Callable[[], None]) -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                guard.drop_own_frame(error)
                raise
            then()
            return result

        return wrapper

    Patches().wrap(module, name, wrap)


def _stand_in(whose: int, signals: tuple[int, ...]) -> None:
    for number in signals:
        _library.crash_stand_in(whose, number)


def _load(path: str) -> bool:
    global _library
    try:
        from ctypes import PyDLL, c_int, c_int64, c_uint64, c_void_p, cast, pythonapi

        library = PyDLL(path)
        library.crash_map.restype = c_void_p
        library.crash_map.argtypes = (c_int, c_uint64, c_uint64, c_int64)
        names = (
            "PyGILState_GetThisThreadState",
            _DUMPERS[sys.version_info >= (3, 15)],
            _LINES[sys.version_info >= (3, 11)],
            "PyUnicode_GetLength",
            "PyUnicode_ReadChar",
        )
        found = [cast(getattr(pythonapi, name, 0), c_void_p) for name in names]
        library.crash_bind((c_void_p * 11)(*found, id(CodeType), *_offsets(sys._getframe())))
    except (ImportError, OSError, AttributeError) as error:
        if guard.raised_by_signal_handler(error):
            raise
        return False
    _library = library
    _map()
    return True


def _offsets(caller: FrameType) -> tuple[int, ...]:
    """Those for `walk_stack`, found from this very call. Empty unless all is as it assumes."""
    if sys.version_info[:2] not in _HIDE_THEIR_DUMPER or "t" in sys.abiflags:
        return ()
    from ctypes import c_size_t, c_void_p, pythonapi

    get_state, code = pythonapi["PyThreadState_Get"], _offsets.__code__
    get_state.restype = c_void_p
    own, outer = id(sys._getframe()), id(caller)
    if sys.version_info >= (3, 11):  # a frame object only points to the interpreter's frame
        own, outer = (c_size_t.from_address(at + _FRAME_IN_OBJECT_AT).value for at in (own, outer))
    state = list((c_size_t * 24).from_address(get_state()))
    if own not in state:
        return ()
    frame = [word & ~3 for word in (c_size_t * 6).from_address(own)]
    fields = list((c_size_t * 20).from_address(id(code)))
    wanted = (
        (state, own),
        (frame, id(code)),
        (frame, outer),
        (fields, id(code.co_filename)),
        (fields, id(code.co_name)),
    )
    found = tuple(8 * words.index(value) for words, value in wanted if value in words)
    return found if len(found) == len(wanted) else ()
