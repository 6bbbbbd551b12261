"""Shows any gauge by its name, and formats it by the unit at the end of that name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from profd._diagnosis import devices
from profd.agent._shared.protocol import DEVICE_IDLE, DEVICE_STEP
from profd.agent._shared.protocol import MEMORY as MEMORY
from profd.model import Process
from profd.model._text import duration, percent, size

_HEADINGS = {
    DEVICE_STEP: "GPU step",
    DEVICE_IDLE: "GPU idle",
    devices.CLOCK: "GPU clock",
    devices.HEAT: "Too hot",
    devices.POWER: "At power limit",
    devices.ECC: "ECC errors",
    devices.XID: "Xid",
    devices.OTHERS: "Sharing it",
}
"""These come first, in this order."""


def extra_gauges(process: Process) -> dict[str, float]:
    """The latest reading of each gauge other than memory."""
    return {gauge.name: gauge.value for gauge in process.gauges if gauge.name != MEMORY}


def gauge_names(processes: Iterable[Process]) -> list[str]:
    """A device's health gets a column only where there is something to see."""
    readings = (each for process in processes for each in extra_gauges(process).items())
    names = {name for name, value in readings if value or name not in devices.DESCRIPTIONS}
    return [*(name for name in _HEADINGS if name in names), *sorted(names.difference(_HEADINGS))]


def gauge_headings(names: Sequence[str]) -> list[str]:
    return [f">{heading_of(name)}" for name in (MEMORY, *names)]


def heading_of(name: str) -> str:
    return "Memory" if name == MEMORY else _HEADINGS.get(name, name)


def gauge_cells(process: Process, names: Sequence[str]) -> list[str | None]:
    """The process's cells for the columns of `gauge_headings`."""
    readings = extra_gauges(process)
    memory = size(process.memory_bytes) if process.memory_bytes else None
    return [memory, *(format_gauge(n, readings[n]) if n in readings else None for n in names)]


def format_gauge(name: str, value: float) -> str:
    sign = "-" * (value < 0)
    if name.endswith("_bytes"):
        return sign + size(abs(value))
    if name.endswith("_seconds"):
        return sign + duration(abs(value) * 1e3)
    return percent(value) if name.endswith("_ratio") else f"{value:g}"
