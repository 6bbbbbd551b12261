"""Calls back on the event loop when a process exits, and finds out how it did."""

from __future__ import annotations

import asyncio
import fcntl
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from profd import host

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")
"""The mask of what is wanted or given, and the status."""
_EXITING = 4
# Fields of /proc/PID/stat, counted from the one after the command's name.
_STATE, _FLAGS, _START = 0, 6, 19
_POLL_S = 0.5
_REAPED_WITHIN_S, _REAP_POLL_S = 3.0, 0.02
"""A parent may never reap its child, and the post-mortem must not wait for that."""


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
        with suppress(OSError):  # Linux before 6.15
            if status is None and pidfd is not None and (status := _status_of(pidfd)) is None:
                own = os.dup(pidfd)
                waiting = asyncio.create_task(_await_reaping(own, callback))
                waiting.add_done_callback(lambda _: os.close(own))
                cancels.append(partial(_cancel, waiting))
                return
        callback(status)

    def cancel() -> None:
        for each in cancels:
            each()

    cancels = [_watch(pid, exited)]
    return cancel


def status_in_proc(pid: int, start_time: float) -> int | None:
    """The status of a process that is exiting, or whose parent has yet to reap it."""
    fields = host.proc_file(pid, "stat").rpartition(")")[2].split()
    if len(fields) <= host.EXIT_CODE or not int(fields[_FLAGS]) & _EXITING:
        return None
    if int(fields[_START]) != round(start_time * os.sysconf("SC_CLK_TCK")):
        return None
    if status := int(fields[host.EXIT_CODE]):
        return status
    # Zero is also what is shown too early, and to a reader that may not trace the process.
    return 0 if fields[_STATE] == "Z" and _may_trace(pid) else None


def _may_trace(pid: int) -> bool:
    """Groups and capabilities count too, so ask the kernel, which has the same check here."""
    with suppress(OSError):
        return bool(os.readlink(f"/proc/{pid}/ns/pid"))
    return False


def _status_of(pidfd: int) -> int | None:
    """Anyone may read it, but only once the parent has reaped the process."""
    answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    mask, status = _PIDFD_INFO.unpack(answer)
    return int(status) if mask & _PIDFD_INFO_EXIT else None


async def _await_reaping(pidfd: int, callback: Callable[[int | None], object]) -> None:
    """The loop cannot wait for the pidfd's POLLHUP, as it has been readable since the exit."""
    status, deadline = None, time.monotonic() + _REAPED_WITHIN_S
    with suppress(OSError):
        while (status := _status_of(pidfd)) is None and time.monotonic() < deadline:
            await asyncio.sleep(_REAP_POLL_S)
    callback(status)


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
