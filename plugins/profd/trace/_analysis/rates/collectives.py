"""Sizes and bandwidths of the collectives that run on a device, and how much of them is waiting.

A collective's kernel runs from this rank's arrival until all ranks are done. So the shortest of its
kernels, on any rank, is the nearest to the transfer alone. With one rank, that is the shortest of
the same size.
"""

from __future__ import annotations

import re
from collections import defaultdict
from math import prod
from typing import Any, NamedTuple

import numpy as np

from profd.model.summary import Collective
from profd.trace._analysis.calls import matching
from profd.trace._analysis.device import kernels
from profd.trace._analysis.device.time import DeviceTime
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.rates import flops
from profd.trace._analysis.rates.shapes import inputs_of
from profd.trace._analysis.roles import Role
from profd.trace._model import printable

_PARAMETERS = re.compile(r"record_param_comms$")
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
"""How often (n - 1) / n of the data crosses each rank's link. In others, all of it does once."""
_OPERATIONS = (*_PASSES, "broadcast", "send_recv")
_MAX_ROWS = 200


class _Call(NamedTuple):
    group: str
    members: str
    ranks: int | None
    operation: str
    size: int | None
    duration: int
    rank: RankTime
    row: int


def collectives(ranks: list[RankTime]) -> tuple[Collective, ...]:
    """The longest first. Times are those of a mean rank."""
    series: dict[tuple[Any, ...], dict[int | None, list[_Call]]] = defaultdict(dict)
    for index, rank in enumerate(ranks):
        for call in _calls(rank, rank.device) if rank.device else ():
            series[call[:4]].setdefault(index, []).append(call)
    numbers = {rank.rank.number for rank in ranks}
    rows: dict[tuple[Any, ...], list[tuple[_Call, int | None]]] = defaultdict(list)
    for by_rank in series.values():
        lists = list(by_rank.values())
        matched = len(lists) > 1 and len(numbers) == len(ranks) and len(set(map(len, lists))) == 1
        least = [min(c.duration for c in same) for same in zip(*lists, strict=False)]
        for own in lists:
            for at, call in enumerate(own):
                rows[(*call[:5], len(lists))].append((call, least[at] if matched else None))
    found = sorted(map(_row, rows, rows.values()), key=lambda row: -row.time_us)
    return tuple(found[:_MAX_ROWS])


def _row(key: tuple[Any, ...], calls: list[tuple[_Call, int | None]]) -> Collective:
    group, _, ranks, operation, size, recorded = key
    durations = [call.duration for call, _ in calls]
    longest, _ = calls[durations.index(max(durations))]
    transfer = sum(least for _, least in calls if least is not None) or None
    if transfer is None and size and len(calls) > 1:
        transfer = min(durations) * len(calls)
    moving, bus = transfer or sum(durations), None
    if size and ranks and ranks > 1 and moving:
        factor = _PASSES[operation] * (ranks - 1) / ranks if operation in _PASSES else 1
        bus = size * len(calls) * factor / moving * 1e9
    return Collective(
        operation=printable(operation),
        group=printable(group),
        ranks=ranks,
        size_bytes=size,
        calls=max(round(len(calls) / recorded), 1),
        time_us=sum(durations) / recorded / 1e3,
        waiting_us=(sum(durations) - transfer) / recorded / 1e3 if transfer else None,
        bus_bytes_per_s=bus,
        longest=longest.rank.moment_of_span(longest.row),
    )


def _calls(rank: RankTime, device: DeviceTime) -> list[_Call]:
    """Only those whose launch is in the trace, if any is: the rest cannot be told apart."""
    trace, work, operators = rank.trace, device.calls, device.operators
    chosen = work.having(Role.COMM_KERNEL) & (device.launches.found | ~device.launches.found.any())
    if not chosen.any():
        return []
    parameters = operators.take(matching(rank.callees, operators, _PARAMETERS))
    around, found = device.launches.inside(parameters), []
    for at in np.flatnonzero(chosen).tolist():
        args = trace.args(work.row[at])
        if "Collective name" not in args and around[at] >= 0:
            args = trace.args(parameters.row[around[at]])
        names = [str(args.get("Collective name", ""))]
        size, operator = _size(args), device.operator[at]
        if operator >= 0 and operators.role[operator] != Role.BACKWARD:
            names.append(rank.callees[operators.callee[operator]].name)
            size = size or _size_of_input(rank, operators.row[operator])
        kernel = kernels.plain_name(rank.callees[work.callee[at]].name)
        titles = (str(args.get(f"Process Group {key}", "")) for key in ("Name", "Description"))
        count = args.get("Group size")
        call = _Call(
            group=" ".join(title for title in titles if title not in ("", "undefined")),
            members=str(args.get("Process Group Ranks", "")),
            ranks=count if type(count) is int and 0 < count < 2**31 else None,
            operation=_operation([*names, kernel]) or names[0] or kernel,
            size=size,
            duration=int(work.duration[at]),
            rank=rank,
            row=int(work.row[at]),
        )
        found.append(call)
    return found


def _operation(names: list[str]) -> str | None:
    plain = [name.lower().replace("_", "") for name in names]
    return next((op for name in plain for op in _OPERATIONS if op.replace("_", "") in name), None)


def _size(args: dict[str, Any]) -> int | None:
    """Of the larger of the input and the output, as nccl-tests counts it."""
    counts = [args.get(f"{side} msg nelems") for side in ("In", "Out")]
    count = max((each for each in counts if type(each) is int and 0 < each < 2**50), default=0)
    return count * flops.width(str(args.get("dtype"))) or None


def _size_of_input(rank: RankTime, row: int) -> int | None:
    inputs = inputs_of(rank.trace, row)
    for dims, name in zip(inputs.dims, inputs.types, strict=False) if inputs else ():
        if dims and all(type(each) is int for each in dims) and 0 < prod(dims) < 2**50:
            return prod(dims) * flops.width(name) or None
    return None
