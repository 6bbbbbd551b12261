"""What the kernel says that a process's threads are doing, and whom they wait for."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from profd import host

RUNNING, SLEEPING, UNINTERRUPTIBLE, STOPPED = "running", "sleeping", "uninterruptible", "stopped"

# The calls that can wait, with their numbers on x86-64 and on aarch64.
_ON_FILE = {
    "read": (0, 63),
    "write": (1, 64),
    "pread": (17, 67),
    "pwrite": (18, 68),
    "readv": (19, 65),
    "writev": (20, 66),
    "ioctl": (16, 29),
    "fsync": (74, 82),
    "fdatasync": (75, 83),
    "flock": (73, 32),
    "fcntl": (72, 25),
    "close": (3, 57),
    "connect": (42, 203),
    "accept": (43, 202),
    "accept4": (288, 242),
    "sendto": (44, 206),
    "recvfrom": (45, 207),
    "sendmsg": (46, 211),
    "recvmsg": (47, 212),
    "getdents": (217, 61),
}
_OTHERS = {
    "futex": (202, 98),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect": (270, 72),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),
    "openat": (257, 56),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "pause": (34, None),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_NAMES = {} if _COLUMN is None else {n[_COLUMN]: name for name, n in (_ON_FILE | _OTHERS).items()}
_STATES = {"R": RUNNING, "D": UNINTERRUPTIBLE, "T": STOPPED, "t": STOPPED}
_STREAMS = {0: "stdin", 1: "stdout", 2: "stderr"}
_CALL = re.compile(r"([0-9]{1,4}) 0x([0-9a-f]{1,16}) ")
_MAX_DESCRIPTORS = 4096


class Activity(NamedTuple):
    state: str
    call: str = ""
    file: str = ""
    pids: tuple[int, ...] = ()
    """The processes that could end the call."""


def cpu_times(pid: int) -> dict[int, int]:
    """In nanoseconds, by thread id."""
    read = ((tid, host.proc_file(pid, f"task/{tid}/schedstat")) for tid in host.thread_ids(pid))
    return {tid: int(text.split()[0]) for tid, text in read if text}


def inner_id(pid: int) -> int:
    """A process's or a thread's id as it sees that itself, which differs in a container."""
    return int((host.status_field(pid, "NSpid").split() or [str(pid)])[-1])


def activity(pid: int, tid: int, system_call: str, family: Iterable[int]) -> Activity:
    """`system_call` is the text of the thread's file in /proc, if the process has read its own.

    Only `family` is searched for the other end of a pipe.
    """
    letter = host.proc_file(pid, f"task/{tid}/stat").rpartition(")")[2][1:2]
    state = _STATES.get(letter, SLEEPING if letter else "")
    call = _CALL.match(system_call or host.proc_file(pid, f"task/{tid}/syscall"))
    if not call or not (name := _NAMES.get(int(call[1]))):
        # With no ptrace rights, the kernel still names its own function that waits.
        return Activity(state, host.proc_file(pid, f"task/{tid}/wchan").strip("0_\n"))
    first = int(call[2], 16) & 0xFFFFFFFF
    if name == "wait4":
        return Activity(state, name, pids=tuple(p for p in family if inner_id(p) == first))
    file = _link(pid, first) if name in _ON_FILE else ""
    stream = _STREAMS.get(first, "") if file else ""
    if name in ("flock", "fcntl"):
        return Activity(state, name, file, _lock_holders(pid, first))
    if file.startswith("pipe:"):
        wanted = os.O_WRONLY if "read" in name else os.O_RDONLY
        if pids := tuple(each for each in family if _has_end(each, file, wanted)):
            return Activity(state, name, file, pids)
    return Activity(state, name, f"{stream}, {file}" if stream else file)


def _link(pid: int, descriptor: int | str) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return ""


def _descriptor_field(pid: int, descriptor: int | str, field: str) -> str:
    info = host.proc_file(pid, f"fdinfo/{descriptor}")
    return info.partition(f"\n{field}:")[2].partition("\n")[0].strip()


def _has_end(pid: int, pipe: str, mode: int) -> bool:
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd")[:_MAX_DESCRIPTORS]:
            flags = _link(pid, descriptor) == pipe and _descriptor_field(pid, descriptor, "flags")
            if flags and int(flags, 8) & os.O_ACCMODE == mode:
                return True
    return False


def _lock_holders(pid: int, descriptor: int) -> tuple[int, ...]:
    """Each lock is listed with those that wait for it. The file's own `stat` might never return."""
    inode, holders, holder = _descriptor_field(pid, descriptor, "ino"), [], 0
    with suppress(OSError):
        for fields in map(str.split, Path("/proc/locks").read_text().splitlines()):
            owner, file = int(fields[-4]), fields[-3]
            if fields[1] != "->":
                holder = owner
            elif owner == pid and holder > 0 and (not inode or file.endswith(f":{inode}")):
                holders.append(holder)
    return tuple(holders)
