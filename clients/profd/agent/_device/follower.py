"""Chooses the devices that get events, and hands the results to all who need them."""

from __future__ import annotations

from time import monotonic
from typing import Any

from profd.agent._device.events import DeviceEvents
from profd.agent._link.link import Link
from profd.agent._process import guard
from profd.agent._process.pytorch import allocator
from profd.agent._process.pytorch.event_queries import devices_with_context
from profd.agent._recorders.kineto import gpu
from profd.agent._recorders.ring.always_on import AlwaysOn
from profd.agent._run_log.run_log import RunLog
from profd.agent._steps.history import History

_ASK_EVERY_S = 1.0


class DeviceFollower:
    """The link thread owns it."""

    def __init__(self, history: History, log: RunLog, link: Link) -> None:
        self.announced: list[int] = []
        """The devices whose health the daemon has been asked to read."""
        self._link = link
        self._history = history
        self._log = log
        self._events: DeviceEvents | None = None
        self._is_unusable = False
        self._devices: list[int] = []
        self._statistics: dict[int, dict[str, Any]] = {}
        self._ask_at = 0.0

    def tick(self, ring: AlwaysOn | None) -> None:
        if self._is_unusable or guard.failure or gpu.runtime_in_use() != "cuda":
            self._history.on_device_step = None
            return
        try:
            self._choose_devices()
            if self._devices and self._devices != self.announced:
                self.announced = self._devices
                uuids = list(map(allocator.ALLOCATOR.uuid, self._devices))
                self._link.send({"devices": {"uuids": uuids}})
            if ring is not None and self._devices and self._events is None:
                self._events = DeviceEvents(ring.native.sample_operators)
                self._history.on_device_step = self._events.on_step
        except (OSError, AttributeError, RuntimeError):  # a CUDA error is the job's to meet
            self._is_unusable = self._events is None
        if ring is not None and self._events is not None:
            self._follow(self._events, ring)

    def backlog(self) -> dict[str, Any] | None:
        return self._events.backlog() if self._events else None

    def _follow(self, events: DeviceEvents, ring: AlwaysOn) -> None:
        events.follow(self._devices, has_no_steps=not self._history.count)
        if reading := events.read():
            since, until, idle, boundaries = reading
            self._history.device.add(boundaries)
            self._log.note_idle_device(since, until, idle)
            own_work = [(each.step - 1, each.own_work) for each in boundaries if each.own_work]
            ring.note_idle_device(since, until, idle, own_work)

    def _choose_devices(self) -> None:
        """Only those that the job works on. A rank often has a stray tensor on another's."""
        if (now := allocator.latest()) is not self._statistics and now:
            before, self._statistics = self._statistics, now
            # The first reading has none to compare with, and a graph's replay allocates nothing.
            grown = [at for at in before if _allocations(now.get(at)) > _allocations(before[at])]
            busiest = max(now, key=lambda at: _allocations(now[at]))
            replays = self._events is not None and self._events.has_replayed()
            self._devices = grown or ([busiest] if replays or not before else [])
        elif not self._history.count and monotonic() >= self._ask_at:
            # Only a step's end may read the allocator.
            self._ask_at, found = monotonic() + _ASK_EVERY_S, list(devices_with_context())
            self._devices = found if len(found) == 1 and not self._log.others_ran_model else []


def _allocations(statistics: dict[str, Any] | None) -> int:
    return int(statistics["allocation"]["all"]["allocated"]) if statistics else 0
