"""Memory that has been growing. It costs no time until it ends the job, so it ranks last."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from profd._diagnosis.memory.growth import Growth, Point, lasting_growth, points_of
from profd.model._text import size
from profd.trace._analysis.account import Account
from profd.trace._analysis.rank import RankTime
from profd.trace._findings.rule import Claim, Need, Tier, rule

# Nothing here confirms it with a holder, so it must be well beyond a heap that settles.
_MIN_GAIN = 32 << 20
_MIN_SECONDS = 6.0
_STILL_S = 3.0
_MAX_READINGS = 400


@rule("the growth of memory", Tier.JOB, Need.FACTS)
def memory_growth(account: Account) -> Iterator[Claim]:
    ranks = [account.rank, *account.peers]
    if found := [each for rank in ranks for each in _growing(rank, len(ranks) > 1)]:
        yield max(found, key=lambda pair: pair[0])[1]


def _growing(rank: RankTime, among_others: bool) -> Iterator[tuple[Growth, Claim]]:
    curve = rank.facts.memory_curve
    ages = curve.age_s[-_MAX_READINGS:]
    steps = points_of(ages, curve.step, curve.step)
    for subject, sizes in (
        ("The job's memory", curve.own_bytes),
        ("The loader workers' memory", curve.workers_bytes),
        ("The job's shared memory", curve.shared_bytes),
        ("The job's device memory", curve.device_bytes),
    ):
        points = points_of(ages, curve.step, sizes)
        found = lasting_growth(points) or Growth()
        if found.gain < _MIN_GAIN or found.seconds < _MIN_SECONDS or not _is_rising(points, found):
            continue
        pace = (steps[-1][1] - steps[0][1]) / (points[-1][0] - points[0][0])
        each = f", or {size(found.bytes_per_s / pace)} a step" if pace > 0 else ""
        pid = f"--pid {rank.rank.pid}" if rank.rank.pid else "--pid N"
        yield (
            found,
            Claim(
                cause="memory-growth",
                kind="unclear",
                headline=f"{subject} keeps growing.",
                advice=(
                    f"`profctl memory {pid}` names what holds it, and when it will meet its limit."
                ),
                saves=0,
                urgent=True,
                on_machine=True,
                rank=rank.rank.number if among_others else None,
                evidence=(
                    f"It has gained {size(found.bytes_per_s)} a second{each}, for the last "
                    f"{found.seconds:,.0f} s.",
                    "That is a leak, unless a cache or a buffer is still filling.",
                ),
            ),
        )


def _is_rising(points: Sequence[Point], found: Growth) -> bool:
    """Whether it has not just levelled off."""
    since = points[-1][0] - max(found.seconds / 8, _STILL_S)
    return points[-1][1] > next(size for time, size in points if time >= since)
