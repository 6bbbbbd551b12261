"""Says which limit a process had reached when it died, other than that on memory."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator

from profd._diagnosis.memory import resources
from profd._diagnosis.memory.growth import Growth, lasting_growth
from profd._diagnosis.memory.resources import NEAR_LIMIT, RESOURCES, amount, level
from profd.model._memory import SHARED_MEMORY, Usage
from profd.model._postmortems import OUT_OF_MEMORY, Death
from profd.model._text import duration

_SUDDEN_S = 30.0
_LARGEST_BURST = 4 << 30
"""A loader's batches may take so many bytes between two readings."""
_MAPPED_FILE = (
    "A bus error comes from a mapped file that has been truncated or overwritten, as after "
    "`torch.load(mmap=True)` or `np.memmap`, or whose file system is full."
)
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def about_limits(death: Death) -> Iterator[str]:
    """The call that fails is seldom the one that took them all."""
    if death.cause == OUT_OF_MEMORY or death.signal in _FROM_OUTSIDE:
        return
    error = "SIGBUS" if death.signal == signal.SIGBUS else death.exception + death.first_exception
    known = (usage for usage in death.resources if usage.resource in RESOURCES and usage.used)
    judged = [(_verdict(usage, error), usage) for usage in known]
    # Threads and children have one limit, and what has gained more is what used it up.
    (rank, verdict), usage = max(
        judged, key=lambda pair: (pair[0][0], _gain(pair[1])), default=((0, ""), Usage())
    )
    if not rank:
        yield from [_MAPPED_FILE] * (death.signal == signal.SIGBUS)
        return
    subject = "it" if usage.pid == death.pid else f"its loader worker (pid {usage.pid})"
    yield verdict.format(subject=subject, noun=RESOURCES[usage.resource].noun).capitalize()
    when = f"When last read, {duration(usage.age_s[-1] * 1e3)} before the end,"
    yield f"{when} {level(usage)} were in use."
    if growth := _history(usage):
        yield growth
        threads = [each.thread for each in death.threads] if usage.pid == death.pid else []
        yield from filter(None, [resources.what_they_are(usage, threads)])
        yield resources.advice(usage)
        yield "In the next run, `profctl memory` looks for what holds them."
    else:
        yield "It was not seen to grow: a burst may have taken the rest, or the limit is too low."
        if usage.resource == SHARED_MEMORY:  # a container's is 64 MB by default
            yield RESOURCES[SHARED_MEMORY].advice


def _verdict(usage: Usage, error: str) -> tuple[int, str]:
    """How sure it is that this resource is the cause, and the words for that."""
    resource = RESOURCES[usage.resource]
    is_likely = re.search(resource.likely_errors, error)
    expected = usage.used[-1] + 2 * _last_rate(usage) * (usage.age_s[-1] + 1)
    is_near = usage.limit is not None and expected >= NEAR_LIMIT * usage.limit
    is_explained = is_near and (is_likely or re.search(resource.possible_errors, error))
    if is_explained or re.search(resource.sure_errors, error):
        return 3, "{subject} ran out of {noun}."
    room = (usage.limit or 0) - usage.used[-1]
    if is_likely and (room < _LARGEST_BURST or error != "SIGBUS"):
        return 2, "{subject} may have run out of {noun}."
    if usage.share >= NEAR_LIMIT and _gain(usage) >= 1 and "memory" not in error.lower():
        return 1, "{subject} was near its limit on {noun}, which may be the cause."
    return 0, ""


def _history(usage: Usage) -> str:
    points = [(-age_s, used) for age_s, used in zip(usage.age_s, usage.used, strict=False)]
    growth = lasting_growth(points, least_gain=RESOURCES[usage.resource].least_gain) or Growth()
    if growth.bytes_per_s:
        rate = amount(usage.resource, growth.bytes_per_s)
        return f"That had grown by {rate} a second for the last {growth.seconds:,.0f} s."
    recent = [point for point in points if point[0] >= points[-1][0] - _SUDDEN_S]
    time, least = min(recent, key=lambda point: (point[1], -point[0]))
    if usage.used[-1] - least >= max(RESOURCES[usage.resource].least_gain, usage.used[-1] / 4):
        return f"That had grown from {amount(usage.resource, least)} in the last {-time:,.0f} s."
    return ""


def _last_rate(usage: Usage) -> float:
    """Of its last few readings. A fast leak takes much after the last of them."""
    rows = list(zip(usage.age_s, usage.used, strict=False))[-3:]
    seconds = rows[0][0] - rows[-1][0]
    return max(rows[-1][1] - rows[0][1], 0) / seconds if seconds > 0 else 0.0


def _gain(usage: Usage) -> float:
    """In units of the least that counts."""
    return (usage.used[-1] - min(usage.used)) / RESOURCES[usage.resource].least_gain
