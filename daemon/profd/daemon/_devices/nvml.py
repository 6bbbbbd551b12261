"""Every call to NVML. Any of them may block for good on a broken device."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml
from pynvml import NVMLError

_OFF_THE_BUS = 79
_IDLE = 0x1
_POWER = 0x4 | 0x80
_HEAT = 0x20 | 0x40
"""NVML's reasons for a lower clock."""


class Reading(NamedTuple):
    """None stands for what the device does not tell."""

    clock_ratio: float | None
    """Of its top clock. An idle device has none, since it lowers its clock by itself."""
    is_hot: bool
    lacks_power: bool
    ecc_errors: int | None
    """Those that could not be corrected, since the driver was loaded."""
    processes: int | None
    xid: int
    """The error that the driver has reported since the last reading, or zero."""


class Nvml:
    """While it is open, the devices cannot be reset. Raises NVMLError if there is no driver."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._handles: dict[str, Any] = {}
        self._xids: dict[str, int] = {}
        self._events = _or_none(pynvml.nvmlEventSetCreate)

    def close(self) -> None:
        with suppress(NVMLError):
            if self._events is not None:
                pynvml.nvmlEventSetFree(self._events)
            pynvml.nvmlShutdown()

    def wait(self, seconds: float) -> None:
        """Returns early if a device reports an error, as its job is about to die of it."""
        end = time.monotonic() + seconds
        try:
            event = pynvml.nvmlEventSetWait_v2(self._events, int(seconds * 1e3))
            self._xids[pynvml.nvmlDeviceGetUUID(event.device)] = event.eventData
        except NVMLError:
            time.sleep(max(end - time.monotonic(), 0))

    def read(self, uuids: Collection[str]) -> dict[str, Reading]:
        """Leaves out a device that NVML does not know, such as a MIG instance."""
        for uuid in set(uuids).difference(self._handles):
            with suppress(NVMLError):
                self._handles[uuid] = handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                errors = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(handle, errors, self._events)
        return {uuid: self._read(uuid) for uuid in uuids if uuid in self._handles}

    def _read(self, uuid: str) -> Reading:
        handle, xid = self._handles[uuid], self._xids.pop(uuid, 0)
        try:
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        except NVMLError as error:
            reasons = _IDLE
            xid = _OFF_THE_BUS if error.value == pynvml.NVML_ERROR_GPU_IS_LOST else xid
        clock = _or_none(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM)
        top = _or_none(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM)
        kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        processes = _or_none(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return Reading(
            clock_ratio=clock / top if clock and top and not reasons & _IDLE else None,
            is_hot=bool(reasons & _HEAT),
            lacks_power=bool(reasons & _POWER),
            ecc_errors=_or_none(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind),
            processes=len(processes) if processes else None,  # a container may see none
            xid=xid,
        )


def _or_none(ask: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return ask(*arguments)
    except NVMLError:
        return None
