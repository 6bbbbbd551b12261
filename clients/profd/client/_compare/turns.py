"""Times one turn, and says how much of it other programs took."""

from __future__ import annotations

import mmap
import os
import time
from functools import cache
from typing import NamedTuple

import psutil

from profd.client._compare.launch import Launch
from profd.client._compare.reports import Grant

_TICKS_S = 0.025
"""The kernel counts CPU time in ticks of 10 ms, so less than this may be nobody's."""
_BUSY_SHARE = 0.1


class Turn(NamedTuple):
    first: int
    """The number of its first timed step."""
    lengths: list[int]
    """In nanoseconds."""
    machine_share: float
    """Of that time, how much the job waited for a core that another program had."""
    is_busy: bool
    """Whether other programs took a notable part of the cores."""
    memory: dict[str, int]
    fault_s: float = 0.0
    """About how much of a step goes to page faults."""


def take_turn(launch: Launch, run_in: int, steps: int, losses: bool = True) -> Turn:
    """The first `run_in` steps are not timed: caches are cold, and queues too empty or too full."""
    first, own_before = launch.step + run_in, launch.family.cpu_s()
    cores = os.sched_getaffinity(0)
    began, idle_before = time.monotonic(), _idle_s(cores)
    reports = launch.run(Grant(first + steps, timed_from=first, losses=losses))
    if not reports or (count := reports[0].step - first) <= 0:
        return Turn(first, [], 0, False, {})
    capacity = len(cores) * (time.monotonic() - began)
    used, own = capacity - (_idle_s(cores) - idle_before), launch.family.cpu_s() - own_before
    # An ended launch's processes can no longer be asked for their CPU time.
    foreign = 0 if launch.has_ended else max(used - own - _TICKS_S, 0)

    leader, peers = reports[0], [each for each in reports if each.step == reports[0].step]
    lengths = leader.lengths[-count:]
    # What a slower rank does after its last collective would otherwise fall between turns.
    lengths[-1] += max(sum(each.lengths[-count:]) for each in peers) - sum(lengths)
    waited = 0.0 if leader.on_device else leader.waited / max(leader.wall, 1)
    # The wait for the job's own threads and workers is the job's.
    rivals = max(own - leader.ran / max(leader.wall, 1) * capacity / len(cores) - _TICKS_S, 0)
    share = waited * (foreign / (foreign + rivals) if rivals else 1)
    memory = {name: max(each.memory.get(name, 0) for each in reports) for name in leader.memory}
    is_busy = share > _BUSY_SHARE / 2 or foreign > _BUSY_SHARE * capacity
    fault_s = leader.faults * _fault_s() / count
    return Turn(first, lengths, min(share, 0.99), is_busy, memory, fault_s)


@cache
def _fault_s() -> float:
    """The price of a fresh page on this machine. Virtual machines and sandboxes differ tenfold."""
    times, pages = [], 512
    for _ in range(5):
        began = time.thread_time()
        # Below the size of a huge page, so that each small one is a fault.
        for _ in range(pages // 32):
            with mmap.mmap(-1, 32 * mmap.PAGESIZE, mmap.MAP_PRIVATE) as block:
                block[:: mmap.PAGESIZE] = bytes(32)
        times.append(time.thread_time() - began)
    return min(times) / pages


def _idle_s(cores: set[int]) -> float:
    """psutil leaves out cores that are offline, and then the later ones cannot be told apart."""
    times = psutil.cpu_times(percpu=True)
    return sum(each.idle + each.iowait for at, each in enumerate(times) if at in cores)
