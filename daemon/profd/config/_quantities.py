"""Parses durations and sizes, such as `500ms` and `2GB`."""

from __future__ import annotations

import re

from profd.model import Invalid

_QUANTITY = re.compile(r"\s*(-?(?:\d{1,15}(?:\.\d*)?|\.\d+))\s*([a-z]*)\s*", re.ASCII)
_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024 ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix in ("", "b", "i", "ib")
}


def parse_duration(text: str) -> float:
    """Seconds, from `500ms`, `2s`, `5m`, `1h` or a bare number of seconds."""
    match = _QUANTITY.fullmatch(text.lower())
    if match is None or match[2] not in _SECONDS:
        raise Invalid(f"{text!r} is not a duration. Write it like 500ms, 2s or 5m.")
    return float(match[1]) * _SECONDS[match[2]]


def parse_size(text: str) -> int:
    """Bytes, from `500MB`, `2G` or a bare number of bytes. A kilobyte is 1,024 bytes."""
    match = _QUANTITY.fullmatch(text.lower())
    if match is None or match[2] not in _BYTES:
        raise Invalid(f"{text!r} is not a size. Write it like 500MB or 2GB.")
    return int(float(match[1]) * int(_BYTES[match[2]]))
