"""The device's figures in a summary: its busy and idle time, by phase."""

from __future__ import annotations

from profd.model.summary import PHASE_TITLES, Device, Phases
from profd.trace._analysis.device.time import DeviceTime
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._model import Mask


def launched_in(rank: RankTime, device: DeviceTime, phase: str) -> Mask:
    return device.launches.found & (rank.phases[phase].find(device.launches.start) >= 0)


def device_summary(rank: RankTime, device: DeviceTime) -> Device:
    collective = device.calls.having(Role.COMM_KERNEL)
    busy = {
        name: int(device.own_time[launched_in(rank, device, name) & ~collective].sum())
        for name in PHASE_TITLES
    }
    busy["communication_ms"] += int(device.own_time[collective].sum())
    busy["other_ms"] += int(device.own_time.sum()) - sum(busy.values())
    idle = {name: (rank.phases[name] & device.idle).total for name in PHASE_TITLES}
    idle["other_ms"] += device.idle.total - sum(idle.values())

    def mean(times: dict[str, int]) -> Phases:
        return Phases(**{name: time / len(rank.lengths) / 1e6 for name, time in times.items()})

    return Device(
        span_us=device.span / 1e3,
        busy_us=device.busy.total / 1e3,
        idle_us=(device.span - device.busy.total) / 1e3,
        compute_us=device.compute.total / 1e3,
        comm_us=device.comm.total / 1e3,
        overlap_us=(device.comm.total - device.exposed.total) / 1e3,
        busy_phases=mean(busy),
        idle_phases=mean(idle),
    )
