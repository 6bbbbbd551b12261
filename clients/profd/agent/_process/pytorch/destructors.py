"""Keeps torch's static objects alive, whenever the process exits with the agent still at work.

C's `exit` destroys them under the agent's threads, and under a running profiler. It may come from
any thread, with or without the GIL, so nothing can be stopped first. In a forked child, Kineto's
destructors also wait for a thread that is not there.

So those destructors are suspended for as long as the agent runs, and an orderly exit restores them
as its last act. Every other exit handler of the job's runs as it would have. glibc has no call for
this, but it passes over an entry of its list that is marked as reserved.
"""

from __future__ import annotations

import ctypes
import os
import posix
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_size_t, c_void_p
from functools import cache
from itertools import repeat

from profd.agent._process import guard
from profd.agent._process.pytorch import imports

_LIBRARIES = re.compile(rb"/lib(torch_cpu|c10|kineto|cupti|roctracer|rocprofiler)[^/]*\Z").search
_REGISTER = "__cxa_atexit"
_RESERVED, _DESTRUCTOR = 1, 4
_BLOCK = struct.Struct(f"2N{32 * 4}N")
"""The next block, the number of entries, and each entry's kind, function, argument and library."""
_LIBC, _LIBC_WITH_GIL = ctypes.CDLL(None), ctypes.PyDLL(None)

_list: c_size_t | None = None
"""glibc's pointer to its newest block. None if it was not found."""
_seen = (0, b"")
"""The address and content of the newest block at the last `suspend`."""
_for_good = False
_wanted = [_RESERVED]
"""The kind that torch's entries are to have. A change that is under way reads it as it writes."""


def find() -> None:
    """Look for glibc's list, which it does not export, and suspend what is on it."""
    global _list
    try:
        _list = _find_list()
    except (OSError, AttributeError) as error:
        if guard.raised_by_signal_handler(error):
            raise
    suspend()


def suspend() -> None:
    """Call it again and again, from any thread: C++ makes many statics only on their first use."""
    global _seen
    if (head := _list) is None or _wanted[0] == _DESTRUCTOR:
        return
    if (newest := _read(head.value)) != _seen:
        _change(head, _DESTRUCTOR, last=_seen[0])
        if head.value == newest[0]:
            _seen = newest


@contextmanager
def none_added() -> Iterator[None]:
    """Surrounds a call without the GIL, whose own new statics an exit would destroy under it."""
    slots = []
    with suppress(OSError):
        slots = _registration_slots()
    with imports.redirected(slots, _REGISTER, stand_in="labs"):  # any function with no effect
        suspend()
        yield


def restore() -> None:
    """Only once no thread of the agent's can be inside torch, and no profiler is running."""
    global _seen
    if _list is not None and not _for_good:
        _wanted[0], _seen = _DESTRUCTOR, (0, b"")
        _change(_list, _RESERVED, last=0)


def suspend_for_good() -> None:
    """If the list is unknown, every earlier handler is skipped, but C's output is still flushed."""
    global _for_good
    _for_good, _wanted[0] = True, _RESERVED
    suspend()
    if _list is None:
        _LIBC.on_exit(_LIBC._exit, None)
        _LIBC[_REGISTER](_LIBC.fflush, None, None)  # registered last, so it runs first


@cache
def _registration_slots() -> list[imports.Slot]:
    return imports.find_slots(_REGISTER, _LIBRARIES)


def _change(head: c_size_t, old: int, last: int) -> None:
    kinds = [at for at, kind, library in _entries(head, last) if kind == old and _is_ours(library)]
    # In one call of C, so that a signal handler cannot leave the work half done.
    new = map(_wanted.__getitem__, repeat(0))
    list(map(setattr, map(c_size_t.from_address, kinds), repeat("value"), new))


def _entries(head: c_size_t, last: int) -> Iterator[tuple[int, int, int]]:
    """The address, kind and library of each entry, from the newest block to `last`."""
    block = first = head.value
    while block:
        following, used, *words = _BLOCK.unpack(_read(block)[1])
        if head.value != first:  # an exit may be freeing the blocks
            return
        yield from zip(range(block + 16, block + 16 + 32 * used, 32), words[::4], words[3::4])  # noqa: B905
        block = following if block != last else 0


def _read(block: int) -> tuple[int, bytes]:
    return block, ctypes.string_at(block, _BLOCK.size) if block else b""


@cache
def _is_ours(library: int) -> bool:
    """Whether the agent calls into the library that has this handle."""
    found = (c_char_p * 4)()  # a Dl_info, which begins with the path
    return bool(_LIBC.dladdr(c_void_p(library), found) and _LIBRARIES(found[0] or b""))


def _find_list() -> c_size_t | None:
    """It is the one variable of libc's that points to a block with a handler that we have added."""
    libc = imports.mappings(lambda line: b"/libc." in line or b"/libc-" in line)
    mark = int.from_bytes(os.urandom(7), "little")
    _LIBC[_REGISTER](_LIBC.labs, c_void_p(mark), None)
    write, length = _LIBC_WITH_GIL.write, c_size_t(_BLOCK.size)
    found, (reader, writer) = [], posix.pipe()
    try:
        for data in (addresses for addresses, rights in libc if rights == b"rw-p"):
            for index, word in enumerate((c_size_t * (len(data) // 8)).from_address(data.start)):
                # The kernel copies it, because the word may be no address.
                size = word and word % 8 == 0 and write(writer, c_void_p(word), length)
                if size > 0 and _has_mark(posix.read(reader, size), mark):
                    found.append(data.start + 8 * index)
    finally:
        posix.close(reader)
        posix.close(writer)
    return c_size_t.from_address(found[0]) if len(found) == 1 else None


def _has_mark(block: bytes, mark: int) -> bool:
    if struct.pack("N", mark) not in block:  # as in all but one, and unpacking each takes long
        return False
    _, used, *words = _BLOCK.unpack(block.ljust(_BLOCK.size, b"\0"))
    entries = list(zip(words[::4], words[2::4], words[3::4], strict=True))
    return used <= len(entries) and (_DESTRUCTOR, mark, 0) in entries[:used]
