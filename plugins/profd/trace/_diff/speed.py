"""Tells how much slower the cores themselves ran on one side: hyperthreads, other VMs, caches.

The yardstick is the price of a call of the small operators that both sides make. It is nearly all
dispatch, so it hardly depends on what the job does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._analysis.thresholds import LARGE_OPERATOR_NS
from profd.trace._model import Ints

_MIN_CALLS, _MIN_OPERATORS = 5, 5
_REACH = 1.3
"""Large operators feel a change of speed up to this much more than small ones do."""


class Price(NamedTuple):
    call_ns: float
    share: float
    """Of the steps, for all its calls."""


def prices(ranks: Sequence[RankTime]) -> dict[str, Price]:
    times: dict[str, list[Ints]] = defaultdict(list)
    for rank in ranks:
        calls = rank.host.take(rank.host.having(Role.OPERATOR, Role.BACKWARD))
        order = np.argsort(calls.callee, kind="stable")
        used, first = np.unique(calls.callee[order], return_index=True)
        for at, own in zip(used, np.split(calls.self_time[order], first[1:]), strict=False):
            times[rank.callees[at].name].append(own)
    whole = max(sum(int(rank.lengths[rank.has_operators].sum()) for rank in ranks), 1)
    found = {}
    for name, parts in times.items():
        own = np.sort(np.concatenate(parts))
        # The longest calls are those in which the thread lost its core.
        usual = own[: round(len(own) * 0.9)] if np.median(own) < LARGE_OPERATOR_NS else own[: round(len(own) * 0.6)]
        if len(own) >= _MIN_CALLS and usual.mean() > 0:
            found[name] = Price(float(usual.mean()), float(own.sum()) / whole)
    return found


def slowdown(a: dict[str, Price], b: dict[str, Price]) -> float | None:
    """How many times longer the same work took on B's cores. None if too few operators say."""
    shared = [(a[name], b[name]) for name in a if name in b]
    ratios = np.log([new.call_ns / old.call_ns for old, new in shared])
    small = np.array([max(old.call_ns, new.call_ns) < LARGE_OPERATOR_NS for old, new in shared])
    if small.sum() < _MIN_OPERATORS:
        return None
    yardstick = float(np.median(ratios[small]))
    # A large operator may have been given other work. Only what the yardstick allows is speed.
    large = np.clip(ratios[~small], *sorted((0, _REACH * yardstick)))
    shares = np.array([min(old.share, new.share) for old, new in shared])[~small]
    rest = max(1 - float(shares.sum()), 0)
    return float(np.exp(np.average([yardstick, *large], weights=[rest, *shares])))
