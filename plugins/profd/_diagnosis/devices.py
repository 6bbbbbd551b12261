"""The gauges of a GPU's health, and what they say of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from profd.model import Gauge
from profd.model._text import plural

CLOCK = "device_clock_ratio"
HEAT = "device_heat_throttled_ratio"
POWER = "device_power_throttled_ratio"
ECC = "device_ecc_errors_total"
XID = "device_xid"
OTHERS = "device_other_processes"
DESCRIPTIONS = {
    CLOCK: "The GPU's clock while it works, as a share of its top clock.",
    HEAT: "The share of the time for which heat lowers its clock.",
    POWER: "The share of the time for which its power limit does.",
    ECC: "Its memory errors that could not be corrected, while this process has used it.",
    XID: "The number of the first error that the driver has reported for it since then, or zero.",
    OTHERS: "The other processes that have a context on it.",
}

USUAL_CLOCK = 0.9
_LOW_CLOCK = 0.6
"""Large products alone bring a healthy device to its power limit, and its clock down to here."""
_XIDS = {
    13: "a fault in a kernel",
    31: "a kernel's illegal access to memory",
    43: "a fault in a kernel",
    48: "a memory error that could not be corrected",
    74: "an error of NVLink",
    79: "it has fallen off the bus",
    94: "a memory error that could not be corrected",
    95: "a memory error that could not be corrected",
    119: "its firmware does not answer",
}


def readings(gauges: Iterable[Gauge]) -> dict[str, float]:
    return {gauge.name: gauge.value for gauge in gauges}


def throttling(health: Mapping[str, float]) -> str:
    """To follow "its GPU". Empty if its clock is as high as can be expected."""
    clock, is_hot = health.get(CLOCK, 1), health.get(HEAT, 0) > 0.5
    if not 0 < clock < (USUAL_CLOCK if is_hot else _LOW_CLOCK):
        return ""
    why = "heat" if is_hot else "its power limit" if health.get(POWER, 0) > 0.5 else ""
    pace = f"runs at {clock:.0%} of its top clock"
    return f"is throttled by {why}, and {pace}" if why else pace


def faults(health: Mapping[str, float]) -> str:
    """To follow "its GPU". Empty if it has had none."""
    found = []
    if xid := int(health.get(XID, 0)):
        found.append(f"Xid {xid}" + (f" ({_XIDS[xid]})" if xid in _XIDS else ""))
    if errors := int(health.get(ECC, 0)):
        found.append(plural(errors, "uncorrected ECC error"))
    return f"has reported {' and '.join(found)}" if found else ""
