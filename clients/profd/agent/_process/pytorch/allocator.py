"""Every question to CUDA's caching allocator. Tests on a CPU replace `ALLOCATOR`."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from profd.agent._process import guard


class Allocator:
    def is_in_use(self) -> bool:
        """False in a forked child, whose copy of the allocator's lock may be held for ever.

        Another back end's statistics would call CUDA. The native one only copies its counters.
        """
        cuda = sys.modules.get("torch.cuda")
        if not getattr(cuda, "_initialized", False) or not cuda or not cuda.is_initialized():
            return False
        return bool(cuda.get_allocator_backend() == "native")

    def statistics(self) -> list[dict[str, Any]]:
        """By device."""
        native = sys.modules["torch"]._C
        return [native._cuda_memoryStats(index) for index in range(native._cuda_getDeviceCount())]

    def capacity(self, device: int) -> int:
        return int(sys.modules["torch.cuda"].get_device_properties(device).total_memory)

    def has_history(self) -> bool:
        return bool(sys.modules["torch"]._C._cuda_isHistoryEnabled())

    def record_stacks(self, on: bool) -> None:
        """Only those of blocks that are in use, and only Python's: C++ frames are slow to name."""
        record = sys.modules["torch.cuda"].memory._record_memory_history
        record("state", context="state", stacks="python", max_entries=1) if on else record(None)

    def snapshot(self) -> Any:
        return sys.modules["torch.cuda"].memory._snapshot()


ALLOCATOR = Allocator()
_used: dict[int, dict[str, Any]] = {}
"""The last statistics of the devices that the job has used."""


@guard.shield
def read() -> None:
    """On the training thread. Another would wait for the allocator's lock with the GIL held."""
    global _used
    # A CUDA error is the job's, and it will meet it itself. The rest come from an unknown torch.
    with suppress(RuntimeError, AttributeError, KeyError, TypeError):
        every = enumerate(ALLOCATOR.statistics())
        _used = {at: each for at, each in every if each["reserved_bytes"]["all"]["allocated"]}


def total(name: str, part: str = "") -> int | None:
    """One statistic, over the devices that the job has used. None if there are none."""
    devices = _used.values() if ALLOCATOR.is_in_use() else ()
    found = [each[name]["all"][part] if part else each[name] for each in devices]
    return sum(found) if found else None


def latest() -> dict[int, dict[str, Any]]:
    """By device. It is a new object after each `read`."""
    return _used


def capacity() -> int:
    return sum(map(ALLOCATOR.capacity, _used)) if ALLOCATOR.is_in_use() else 0
