"""Figures of the process that are read about once a second, and kept with each step.

To add one, add a row to `GAUGES`. It then appears in `profctl top`, in `profctl steps` and, as
`profd_process_NAME`, in the metrics. End its name with its unit:
`_bytes`, `_seconds`, `_ratio`, or `_total` for a count.
"""

from __future__ import annotations

import math
import os
import posix
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from profd.agent._process import guard
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.pytorch import allocator
from profd.agent._shared.protocol import DEVICE_IDLE, DEVICE_STEP, SHARED, WORKERS
from profd.agent._shared.protocol import MEMORY as MEMORY

DEVICE_ALLOCATED = "device_allocated_bytes"

from_daemon: dict[str, float] = {}
"""The readings that the daemon takes from outside."""


class Gauge:
    def __init__(self, description: str, read: Callable[[], float | None] = lambda: None) -> None:
        """`read` runs on the link thread, and must be quick. It returns None if it cannot tell.

        Without it, the gauge is one that the step history works out.
        """
        self.description = description
        self.read = read


_statm: Descriptor | None = None


def resident_bytes() -> int | None:
    return found[0] if (found := _read_statm()) else None


def anonymous_bytes() -> int | None:
    """Without mapped files, which the kernel can drop, and shared memory."""
    return found[0] - found[1] if (found := _read_statm()) else None


def _read_statm() -> tuple[int, int] | None:
    global _statm
    try:
        # The file stays open. Closing a descriptor every second would sooner or later race with a
        # job that closes all descriptors and opens its own.
        _statm = _statm or Descriptor(posix.open("/proc/self/statm", os.O_RDONLY))
        pages, size = os.pread(_statm.fileno(), 100, 0).split(), os.sysconf("SC_PAGE_SIZE")
        return int(pages[1]) * size, int(pages[2]) * size
    except (OSError, ValueError, IndexError) as error:
        if guard.raised_by_signal_handler(error):  # a capture also asks on the job's thread
            raise
        close_files()
        return None


def close_files() -> None:
    """A forked child must call this, because the open file still describes its parent."""
    global _statm
    statm, _statm = _statm, None
    if statm is not None:
        statm.close()


def _of_device(description: str, *statistic: str) -> Gauge:
    return Gauge(description, partial(allocator.total, *statistic))


GAUGES = {
    MEMORY: Gauge("Resident memory.", resident_bytes),
    WORKERS: Gauge(
        "The pages that only its loader workers have.", partial(from_daemon.get, WORKERS)
    ),
    SHARED: Gauge("Its and its workers' shared memory.", partial(from_daemon.get, SHARED)),
    DEVICE_STEP: Gauge("A step's mean time on the device."),
    DEVICE_IDLE: Gauge("The share of the time for which the device waits for the host."),
    DEVICE_ALLOCATED: _of_device("CUDA memory in tensors.", "allocated_bytes", "current"),
    "device_reserved_bytes": _of_device(
        "CUDA memory in torch's cache too.", "reserved_bytes", "current"
    ),
    "device_peak_bytes": _of_device("The most CUDA memory in tensors.", "allocated_bytes", "peak"),
    "device_retries_total": _of_device(
        "How often the cache was emptied to retry.", "num_alloc_retries"
    ),
}


def read_all() -> dict[str, float]:
    """Leaves out a gauge that fails, and a value that JSON cannot hold."""
    readings = {}
    for name, gauge in GAUGES.items():
        with suppress(Exception):
            if (value := gauge.read()) is not None and math.isfinite(value):
                readings[name] = value
    return readings
