"""Times a turn's steps: on the device if there is one, since the host may run ahead of it."""

from __future__ import annotations

from itertools import pairwise
from time import monotonic_ns
from typing import Any

import torch


class StepClock:
    def __init__(self) -> None:
        self.device: int | None = None
        self._times: list[int] = []
        self._events: list[Any] = []
        """One for each of the times, and any that longer turns have left."""

    def mark(self) -> bool:
        """Note a step's edge. False while a graph is being captured, when nothing may wait."""
        if self.device is None and not self._times:
            self.device = _main_device()
        if self.device is not None:
            if torch.cuda.is_current_stream_capturing():
                return False
            if len(self._events) == len(self._times):
                self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[len(self._times)].record(torch.cuda.current_stream(self.device))
        self._times.append(monotonic_ns())
        return True

    def take(self) -> list[int]:
        """Each step's nanoseconds. It waits for the devices, which the other side needs next."""
        times, self._times = self._times, []
        if self.device is None:
            return [end - start for start, end in pairwise(times)]
        for device in _used_devices():
            torch.cuda.synchronize(device)
        return [int(a.elapsed_time(b) * 1e6) for a, b in pairwise(self._events[: len(times)])]

    def device_peaks(self) -> dict[str, int]:
        return {f"peak on cuda:{at}": torch.cuda.max_memory_allocated(at) for at in _used_devices()}

    def device_share(self) -> float:
        """The most that it has taken of a device's memory."""
        total = (torch.cuda.get_device_properties(at).total_memory for at in _used_devices())
        taken = map(torch.cuda.max_memory_reserved, _used_devices())
        return max((part / whole for part, whole in zip(taken, total, strict=True)), default=0.0)


def _used_devices() -> list[int]:
    """A call on any other would make a context there."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [at for at in range(count) if torch.cuda.max_memory_reserved(at)]


def _main_device() -> int | None:
    return max(_used_devices(), key=torch.cuda.max_memory_reserved, default=None)
