"""How long the recent steps took on the device, and for how much of that it was idle."""

from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from profd.agent._shared.protocol import DEVICE_IDLE, DEVICE_STEP

_RECENT_STRETCHES = 100


class Boundary(NamedTuple):
    """A step's start. Times are in nanoseconds, on the monotonic clock."""

    step: int
    on_host: int
    on_device: int
    idle_before: int
    """A running total."""
    since: int
    """Two boundaries have the same if all between them is known."""
    own_work: int
    """For how long the device worked in the step before, until it first reduced gradients."""


class Stretch(NamedTuple):
    """One step, or a few very short ones."""

    steps: range
    on_host: int
    on_device: int
    idle: int


class DevicePace:
    """Only the link thread changes it."""

    def __init__(self, most: int) -> None:
        self.of_step: dict[int, Stretch] = {}
        self.next_step = 0
        """The first that the device is not known to have ended. Zero without device events."""
        self._most = most
        self._last: Boundary | None = None
        self._stretches: deque[Stretch] = deque()

    def add(self, boundaries: Iterable[Boundary]) -> None:
        for end in boundaries:
            start, self._last, self.next_step = self._last, end, end.step
            if start is not None and start.since == end.since:
                host, device, idle = (b - a for a, b in zip(start[1:4], end[1:4], strict=True))
                steps = range(start.step, end.step)[-self._most :]
                self._stretches.append(stretch := Stretch(steps, host, max(device, idle, 1), idle))
                self.of_step.update(dict.fromkeys(steps, stretch))
        while len(self.of_step) > 2 * self._most:
            for step in self._stretches.popleft().steps:
                del self.of_step[step]

    def gauges(self) -> dict[str, float]:
        """Over the recent steps."""
        return gauges_of(list(islice(reversed(self._stretches), _RECENT_STRETCHES)))


def gauges_of(stretches: list[Stretch]) -> dict[str, float]:
    if not (steps := sum(len(each.steps) for each in stretches)):
        return {}
    length, idle = sum(s.on_device for s in stretches), sum(s.idle for s in stretches)
    return {DEVICE_STEP: length / steps / 1e9, DEVICE_IDLE: idle / length}
