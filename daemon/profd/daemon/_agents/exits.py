"""Calls back on the event loop when a process exits, and finds out how it did."""

from __future__ import annotations

import asyncio
import fcntl
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from profd import host

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")
"""The mask of what is wanted or given, and the status."""
_EXITING = 4
# Fields of /proc/PID/stat, counted from the one after the command's name.
_STATE, _FLAGS, _START, _EXIT_CODE = 0, 6, 19, 49
_POLL_S = 0.5


def on_exit(pid: int, callback: Callable[[], object]) -> Callable[[], None]:
    """Call `callback` when the process exits. Returns a function that cancels the watch."""
    return _watch(pid, lambda pidfd: callback())


def on_exit_status(
    pid: int, start_time: float, callback: Callable[[int | None], object]
) -> Callable[[], None]:
    """Like `on_exit`. `callback` gets the status as `wait` gives it, or None if that is lost."""

    def exited(pidfd: int | None) -> None:
        # In this order, since the pidfd has the status only once /proc no longer does.
        status = status_in_proc(pid, start_time)
        callback(_status_of_pidfd(pidfd) if status is None and pidfd is not None else status)

    return _watch(pid, exited)


def status_in_proc(pid: int, start_time: float) -> int | None:
    """The status of a process that is exiting, or whose parent has yet to reap it."""
    fields = host.proc_file(pid, "stat").rpartition(")")[2].split()
    if len(fields) <= _EXIT_CODE or not int(fields[_FLAGS]) & _EXITING:
        return None
    if int(fields[_START]) != round(start_time * os.sysconf("SC_CLK_TCK")):
        return None
    if status := int(fields[_EXIT_CODE]):
        return status
    # Zero is also what is shown too early, and to a reader that may not trace the process.
    is_own = host.status_field(pid, "Uid").split()[:1] == [str(os.geteuid())]
    return 0 if fields[_STATE] == "Z" and is_own else None


def _status_of_pidfd(pidfd: int) -> int | None:
    """Linux 6.15 and later."""
    with suppress(OSError):
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        mask, status = _PIDFD_INFO.unpack(answer)
        return int(status) if mask & _PIDFD_INFO_EXIT else None
    return None


def _watch(pid: int, callback: Callable[[int | None], object]) -> Callable[[], None]:
    loop = asyncio.get_running_loop()
    try:
        pidfds = [os.pidfd_open(pid)]
    except ProcessLookupError:
        return loop.call_soon(callback, None).cancel
    except (OSError, AttributeError):  # Linux before 5.3, or a sandbox
        return partial(_cancel, loop.create_task(_poll(pid, callback)))

    def cancel() -> None:
        if pidfds:
            loop.remove_reader(pidfds[0])
            os.close(pidfds.pop())

    def exited() -> None:
        loop.remove_reader(pidfd := pidfds.pop())
        try:
            callback(pidfd)
        finally:
            os.close(pidfd)

    loop.add_reader(pidfds[0], exited)
    return cancel


def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()


async def _poll(pid: int, callback: Callable[[int | None], object]) -> None:
    started = host.start_time(pid)
    while started is not None and host.is_alive(pid, started):
        await asyncio.sleep(_POLL_S)
    callback(None)
