"""Adds weights up by key."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def totals(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    """The sum for each key, largest first."""
    sums: dict[K, float] = defaultdict(float)
    for key, weight in pairs:
        sums[key] += weight
    return dict(sorted(sums.items(), key=lambda pair: -pair[1]))


def heaviest(pairs: Iterable[tuple[K, float]]) -> K | None:
    return next(iter(totals(pairs)), None)
