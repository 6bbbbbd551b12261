"""A job that switches the whole flight recorder off and on, and times its steps under each.

Two processes differ by more than the recorder costs, so both sides must come from one.
"""

import ctypes
import json
import os
import sys
import time

import torch

from benchmarks import job

BLOCK_S = 0.2
LIBC = ctypes.CDLL(None)
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Or malloc returns 130 MB in some of distilgpt2's steps, and the next take a third longer."""
    LIBC.mallopt(M_TRIM_THRESHOLD, -1)
    LIBC.mallopt(M_MMAP_MAX, 0)


def resident_mb() -> float:
    """With shared memory, and without mapped files or what malloc holds free."""
    LIBC.malloc_trim(0)
    with open("/proc/self/status") as file:
        return (
            sum(int(line.split()[1]) for line in file if line.startswith(("RssAnon", "RssShmem")))
            / 1024
        )


def mean_step_ms(step: job.Step, until: float) -> float:
    began, count = time.monotonic(), 0
    while not count or time.monotonic() < until:
        step()
        count += 1
    return (time.monotonic() - began) / count * 1e3


def main(model: str, rounds: str) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    step = getattr(job, model)()
    mean_step_ms(step, time.monotonic() + 3)
    before = resident_mb()
    from profd import agent
    from profd.agent import _runtime

    agent.start()
    history, ring = _runtime.agent.history, _runtime.agent._backend.flight.ring
    log, samples = _runtime.agent.log, _runtime.agent._background
    device = _runtime.agent._device
    mean_step_ms(step, time.monotonic() + 6)
    early, pairs = resident_mb() - before, []
    mean_step_ms(step, time.monotonic() + 2)
    for _ in range(int(rounds)):
        end = time.monotonic() + BLOCK_S
        ring.tick = lambda end=end: max(end - time.monotonic(), 0) + BLOCK_S / 2
        history.on_step = history.on_device_step = None
        device.tick = lambda _: None
        log.tick = lambda: None
        samples.interval_ns = lambda: 0
        ring.facts.tick = lambda *_: BLOCK_S
        ring.native.stop()
        ring._journal.collections.stop()
        off = mean_step_ms(step, end)

        ring.native.start(ring.mapping.address)
        ring._journal.collections.start()
        ring._counts = (1, 0, time.monotonic_ns())
        ring.native.set_share(int(ring.operator_share * 2**32))
        ring.native.step(history.count)
        history.on_step = ring.native.step
        del ring.tick, log.tick, samples.interval_ns, ring.facts.tick, device.tick
        if events := device._events:
            events._set_share(events._share)
            events._shared.devices, history.on_device_step = 1, events.on_step
        pairs.append((mean_step_ms(step, time.monotonic() + BLOCK_S), off))
    memory = max(early, resident_mb() - before)
    figures = {"pairs": pairs, "memory_mb": memory, "share": ring.operator_share}
    os.write(1, f"figures {json.dumps(figures)}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
