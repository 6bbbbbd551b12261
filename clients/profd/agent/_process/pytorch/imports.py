"""Finds the loaded libraries, and redirects the calls that one makes to a function of libc's."""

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


def mappings(is_wanted: Callable[[bytes], object]) -> list[tuple[range, bytes]]:
    """Their addresses and rights. `is_wanted` takes a line that ends with a library's path."""
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split() for line in filter(is_wanted, maps.read().splitlines())]
    return [(range(*(int(end, 16) for end in row[0].split(b"-"))), row[1]) for row in rows]


def find_slots(name: str, is_wanted: Callable[[bytes], object]) -> list[Slot]:
    """The slots are in a library's data, or in the part before that."""
    slots, needle = [], bytes(_address(name))
    for (part, rights), (_, following) in pairwise([*mappings(is_wanted), (range(0), b"")]):
        if rights == b"rw-p" or (rights, following) == (b"r--p", b"rw-p"):
            start, size = c_void_p(part.start), c_size_t(len(part))
            at = _LIBC.memmem(start, size, needle, c_size_t(len(needle)))
            if at and at % len(needle) == 0:
                slots.append((at, rights == b"rw-p"))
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
