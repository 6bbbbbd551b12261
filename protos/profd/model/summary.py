"""What the analysis of a trace finds. Names are valid Unicode, so these always encode."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from profd.model._errors import Invalid
from profd.model._memory import MemorySite
from profd.model._text import plural

OpKind = Literal["operator", "scope", "module", "data", "gc", "runtime", "kernel", "delegate"]
VerdictKind = Literal[
    "input-bound",
    "compute-bound",
    "overhead-bound",
    "communication-bound",
    "straggler",
    "gc",
    "host-code",
    "unclear",
]

PHASE_TITLES = {
    "input_ms": "input wait",
    "forward_ms": "forward",
    "backward_ms": "backward",
    "optimizer_ms": "optimizer",
    "communication_ms": "communication",
    "device_wait_ms": "device wait",
    "gc_ms": "garbage collection",
    "other_ms": "other host code",
}
"""The title of each field of `Phases`, in the fields' order."""


class Moment(Struct, frozen=True, kw_only=True):
    """Where to look in the trace."""

    rank_index: int
    """An index into `Summary.ranks`."""
    step: int | None
    """None if the rank has no steps."""
    offset_us: float
    """From the start of that step on the host, or else of the rank's trace."""
    span: str | None = None
    """The name of the span that starts then, if it is about one."""


class Op(Struct, frozen=True, kw_only=True):
    """All calls of one operator, scope or kernel, over every rank.

    Self time leaves out nested calls. A module's leaves out only the modules inside it.
    """

    name: str
    calls: int
    total_us: float
    self_us: float
    category: str = ""
    kind: OpKind = "operator"
    flops: float | None = None
    """The total of all calls. Only for matrix products and convolutions with recorded shapes."""
    flops_per_s: float | None = None
    device_us: float | None = None
    """The time of the kernels, copies and memsets that it launched itself."""


class Shape(Struct, frozen=True, kw_only=True):
    """All calls of one operator with the same inputs, over every rank."""

    name: str
    inputs: str
    """As in "bfloat16 8944×1024, 1024×2816"."""
    calls: int
    time_us: float
    """That of its kernels if `on_device`, or else its total on the host."""
    on_device: bool = False
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    """Counts each input as read once, and the result as written once."""
    bound: Literal["arithmetic", "memory"] | None = None
    peak_share: float | None = None
    """The share that it reaches of the peak that bounds it."""
    longest: Moment | None = None
    """Its longest call."""


class Collective(Struct, frozen=True, kw_only=True):
    """A device's collectives of one operation, process group and size, on a mean rank."""

    operation: str
    group: str = ""
    ranks: int | None = None
    size_bytes: int | None = None
    calls: int = 0
    time_us: float = 0.0
    waiting_us: float | None = None
    """The least part of that time which is spent waiting for other ranks."""
    bus_bytes_per_s: float | None = None
    """In the rest of the time. It is comparable with a link's bandwidth, as in nccl-tests."""
    longest: Moment | None = None
    """Its longest kernel, on any rank."""


class Phases(Struct, frozen=True, kw_only=True):
    """Where the training thread's time went. The phases add up to the step."""

    input_ms: float = 0.0
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    optimizer_ms: float = 0.0
    communication_ms: float = 0.0
    device_wait_ms: float = 0.0
    gc_ms: float = 0.0
    other_ms: float = 0.0


class StepTime(Struct, frozen=True, kw_only=True):
    step: int
    duration_ms: float
    phases: Phases = Phases()
    operators: bool = True
    """False if the flight recorder kept only its scopes. Its operators' time is then other."""
    finished: bool = True
    """False if the process died in it. It then counts in no mean or median."""


class Device(Struct, frozen=True, kw_only=True):
    """Kernels, copies and memsets. Time in which several run is counted once."""

    span_us: float
    busy_us: float
    idle_us: float
    compute_us: float
    comm_us: float
    overlap_us: float
    """The time in which compute and communication both run."""
    busy_phases: Phases = Phases()
    """Busy time in the mean step, by the phase that launched the work."""
    idle_phases: Phases = Phases()
    """Idle time in the mean step, by the host's phase then. The two add up to the step."""


class Memory(Struct, frozen=True, kw_only=True):
    """One device's peak. On the CPU, torch counts only tensors made while it was profiling."""

    device: str
    peak_bytes: int
    sites: tuple[MemorySite, ...] = ()
    """The lines that had allocated what was in use at the peak, the largest first."""


class RankSummary(Struct, frozen=True, kw_only=True):
    """One target of a capture, or one file of a folder."""

    rank: int | None = None
    pid: int | None = None
    label: str = ""
    steps: tuple[StepTime, ...] = ()
    median_step_ms: float | None = None
    normal_step_ms: float | None = None
    """The median step just before the capture, or the mean one if `slowdown` is by means."""
    slowdown: float | None = None
    """The recorded steps against those before: by medians or by means, whichever is nearer 1."""
    profiler_ms: float | None = None
    """The profiler's estimated cost in each step, from the number of events that it recorded."""
    phases: Phases | None = None
    """The mean step's phases, or the whole trace's if it has no steps. None with no host events."""
    device: Device | None = None
    delegate_us: float | None = None
    memory: tuple[Memory, ...] = ()
    samples: int | None = None
    """If the rank was only sampled: the number of samples of its busiest thread."""
    utilization: float | None = None
    """The share of the steps that their products, convolutions and attention need at the peak."""


class Hotspot(Struct, frozen=True, kw_only=True):
    """A function of the job that ran, or waited, between operators."""

    function: str
    file: str
    line: int
    step_ms: float
    """Its time in the mean step of the rank where it takes longest. With no steps, its total."""


class Verdict(Struct, frozen=True, kw_only=True):
    """The main reason why the job is slow, with the evidence and what to try."""

    kind: VerdictKind = "unclear"
    rank: int | None = None
    """The rank at fault, if the ranks differ."""
    where: str | None = None
    """`function (file:line)`, or else a span's name."""
    headline: str = ""
    evidence: tuple[str, ...] = ()
    advice: str = ""
    moment: Moment | None = None


class Finding(Struct, frozen=True, kw_only=True):
    """One cause of a slow step, with what fixing it would save."""

    cause: str
    """A short name, such as "too-few-workers". docs/slow.md lists them."""
    headline: str
    where: str | None = None
    """The job's own line, as `function (file:line)`. Without one, a library's or a span's name."""
    rank: int | None = None
    """The rank at fault, if the ranks differ."""
    saves_ms: float = 0.0
    """The estimated gain in the mean step."""
    evidence: tuple[str, ...] = ()
    advice: str = ""
    moment: Moment | None = None
    """Where it costs most. None for a cause that has no time of its own."""


class Line(Struct, frozen=True, kw_only=True):
    """The part of the mean step that belongs to one line. Backward counts for its forward line."""

    where: str | None
    """`function (file:line)`. None for time in which no stack was sampled."""
    step_ms: float
    states: dict[str, float]
    """Milliseconds by what the thread was doing, largest first. docs/slow.md lists those."""


class Layer(Struct, frozen=True, kw_only=True):
    """A module's part of the mean step, with the modules that it calls."""

    name: str
    """Its path. Repeated blocks share a row, as in `GPT.h.0-11.attn`."""
    kind: str = ""
    """Its class."""
    depth: int = 0
    repeats: int = 1
    calls: float = 0.0
    forward_ms: float = 0.0
    backward_ms: float | None = None
    """With a device, both are its kernels' time. None if the trace has no backward to tie to it."""
    host_forward_ms: float | None = None
    host_backward_ms: float | None = None
    """Only with a device."""
    span: str = ""
    """The name of its spans, or of those of its longest repeat."""


class Summary(Struct, frozen=True, kw_only=True):
    """`ops` is sorted by self time, and `hotspots` by time, longest first."""

    verdict: Verdict = Verdict()
    ranks: tuple[RankSummary, ...] = ()
    ops: tuple[Op, ...] = ()
    hotspots: tuple[Hotspot, ...] = ()
    warnings: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    """What is new first, then the largest gain. Empty for a healthy job, or with thin evidence."""
    lines: tuple[Line, ...] = ()
    """Of the rank that sets the pace, longest first. Empty if the trace has no stacks."""
    checked: tuple[str, ...] = ()
    """The kinds of cause that the evidence could show."""
    shapes: tuple[Shape, ...] = ()
    """Of the operators that take the most time, longest first. Those on a device come first."""
    collectives: tuple[Collective, ...] = ()
    """Longest first."""
    layers: tuple[Layer, ...] = ()
    """The model's tree on one rank, each before its children. It needs `modules`."""

    def __repr__(self) -> str:
        counts = f"{plural(len(self.ranks), 'rank')}, {plural(len(self.findings), 'finding')}"
        return f"<Summary of {counts}; {self.verdict.kind}: {self.verdict.headline[:120]!r}>"

    def _repr_html_(self) -> str:
        from profd.model._notebook import summary_html

        return summary_html(self)

    def to_pandas(self, table: str = "ops") -> Any:
        """One table as a `pandas.DataFrame`.

        It is `ops`, `findings`, `lines`, `layers`, `hotspots`, `shapes`, `collectives`, `ranks` or
        `steps`.
        """
        from profd.model._tables import data_frame

        if table == "steps":
            frame = data_frame((step for rank in self.ranks for step in rank.steps), StepTime)
            for column in ("label", "rank"):
                frame.insert(0, column, [getattr(r, column) for r in self.ranks for _ in r.steps])
            return frame
        if not (isinstance(table, str) and table in _TABLES):
            raise Invalid(f"A summary has no table {table!r}. Give {', '.join(_TABLES)} or steps.")
        return data_frame(getattr(self, table), _TABLES[table])


_TABLES = {
    "ops": Op,
    "findings": Finding,
    "lines": Line,
    "layers": Layer,
    "hotspots": Hotspot,
    "shapes": Shape,
    "collectives": Collective,
    "ranks": RankSummary,
}
