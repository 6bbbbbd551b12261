"""Joins buckets into wider ones. Steps, time and lines are all kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import inf

from profd.model import Bucket
from profd.model._history import LineTime

MAX_LINES = 64
OTHER_LINES = "other lines"
"""The state of the time of all lines beyond those."""


def line_times(times: Mapping[tuple[str, str], float], scale: float = 1) -> tuple[LineTime, ...]:
    """From seconds by place and state. The longest comes first."""
    ordered = sorted(times.items(), key=lambda each: (each[0][1] == OTHER_LINES, -each[1]))
    found = [LineTime(*key, seconds * scale) for key, seconds in ordered[:MAX_LINES]]
    if rest := sum(seconds for _, seconds in ordered[MAX_LINES:]):
        found.append(LineTime("", OTHER_LINES, rest * scale))
    return tuple(found)


def join(buckets: Sequence[Bucket]) -> Bucket:
    if len(buckets) == 1:
        return buckets[0]
    times: dict[tuple[str, str], float] = defaultdict(float)
    for bucket in buckets:
        for line in bucket.lines:
            times[line.where, line.state] += line.seconds
    steps, seconds = sum(b.steps for b in buckets), sum(b.seconds for b in buckets)
    waits = [(b.core_wait_s, b.seconds) for b in buckets if b.core_wait_s is not None]
    watched = sum(length for _, length in waits)
    return Bucket(
        start=buckets[0].start,
        seconds=seconds,
        step=buckets[0].step,
        steps=steps,
        typical_ms=sum(b.typical_ms * b.steps for b in buckets) / max(steps, 1),
        long_steps=sum(b.long_steps for b in buckets),
        longest_ms=max(b.longest_ms for b in buckets),
        input_s=sum(b.input_s for b in buckets),
        core_wait_s=seconds * sum(w for w, _ in waits) / watched if 2 * watched > seconds else None,
        captured_s=sum(b.captured_s for b in buckets),
        samples=sum(b.samples for b in buckets),
        lines=line_times(times),
        gauges=next((b.gauges for b in reversed(buckets) if b.gauges), ()),
    )


def groups(buckets: Iterable[Bucket], width_s: float) -> Iterator[list[Bucket]]:
    """Each is at least about this long, unless a gap or the last bucket ends it."""
    group: list[Bucket] = []
    length = 0.0
    for bucket in buckets:
        is_full = length + min(bucket.seconds, width_s) / 2 >= width_s
        if group and (is_full or bucket.step != group[-1].step + group[-1].steps):
            yield group
            group, length = [], 0
        group.append(bucket)
        length += bucket.seconds
    if group:
        yield group


def regroup(buckets: Sequence[Bucket], count: int) -> list[Bucket]:
    """Into about this many, or fewer."""
    return list(map(join, groups(buckets, sum(each.seconds for each in buckets) / count)))


def aged(buckets: Iterable[Bucket], width_s: float) -> list[Bucket]:
    """Those that begin in the same stretch of the clock are joined."""
    cells = (cell for _, cell in groupby(buckets, lambda bucket: bucket.start // width_s))
    return [join(group) for cell in cells for group in groups(cell, inf)]
