"""Reads growth and pace from the curve that an agent reports."""

from __future__ import annotations

from collections.abc import Sequence

from profd.daemon._agents.sanitizing import sanitize
from profd.model._growth import Growth, Point, lasting_growth, points_of
from profd.v1.agent_pb2 import MemoryCurve, MemoryReport

MIN_TOLD_BYTES = 12 << 20
"""Less growth than this, with no holder, is a heap that settles."""
_MAX_READINGS = 400


def points_in(curve: MemoryCurve, sizes: Sequence[int]) -> list[Point]:
    return points_of([sanitize(age) for age in curve.age_s[:_MAX_READINGS]], curve.step, sizes)


def growth_in(curve: MemoryCurve, sizes: Sequence[int]) -> Growth | None:
    return lasting_growth(points_in(curve, sizes))


def pace_in(curve: MemoryCurve, last_s: float) -> float:
    """Steps a second, over the time that a growth was measured in."""
    points = points_in(curve, curve.step)
    recent = [point for point in points if point[0] >= points[-1][0] - last_s]
    seconds = recent[-1][0] - recent[0][0] if recent else 0
    return max(recent[-1][1] - recent[0][1], 0) / seconds if seconds > 0 else 0.0


def used_bytes(report: MemoryReport) -> int:
    """On the host, with its workers."""
    return report.resident_bytes + sum(report.curve.workers_bytes[-1:])
