"""What rules ask about the slices of a device's own time."""

from __future__ import annotations

import re
from collections.abc import Sequence

from profd.trace._analysis.account import Account
from profd.trace._analysis.calls import matching
from profd.trace._analysis.device import kernels
from profd.trace._analysis.device.runtime import GRAPH_LAUNCH
from profd.trace._analysis.slices import Slice, heaviest, total
from profd.trace._findings.wording import short_name, time_text


def in_family(account: Account, family: re.Pattern[str], slices: Sequence[Slice]) -> list[Slice]:
    """Those of kernels or copies whose names have this pattern."""
    if (device := account.rank.device) is None:
        return []
    chosen = device.named(family)
    return [each for each in slices if not each.on_host and chosen[each.kernel]]


def largest(account: Account, slices: Sequence[Slice]) -> str:
    """A sentence on the longest of these kernels or operators, and on what launches it."""
    rank, device = account.rank, account.rank.device

    def name(each: Slice) -> str:
        if each.on_host or device is None:
            return each.operator
        return kernels.plain_name(rank.callees[device.calls.callee[each.kernel]].name)

    top = heaviest((name(each), each.exposed_ns) for each in slices) or ""
    own = [each for each in slices if name(each) == top]
    launcher = heaviest((each.operator, each.exposed_ns) for each in own if not each.on_host)
    origin = f", from {short_name(launcher)}" if launcher else ""
    return f"The largest is {short_name(top)}{origin}, at {time_text(total(own))}."


def uses_graphs(account: Account) -> bool:
    return bool(matching(account.rank.callees, account.rank.host, GRAPH_LAUNCH).any())
