"""Keeps a run's list of changes up to date as its buckets come."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from profd._diagnosis.frames import same_function
from profd._diagnosis.history import wording
from profd._diagnosis.history.detection import LOOKS_PER_WINDOW, WINDOWS_S, Found, find
from profd.model import Bucket, PaceChange
from profd.model._history import DRIFT, FASTER, RECOVERY, SLOWER

MAX_CHANGES = 200
_WARM_UP_S = 600.0
"""Caches fill and code is compiled for so long. A speed-up in that time is no change."""
_SHOWN_LINES = 5


class Changes(Struct, frozen=True):
    found: tuple[PaceChange, ...] = ()
    settled: int = 0
    """The steps before this one have had another pace."""


def advance(
    changes: Changes,
    fresh: Sequence[Bucket],
    read: Callable[[float], Sequence[Bucket]],
    first_step_at: float,
) -> Changes:
    """`read` gives the buckets from a Unix time on, with the `fresh` ones.

    It looks as if they had come one by one, so a daemon that joins late finds the same.
    """
    looks = [
        (bucket, window)
        for bucket in fresh
        for shorter, window in zip((0, *WINDOWS_S), WINDOWS_S, strict=False)
        if bucket.end - first_step_at > shorter and _is_due(bucket, window)
    ]
    if fresh and (fresh[-1], WINDOWS_S[0]) not in looks:
        looks.append((fresh[-1], WINDOWS_S[0]))
    buckets = read(min(last.end - window for last, window in looks)) if looks else ()
    for last, window in looks:
        until = bisect(buckets, last.step, key=attrgetter("step"))
        recent = [
            each
            for each in buckets[:until]
            if each.step >= changes.settled and each.end > last.end - window
        ]
        if found := find(recent):
            changes = Changes(_with(changes.found, found, last.end, first_step_at), found.settled)
    return changes


def in_force(changes: Sequence[PaceChange]) -> PaceChange | None:
    """The latest slowdown that no later speed-up has undone."""
    level = float("inf")
    for change in reversed(changes):
        if not change.is_slower:
            level = min(level, change.after_ms)
        elif level > (change.before_ms + change.after_ms) / 2:
            return change
    return None


def _is_due(bucket: Bucket, window: float) -> bool:
    every = window / LOOKS_PER_WINDOW
    return bucket.start // every != bucket.end // every


def _with(
    earlier: tuple[PaceChange, ...], found: Found, now: float, first_step_at: float
) -> tuple[PaceChange, ...]:
    if found.after_ms > found.before_ms:
        kind = DRIFT if found.is_drift else SLOWER
    elif in_force(earlier):
        kind = RECOVERY
    elif found.at - first_step_at < _WARM_UP_S:
        return earlier
    else:
        kind = FASTER
    change = PaceChange(
        at=found.at,
        step=found.step,
        kind=kind,
        before_ms=found.before_ms,
        after_ms=found.after_ms,
        where=found.lines[0].where if found.lines else "",
        lines=found.lines[:_SHOWN_LINES],
        until=now,
    )
    if earlier and _continues(last := earlier[-1], change):
        began = {line.where: line.before_ms for line in last.lines}
        lines = (replace(e, before_ms=began.get(e.where, e.before_ms)) for e in change.lines)
        grown = replace(last, kind=DRIFT, after_ms=found.after_ms, lines=(*lines,), until=now)
        return (*earlier[:-1], grown)
    return (*earlier, wording.explained(change))[-MAX_CHANGES:]


def _continues(last: PaceChange, change: PaceChange) -> bool:
    """A drift is found again and again, and is one change."""
    same = last.where == change.where or same_function(last.where, change.where)
    is_next = change.at - last.until <= 2 * (last.until - last.at)
    if not (same and is_next and last.is_slower and change.is_slower):
        return False
    pairs = zip(last.lines[:1], change.lines[:1], strict=False)
    has_crept = any(new.before_ms > old.after_ms + old.noise_ms / 2 for old, new in pairs)
    return DRIFT in (last.kind, change.kind) or has_crept
