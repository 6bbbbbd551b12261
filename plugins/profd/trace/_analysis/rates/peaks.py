"""The makers' published peaks of common devices, without sparsity."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "fp8")
_PUBLISHED: dict[str, tuple[float, ...]] = {
    # TB/s, and then TFLOP/s for each of the precisions. The first name that matches is used.
    r"V100.SXM": (0.9, 7.8, 15.7, 0, 125, 0),
    r"V100.PCIE": (0.9, 7, 14, 0, 112, 0),
    r"\bT4\b": (0.32, 0, 8.1, 0, 65, 0),
    r"\bA10\b": (0.6, 0, 31.2, 62.5, 125, 0),
    r"\bA100.*80GB PCIe": (1.935, 19.5, 19.5, 156, 312, 0),
    r"\bA100.*, (79|80) GiB": (2.039, 19.5, 19.5, 156, 312, 0),
    r"\bA100.*, (39|40) GiB": (1.555, 19.5, 19.5, 156, 312, 0),
    r"\bL4\b": (0.3, 0, 30.3, 60, 121, 242),
    r"\bL40S\b": (0.864, 0, 91.6, 183, 362, 733),
    r"\bH100 PCIe": (2, 51, 51, 378, 756, 1513),
    r"\bH100 NVL": (3.9, 60, 60, 417, 835, 1671),
    r"\bGH200\b.*144G": (4.9, 67, 67, 495, 989, 1979),
    r"\bGH200\b": (4, 67, 67, 495, 989, 1979),
    r"\bH100\b": (3.35, 67, 67, 495, 989, 1979),
    r"\bH200(?! NVL)": (4.8, 67, 67, 495, 989, 1979),
    r"\bB200\b": (7.7, 37, 75, 1100, 2250, 4500),
    r"\bB300\b": (7.7, 1.2, 75, 1100, 2250, 4500),
    r"\bGB200\b": (8, 40, 80, 1250, 2500, 5000),
    r"\bMI210\b": (1.6, 45.3, 45.3, 0, 181, 0),
    r"\bMI300X\b": (5.3, 163.4, 163.4, 653.7, 1307.4, 2614.9),
}


class Peak(NamedTuple):
    bytes_per_s: float | None
    flops_per_s: Mapping[str, float]
    """By precision. That of "fp16" holds for bfloat16 too."""


def device_properties(metadata: Mapping[str, Any]) -> dict[str, Any]:
    listed = metadata.get("deviceProperties")
    return listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], dict) else {}


def peak_of(metadata: Mapping[str, Any], on_device: bool, given: Peak) -> Peak:
    """What the user has given, or else what is published for the rank's device."""
    properties = device_properties(metadata) if on_device else {}
    name, memory = str(properties.get("name"))[:100], properties.get("totalGlobalMem")
    if isinstance(memory, int):
        name += f", {memory >> 30} GiB"
    matches = (row for pattern, row in _PUBLISHED.items() if re.search(pattern, name))
    bandwidth, *rates = (0.0,) if "MIG" in name else next(matches, (0.0,))
    flops = {key: rate * 1e12 for key, rate in zip(_PRECISIONS, rates, strict=False) if rate}
    return Peak(given.bytes_per_s or bandwidth * 1e12 or None, given.flops_per_s or flops)


def given_peak(flops_per_s: float | None, bytes_per_s: float | None) -> Peak:
    return Peak(bytes_per_s, dict.fromkeys(_PRECISIONS, flops_per_s) if flops_per_s else {})
