"""Tells how fast the cores themselves ran, which drifts with hyperthreads, other VMs and caches.

The yardstick is the price of a call of the job's small operators. That is nearly all dispatch, so
it hardly depends on what the job does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._analysis.thresholds import LARGE_OPERATOR_NS, LONG_GAP_NS
from profd.trace._diff.means import Floats
from profd.trace._diff.periods import Stretches
from profd.trace._model import Ints

_MIN_CALLS, _MIN_OPERATORS, _MIN_STRETCHES = 5, 5, 5
_INTERRUPTED = 4
"""A small call that took this many times its usual time has lost its core."""
_TURN_NS = 3_000_000
"""About how long a thread keeps a core that others want."""
_REACH = 1.3
"""Large operators feel a change of speed up to this much more than small ones do."""


class _Price(NamedTuple):
    call_ns: float
    share: float
    """Of the steps, for all its calls."""


class Slowdown(NamedTuple):
    """The logarithm of how many times longer the same work took on B's cores."""

    shown: float
    sure: float
    """The part of that which the job cannot have caused."""
    most: float


class Speed:
    def __init__(self, ranks: Sequence[RankTime], stretches: Stretches, is_fair: bool) -> None:
        """Unless the steps that have operators are a fair sample, it only raises doubts."""
        recorded = max(sum(int(rank.lengths[rank.has_operators].sum()) for rank in ranks), 1)
        self.prices: dict[str, _Price] = {}
        paid, usual = np.zeros((2, stretches.total))
        for name, (steps, times) in _calls_by_name(ranks).items():
            if len(times) < _MIN_CALLS or (median := float(np.median(times))) <= 0:
                continue
            price = median
            if median < LARGE_OPERATOR_NS:
                whole = np.minimum(times, _INTERRUPTED * median)
                price = float(whole.mean())
                paid += stretches.sums(steps, whole)
                usual += stretches.sums(steps) * price
            self.prices[name] = _Price(price, float(times.sum()) / recorded)
        small = [each for each in self.prices.values() if each.call_ns < LARGE_OPERATOR_NS]
        seen = (paid > 0) & (len(small) >= _MIN_OPERATORS)
        self.coverage = float(seen.mean()) if is_fair else 0
        """The share of the stretches that the yardstick has seen. Past steps may lack operators."""
        self._drift = np.log(paid[seen] / usual[seen])
        large = sum(each.share for each in self.prices.values()) - sum(s.share for s in small)
        self.by_stretch: Floats = np.zeros(stretches.total)
        """The logarithm of how much slower than usual the job's work was in each."""
        self.by_stretch[seen] = self._drift * (1 - min(large, 1) / 2) if is_fair else 0
        self.among_small_calls = sum(map(_among_small_calls, ranks)) / recorded
        """The share of the steps whose work is of the yardstick's kind."""

    @property
    def unrest(self) -> float | None:
        """How far the logarithm of the yardstick strays from stretch to stretch."""
        return float(self._drift.std()) if len(self._drift) >= _MIN_STRETCHES else None

    @property
    def best(self) -> float | None:
        """The logarithm of the yardstick when the machine was at its fastest, over its usual."""
        enough = len(self._drift) >= _MIN_STRETCHES
        return float(np.quantile(self._drift, 0.1)) if enough else None


def slowdown(a: Speed, b: Speed, waits: float) -> Slowdown | None:
    """None if the sides share too few small operators.

    `waits` is the logarithm of how many times more the waits for a core have stretched B.
    """
    shared = [(price, b.prices[name]) for name, price in a.prices.items() if name in b.prices]
    ratios = np.log([new.call_ns / old.call_ns for old, new in shared])
    shorter = np.array([min(old.call_ns, new.call_ns) for old, new in shared])
    small = shorter < LARGE_OPERATOR_NS
    if small.sum() < _MIN_OPERATORS:
        return None
    yardstick = float(np.median(ratios[small]))
    shares = np.array([min(old.share, new.share) for old, new in shared])[~small]
    weights = [max(1 - float(shares.sum()), 0), *shares]

    def over_step(large: Floats) -> float:
        """A large operator may have other work now. Only what the yardstick allows is speed."""
        allowed = np.clip(large, min(_REACH * yardstick, 0), max(_REACH * yardstick, 0))
        return float(np.average([yardstick, *allowed], weights=weights))

    # Most short calls run undisturbed, and all long ones hold their share of the waits.
    large, disturbed = ratios[~small], np.minimum(shorter[~small] / _TURN_NS, 1)
    shown = over_step(large - waits * disturbed)
    most = max(over_step(large), over_step(large - waits), shown, key=abs)
    # A job can make every call dearer, as with a hook or another torch, but then also its fastest.
    if a.best is None or b.best is None or not yardstick:
        return Slowdown(shown, 0, most)
    return Slowdown(shown, shown * min(max((a.best - b.best) / yardstick, 0), 1), most)


def _among_small_calls(rank: RankTime) -> int:
    gaps = np.diff(rank.host.start[rank.host.having(Role.OPERATOR, Role.BACKWARD)])
    return int(gaps[gaps < LONG_GAP_NS].sum())


def _calls_by_name(ranks: Sequence[RankTime]) -> dict[str, tuple[Ints, Ints]]:
    """The step and the self time of each call of each operator."""
    found: dict[str, list[Ints]] = defaultdict(list)
    for rank in ranks:
        calls = rank.host.take(rank.host.having(Role.OPERATOR, Role.BACKWARD))
        steps = np.maximum(np.searchsorted(rank.steps.start, calls.start, "right") - 1, 0)
        order = np.argsort(calls.callee, kind="stable")
        used, first = np.unique(calls.callee[order], return_index=True)
        columns = np.stack([steps[order], calls.self_time[order]])
        for at, own in zip(used.tolist(), np.split(columns, first[1:], axis=1), strict=False):
            found[rank.callees[at].name].append(own)
    joined = {name: np.concatenate(parts, axis=1) for name, parts in found.items()}
    return {name: (steps, times) for name, (steps, times) in joined.items()}
