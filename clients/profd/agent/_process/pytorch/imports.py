"""Redirects the calls that a loaded library makes to a function of libc's."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p
from itertools import pairwise

_PAGE = os.sysconf("SC_PAGE_SIZE")
_READ, _READ_WRITE = 1, 3
_LIBC = ctypes.CDLL(None)
_LIBC.memmem.restype = c_void_p

Slot = tuple[int, bool]
"""Where the loader has put the function's address for a library, and whether that is writable."""


def find_slots(name: str, is_wanted: Callable[[bytes], object]) -> list[Slot]:
    """`is_wanted` takes a library's path. The slots are in its data, or in the part before that."""
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split() for line in maps if is_wanted(line.rstrip())]
    slots, needle = [], bytes(_address(name))
    for row, following in pairwise([*rows, [b"", b""]]):
        if row[1] == b"rw-p" or (row[1], following[1]) == (b"r--p", b"rw-p"):
            start, end = (int(each, 16) for each in row[0].split(b"-"))
            at = _LIBC.memmem(c_void_p(start), c_size_t(end - start), needle, c_size_t(len(needle)))
            if at and at % len(needle) == 0:
                slots.append((at, row[1] == b"rw-p"))
    return slots


@contextmanager
def redirected(slots: list[Slot], name: str, stand_in: str) -> Iterator[None]:
    try:
        _point(slots, stand_in)
        yield
    finally:
        _point(slots, name)


def _point(slots: list[Slot], name: str) -> None:
    for at, is_writable in slots:
        page = (c_void_p(at & -_PAGE), c_size_t(_PAGE))
        if is_writable or _LIBC.mprotect(*page, _READ_WRITE) == 0:
            c_void_p.from_address(at).value = _address(name).value
            if not is_writable:
                _LIBC.mprotect(*page, _READ)


def _address(name: str) -> c_void_p:
    return ctypes.cast(_LIBC[name], c_void_p)
