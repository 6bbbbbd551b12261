"""Formats quantities for people, in messages and in profctl's tables."""

from __future__ import annotations

import re
import time
from datetime import date


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "-"
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:.2f} s"
    if milliseconds >= 1:
        return f"{milliseconds:.{2 if milliseconds < 10 else 1}f} ms"
    return f"{milliseconds * 1000:.0f} µs"


def rough_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"about {seconds / length:,.0f} {unit}"
    return f"about {seconds:.0f} s"


def time_span(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def clock_time(unix_time: float) -> str:
    """With its date, unless that is today's."""
    today = date.fromtimestamp(unix_time) == date.today()
    return time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def size(byte_count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if byte_count < 1024:
            return f"{byte_count:.0f} {unit}"
        byte_count /= 1024
    return f"{byte_count:.1f} GB"


def percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}"


def without_folders(where: str) -> str:
    """Of a place such as "train (/job/train.py:12)"."""
    return re.sub(r"(?<= \().*/", "", where)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
