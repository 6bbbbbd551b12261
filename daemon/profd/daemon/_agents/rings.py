"""Holds a job's shared memory, which stays readable while the job is stuck, and after its death."""

from __future__ import annotations

import fcntl
import os
import weakref
from contextlib import suppress
from functools import partial

from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.memory import SharedMemory

GET_SEALS, _CANNOT_SHRINK = 1034, 2


def open_ring(file: int) -> SharedMemory | None:
    """Takes the descriptor over, and closes it when the result is freed. None if it is no ring.

    It is read and never mapped, so nothing that the job does to it can crash the daemon.
    """
    with suppress(OSError):
        # Only a file in memory has seals. Any other could make a read wait for ever.
        sealed = fcntl.fcntl(file, GET_SEALS) & _CANNOT_SHRINK
        fits = sealed and os.fstat(file).st_size == layout.SIZE
        if fits and os.pread(file, len(layout.MAGIC), layout.MAGIC_AT) == layout.MAGIC:
            memory = SharedMemory(partial(os.pread, file))
            weakref.finalize(memory, os.close, file)
            return memory
    os.close(file)
    return None
