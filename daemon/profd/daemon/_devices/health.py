"""Gives each process that uses a GPU the gauges of that device's health."""

from __future__ import annotations

import asyncio
import re
import threading
import time
from collections import deque
from contextlib import suppress
from statistics import fmean
from typing import TYPE_CHECKING

from profd._diagnosis import devices
from profd.daemon._agents.registry import Agent
from profd.v1.agent_pb2 import AgentMessage

if TYPE_CHECKING:
    from profd.daemon._devices.nvml import Reading

_INTERVAL_S = 2.0
_RECENT_READINGS = 3
_MAX_DEVICES = 16
_UUID = re.compile(r"[0-9a-f-]{36}")


class _Record:
    """Of one device, since one process began to use it."""

    def __init__(self) -> None:
        self._recent: deque[Reading] = deque(maxlen=_RECENT_READINGS)
        self._errors_before: int | None = None
        self._xid = 0

    def add(self, reading: Reading) -> dict[str, float]:
        self._recent.append(reading)
        self._xid = self._xid or reading.xid  # later ones mostly follow from the first
        found = {
            devices.HEAT: fmean(each.is_hot for each in self._recent),
            devices.POWER: fmean(each.lacks_power for each in self._recent),
            devices.XID: self._xid,
        }
        if clocks := [each.clock_ratio for each in self._recent if each.clock_ratio]:
            found[devices.CLOCK] = fmean(clocks)
        if reading.ecc_errors is not None:
            if self._errors_before is None:
                self._errors_before = reading.ecc_errors
            found[devices.ECC] = max(reading.ecc_errors - self._errors_before, 0)
        if reading.processes:
            found[devices.OTHERS] = reading.processes - 1
        return found


class Health:
    """A listener of the registry's. Its thread calls NVML, and nothing ever waits for that."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._records: dict[Agent, dict[str, _Record]] = {}
        self._wanted: frozenset[str] = frozenset()
        self._thread = threading.Thread(target=self._follow, name="nvml", daemon=True)

    def on_join(self, agent: Agent) -> None:
        pass

    def on_message(self, agent: Agent, message: AgentMessage, files: list[int]) -> None:
        if message.HasField("devices"):
            known, agent.uses_device = self._records.get(agent, {}), True
            uuids = (f"GPU-{u}" for u in message.devices.uuids[:_MAX_DEVICES] if _UUID.fullmatch(u))
            self._records[agent] = {uuid: known.get(uuid) or _Record() for uuid in uuids}
            self._wanted = frozenset().union(*self._records.values())
            if self._thread.ident is None:
                self._thread.start()

    def on_leave(self, agent: Agent) -> None:
        if self._records.pop(agent, None):
            self._wanted = frozenset().union(*self._records.values())

    def _follow(self) -> None:
        from pynvml import NVMLError  # only a daemon with GPU jobs pays for these

        from profd.daemon._devices.nvml import Nvml

        with suppress(NVMLError, RuntimeError):  # there is no driver, or the daemon has stopped
            while True:
                if self._wanted:
                    nvml = Nvml()
                    while wanted := self._wanted:
                        self._loop.call_soon_threadsafe(self._note, nvml.read(wanted))
                        nvml.wait(_INTERVAL_S)
                    nvml.close()
                time.sleep(_INTERVAL_S / 4)

    def _note(self, readings: dict[str, Reading]) -> None:
        """A process with several devices gets the worst of each figure."""
        for agent, records in self._records.items():
            worst: dict[str, float] = {}
            for uuid in records.keys() & readings.keys():
                for name, value in records[uuid].add(readings[uuid]).items():
                    choose = min if name == devices.CLOCK else max
                    worst[name] = choose(value, worst.get(name, value))
            agent.set_health(worst)
