"""Ends a process in which only the agent's threads are left.

A process exits with its last thread. That is how a child ends if a thread forked it, and then
returns. The agent's threads would keep it alive for ever.
"""

from __future__ import annotations

import os
from time import monotonic

from profd.agent._process import threads

_CHECK_EVERY_S = 0.9
_STATE, _THREADS = 0, 17

helpers: dict[int, int] = {}
"""By pid: how many threads libraries have started there for the agent."""
_due = 0.0


def exit_if_alone() -> None:
    """On the link thread."""
    global _due
    if monotonic() < _due:
        return
    _due = monotonic() + _CHECK_EVERY_S
    first_thread_lives = os.access("/proc/self/exe", os.F_OK)
    if not first_thread_lives and _job_has_no_thread():
        import ctypes  # slow to import

        ctypes.CDLL(None).exit(0)


def _job_has_no_thread() -> bool:
    ours = sum(map(bool, threads.own_idents)) + helpers.get(os.getpid(), 0)
    try:
        with open("/proc/self/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return False
    return fields[_STATE] == b"Z" and int(fields[_THREADS]) - 1 <= ours
