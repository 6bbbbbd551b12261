"""Finds out why the link thread woke late: a thread held the GIL, or the process was paused."""

import resource
import sys
from time import monotonic_ns, process_time_ns
from typing import NamedTuple

from profd.agent._process.threads import cpu_time_ns
from profd.agent._shared.samples import OTHER_GIL, OWN_GIL, PAUSED

_MAX_THREADS = 64


class Reading(NamedTuple):
    time: int
    wakeups: int
    """How often this thread has woken. Zero on a kernel that does not count it."""
    process_cpu: int
    threads: dict[int, int]
    """The CPU time of each Python thread, by its ident."""


def read(listed: dict[int, tuple[int, str]]) -> Reading:
    """Read these threads' CPU clocks, with calls that never release the GIL."""
    some = list(listed.items())[:_MAX_THREADS]
    threads = {ident: time for ident, (tid, _) in some if tid and (time := cpu_time_ns(tid))}
    wakeups = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return Reading(monotonic_ns(), wakeups, process_time_ns(), threads)


def cause(before: Reading, after: Reading, late: int, training: int) -> tuple[str, int]:
    """Why the link thread was `late` ns late, and which thread held the GIL (0 if unknown)."""
    # A thread that waits for the GIL wakes at every switch interval. One that was late and never
    # woke was not running, and neither was the rest of the process.
    woken = (after.wakeups - before.wakeups) * sys.getswitchinterval() * 1e9
    if after.wakeups and woken < late / 4:
        return PAUSED, 0
    used = {ident: time - before.threads.get(ident, 0) for ident, time in after.threads.items()}
    if used.get(training, late) < late / 10:
        busiest = max(used, key=used.__getitem__)
        threshold = max(late / 20, 3 * used[training])  # on a busy machine it gets little CPU
        if used[busiest] > threshold:
            return OTHER_GIL, busiest
        ended = before.threads.keys() - used.keys()
        if ended and after.process_cpu - before.process_cpu > threshold:
            return OTHER_GIL, 0
    return OWN_GIL, training
