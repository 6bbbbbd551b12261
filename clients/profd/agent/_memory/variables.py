"""Reads the local variables of other threads' frames, and leaves no trace of it.

Before Python 3.13, `f_locals` copies every variable into a dict that the frame keeps, and so would
keep a step's tensors alive until the function returns. So the frame's own slots are read.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import CellType, FrameType
from typing import Any

_OPTIMIZED = 1
_WORD = ctypes.sizeof(ctypes.c_void_p)
# In Python 3.11 and 3.12: a frame object's pointer to its data, and the first variable in that.
_DATA_AT, _FIRST_SLOT = 24, 9


def of(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Nothing for a module's frame, whose variables are its globals."""
    code = frame.f_code
    if not code.co_flags & _OPTIMIZED:
        return
    if sys.version_info >= (3, 13):
        yield from frame.f_locals.items()
        return
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):  # an argument's cell is in the argument's own slot
        cells = tuple(name for name in cells if name not in code.co_varnames)
    names = (*code.co_varnames, *cells, *code.co_freevars) if _has_known_layout() else ()
    for index, name in enumerate(names):
        with suppress(ValueError):  # it has no value
            value = _slot(frame, index, ctypes.py_object)
            yield name, value.cell_contents if type(value) is CellType else value


def _slot(frame: FrameType, index: int, kind: Any) -> Any:
    """The last call follows the pointers and takes a reference, with no other thread in between.

    A function that returns meanwhile moves its data into the frame object that we hold.
    """
    if sys.version_info >= (3, 11):
        return ctypes.POINTER(kind).from_address(id(frame) + _DATA_AT)[_FIRST_SLOT + index]
    return kind.from_address(id(frame) + FrameType.__basicsize__ + _WORD * (index - 1)).value


@cache
def _has_known_layout() -> bool:
    first, second = object(), object()
    if sys.implementation.name != "cpython" or _WORD != 8 or hasattr(sys, "getobjects"):
        return False
    found = _slot(sys._getframe(), 0, ctypes.c_void_p), _slot(sys._getframe(), 1, ctypes.c_void_p)
    return found == (id(first), id(second))
