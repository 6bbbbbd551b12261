"""Groups operators by their recorded shapes, and holds each group against the device's peak."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np

from profd.model.summary import Moment, Shape
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.device import kernels
from profd.trace._analysis.device.launches import calls_around
from profd.trace._analysis.intervals import Intervals
from profd.trace._analysis.operators import named
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.rates import flops
from profd.trace._analysis.rates.flops import Inputs, Work
from profd.trace._analysis.rates.peaks import Peak, peak_of
from profd.trace._analysis.roles import Role
from profd.trace._model import Ints, Mask, Trace, printable
from profd.trace._queries import rows_by

_MAX_OTHER_OPERATORS = 12
_MIN_OTHER_SHARE = 0.01
_MAX_SHAPES = 2000
_MIN_COUNTED_SHARE = 0.8
# Operations for each byte, below and above which every device and every CPU is bound alike.
_ALWAYS_MEMORY, _ALWAYS_ARITHMETIC = 5, {True: 600, False: 100}
_PRECISION_BY_WIDTH = {8: "fp64", 4: "fp32", 2: "fp16", 1: "fp8"}
_HAS_DIMS = re.compile(rb'"Input [Dd]ims"')


class _Recorded(msgspec.Struct, gc=False):
    dims: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input Dims")
    old_dims: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input dims")
    types: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input type")
    values: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Concrete Inputs")


_DECODER = msgspec.json.Decoder(_Recorded)


@dataclass
class Group:
    """Calls of one operator with the same inputs. Work and time are totals."""

    callee: int
    name: str
    inputs: str
    on_device: bool
    calls: int = 0
    time: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    at_peak: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """The least time that its arithmetic and its bytes could take, where the peaks are known."""
    longest: Moment | None = None
    longest_time: int = -1

    def shape(self) -> Shape:
        rated = self.time > 0
        return Shape(
            name=self.name,
            inputs=printable(self.inputs),
            calls=self.calls,
            time_us=self.time / 1e3,
            on_device=self.on_device,
            flops_per_s=self.flops / self.time * 1e9 if rated and self.flops else None,
            bytes_per_s=self.bytes / self.time * 1e9 if rated and self.bytes else None,
            bound=(bound := self._bound()),
            peak_share=(self.at_peak[bound == "memory"] / self.time or None) if rated else None,
            longest=self.longest,
        )

    def _bound(self) -> Literal["arithmetic", "memory"] | None:
        if all(self.at_peak):
            return "arithmetic" if self.at_peak[0] >= self.at_peak[1] else "memory"
        if self.bytes and self.flops <= _ALWAYS_MEMORY * self.bytes:
            return "memory"
        if self.bytes and self.flops >= _ALWAYS_ARITHMETIC[self.on_device] * self.bytes:
            return "arithmetic"
        return None


class Shapes:
    def __init__(self, ranks: list[RankTime], given: Peak) -> None:
        self._groups: dict[tuple[int, str, bool], Group] = {}
        self._known: dict[tuple[int, bytes, bytes, bytes], tuple[str, Work, str]] = {}
        self.unreadable = 0
        """The number of calls whose shapes could not be read."""
        self.utilization = [self._add(rank, given) for rank in ranks]
        """For each rank, the share of its steps that its products would take at the peak."""

    def largest(self) -> tuple[Shape, ...]:
        groups = sorted(self._groups.values(), key=lambda group: (not group.on_device, -group.time))
        return tuple(group.shape() for group in groups[:_MAX_SHAPES])

    def product_totals(self) -> dict[int, tuple[float, float]]:
        """For the callees of products and convolutions: their operations, and their time."""
        found: dict[int, tuple[float, float]] = {}
        for group in self._groups.values():
            if group.name in flops.PRODUCTS and group.flops and group.time:
                work, time = found.get(group.callee, (0.0, 0.0))
                found[group.callee] = work + group.flops, time + group.time
        return found

    def _add(self, rank: RankTime, given: Peak) -> float | None:
        if not has_shapes(rank):
            return None
        calls = rank.calls.take(rank.calls.having(Role.OPERATOR) & rank.calls.counted)
        calls = calls.take(_worth_grouping(rank, calls))
        times, on_device, tf32, products = _working_time(rank, calls)
        peaks = {on: peak_of(rank.rank.metadata, on, given) for on in (True, False)}
        in_steps = Intervals.of(*rank.steps).find(calls.start) >= 0
        least = counted = 0.0
        by_inputs: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        rows = zip(calls.callee.tolist(), calls.row.tolist(), on_device, tf32, strict=True)
        for at, (callee, row, on, fast) in enumerate(rows):
            by_inputs[callee, _raw_inputs(rank.trace, row), bool(on), bool(fast)].append(at)
        for (callee, raw, on, fast), chosen in by_inputs.items():
            name = rank.callees[callee].name
            if not (read := self._read(callee, name, raw, len(chosen))):
                continue
            inputs, work, precision = read
            group = self._groups.setdefault((callee, inputs, on), Group(callee, name, inputs, on))
            group.calls += len(chosen)
            group.time += float(times[chosen].sum())
            if times[longest := chosen[times[chosen].argmax()]] > group.longest_time:
                group.longest_time = int(times[longest])
                group.longest = rank.moment_of_span(calls.row[longest])
            if rank.unseen_device or (rank.device and not on):
                continue  # without its kernels, an operator's length may be that of a launch
            group.flops += work.flops * len(chosen)
            group.bytes += work.bytes * len(chosen)
            is_product = name in flops.PRODUCTS or name in flops.ATTENTION
            rate = peaks[on].flops_per_s.get("tf32" if fast and precision == "fp32" else precision)
            if rate and is_product:
                group.at_peak[0] += work.flops * len(chosen) / rate * 1e9
                least += work.flops * in_steps[chosen].sum() / rate * 1e9
                counted += float(products[chosen].sum()) * bool(work.flops)
            if bandwidth := peaks[on].bytes_per_s:
                group.at_peak[1] += work.bytes * len(chosen) / bandwidth * 1e9
        return _utilization(rank, least, counted)

    def _read(
        self, callee: int, name: str, raw: tuple[bytes, bytes, bytes], calls: int
    ) -> tuple[str, Work, str] | None:
        if not raw[0]:
            return None
        if (key := (callee, *raw)) not in self._known:
            inputs = parse_inputs(*raw)
            if inputs is None:
                self.unreadable += calls
                return None
            widths = (flops.width(each) for each in reversed(inputs.types[:2]))
            precision = _PRECISION_BY_WIDTH.get(next(filter(None, widths), 0), "")
            self._known[key] = _describe(inputs), flops.count_work(name, inputs), precision
        return self._known[key]


def has_shapes(rank: RankTime) -> bool:
    """They are recorded for every operator of a trace, or for none."""
    rows = _some(rank.calls.row[rank.calls.having(Role.OPERATOR)])
    return any(_HAS_DIMS.search(rank.trace.raw_args(row)) for row in rows)


def mostly_low_precision(rank: RankTime) -> bool:
    """Whether most of the products' recorded inputs have 16 bits or fewer."""
    rows = _some(named(rank, "|".join(f"{name}$" for name in flops.PRODUCTS)).row)
    found = (inputs_of(rank.trace, row) for row in rows)
    widths = [flops.width(each.types[0]) for each in found if each and each.types]
    return 2 * sum(0 < width <= 2 for width in widths) > len(widths)


def _some(rows: Ints) -> list[int]:
    return list(rows[:: max(len(rows) // 20, 1)].tolist())


def _raw_inputs(trace: Trace, row: int) -> tuple[bytes, bytes, bytes]:
    try:
        found = _DECODER.decode(trace.raw_args(row))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return b"", b"", b""
    return bytes(found.dims or found.old_dims), bytes(found.types), bytes(found.values)


def inputs_of(trace: Trace, row: int) -> Inputs | None:
    return parse_inputs(*_raw_inputs(trace, row))


def parse_inputs(dims: bytes, types: bytes, values: bytes) -> Inputs | None:
    try:
        return Inputs(
            _listed(dims, list[list[int | list[int]]]),
            _listed(types or b"[]", list[str]),
            _listed(values or b"[]", list[str]),
        )
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _listed(raw: bytes, kind: Any) -> Any:
    """A list, or text that holds one: as JSON, as Python prints it, or as Ascend's "2,3;3,4"."""
    value = msgspec.json.decode(raw)
    if isinstance(value, str) and value.startswith("["):
        value = msgspec.json.decode(value.replace("'", '"'))
    elif isinstance(value, str):
        value = [part.strip() for part in value.split(";")]
        if kind != list[str]:
            value = [part.split(",") if part else [] for part in value]
    return msgspec.convert(value, kind, strict=False)


def _describe(inputs: Inputs) -> str:
    """The tensors' shapes, with the type wherever it changes."""
    parts, last = [], ""
    for dims, name in zip(inputs.dims, [*inputs.types, *[""] * len(inputs.dims)], strict=False):
        if dims and isinstance(dims[0], list):
            parts.append(f"{len(dims)} tensors")
        elif dims and not name.startswith("Scalar"):
            name = name.removeprefix("c10::").lower()
            parts.append(f"{name} " * (name != last) + "×".join(map(str, dims)))
            last = name
    return ", ".join(parts) or "scalars"


def _worth_grouping(rank: RankTime, calls: Calls) -> Mask:
    """Products and attention, and the other operators that take the most time themselves."""
    if device := rank.device:
        known = device.operator >= 0
        callees, times = device.operators.callee[device.operator[known]], device.own_time[known]
    else:
        callees, times = calls.callee, calls.self_time
    totals = np.bincount(callees, times, 1)
    top = np.argsort(-totals)[:_MAX_OTHER_OPERATORS]
    used = np.unique(calls.callee).tolist()
    names = {at: rank.callees[at].name for at in used}
    wanted = [at for at in used if names[at] in flops.PRODUCTS or names[at] in flops.ATTENTION]
    found = np.isin(calls.callee, wanted)
    others = np.isin(calls.callee, top[totals[top] >= _MIN_OTHER_SHARE * totals.sum()]) & ~found
    # What a product dispatches to would only repeat its row.
    found[others] = calls_around(calls.take(found), calls.track[others], calls.start[others]) < 0
    return found


def _working_time(rank: RankTime, calls: Calls) -> tuple[Ints, Mask, Mask, Ints]:
    """For each call: its time, which is its kernels' if it launches any; whether it does; whether
    they use TF32; and the time of those that are products."""
    totals = np.zeros((4, len(calls)), np.int64)
    if device := rank.device:
        # A copy to or from the host runs at the speed of the bus, and not of the device's memory.
        duration, own = device.calls.duration, ~device.named(kernels.HOST_COPY)
        columns = (
            duration,
            own,
            device.named(kernels.TF32),
            duration * device.named(kernels.PRODUCT),
        )
        weights, launches = np.array(columns, np.int64), device.launches
        launched_on = rows_by(launches.track)
        for track, here in rows_by(calls.track).items():
            if (work := launched_on.get(track)) is not None:
                work = work[np.argsort(launches.start[work], kind="stable")]
                sums = np.pad(np.cumsum(weights[:, work], axis=1), ((0, 0), (1, 0)))
                start, end = calls.start[here], calls.start[here] + calls.duration[here]
                first, last = (np.searchsorted(launches.start[work], at) for at in (start, end))
                totals[:, here] = sums[:, last] - sums[:, first]
    on_device = totals[1] > 0
    return np.where(on_device, totals[0], calls.duration), on_device, totals[2] > 0, totals[3]


def _utilization(rank: RankTime, least: float, counted: float) -> float | None:
    """None if too many of the products have no shapes, as those in a CUDA graph have none."""
    devices = 1
    if device := rank.device:
        products = device.named(kernels.PRODUCT) & device.launches.found
        if counted < _MIN_COUNTED_SHARE * device.calls.duration[products].sum():
            return None
        devices = len({rank.trace.tracks[at].pid for at in np.unique(device.calls.track).tolist()})
    return float(least / rank.total / devices) or None
