"""The trace model: one table of events, and the things that its columns point to."""

from __future__ import annotations

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from profd._diagnosis import places
from profd._diagnosis.frames import Frame as Frame
from profd._diagnosis.frames import printable as printable
from profd.model import Invalid, Options

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

SPAN = ord("X")
METADATA = ord("M")
COUNTER = ord("C")
FLOWS = tuple(b"stf")
STEP_PREFIX = "ProfilerStep#"
STEP_OPERATORS = "operators"
"""A step's argument, false if the flight recorder kept only its scopes and samples."""
STEP_THREAD = "ended_by_thread"
"""A step's argument: the id of the thread that ended it, if that is not the step's own track."""
STEP_ENDED = "ended"
"""A step's argument, false for the one in which the process died."""
CLOCK_STEPS_KEY = "profdClockSteps"
"""The key of `Rank.metadata` that says that its steps are only stretches of time."""
DEVICE_KEY = "profdDevice"
"""The key of `Rank.metadata` that says that the job uses a device. Exports keep it."""
FACTS_KEY = "profdFacts"
"""The key of `Rank.metadata` for what the agent noted about the job. See docs/dev/formats.md."""
COMMAND_KEY = "profdCommand"
"""The key of `Rank.metadata` for a captured process's command line."""
POSTMORTEM_KEY = "profdPostmortem"
"""The key of the first rank's metadata that explains the end of a job that died in the capture."""
_STEP = re.compile(STEP_PREFIX + r"([0-9]{1,18})")
_SERVER_STEPS = (
    re.compile(r"step\[[A-Z_]+\b.*\]"),  # SGLang
    re.compile(r"execute_\w*context_[0-9]+.*_generation_[0-9]+.*"),  # vLLM
)
"""Scopes that are the steps of a rank with no `ProfilerStep#`. The first that occurs is used."""


class Kind(IntEnum):
    """What an event is, whichever version of Kineto named its category."""

    OTHER = 0
    """Anything that is not a span: metadata, flows, instants, and the events of counters."""
    STEP = 1
    HOST = 2
    """An operator or a scope. Spans of unknown categories count as this."""
    PYTHON = 3
    LAUNCH = 4
    """A call of the GPU's runtime or driver."""
    DEVICE = 5
    """A kernel, a copy or a memset."""
    DEVICE_SCOPE = 6
    DELEGATE = 7
    PROFILER = 8
    """Kineto's spans about itself."""


_KINDS = {
    category: kind
    for kind, categories in {
        Kind.PYTHON: ("python_function",),
        Kind.LAUNCH: ("hpu_op", "Runtime"),
        Kind.DEVICE: (
            *("kernel", "gpu_memcpy", "gpu_memset", "mtia_ccp_events"),
            *("Kernel", "Memcpy", "Memset"),
        ),
        Kind.DEVICE_SCOPE: (
            *("gpu_user_annotation", "cuda_sync", "cuda_event", "cuda_profiler_range"),
            *("mtia_insight", "mtia_counters", "xpu_scope_profiler"),
        ),
        Kind.DELEGATE: ("delegate",),
        Kind.PROFILER: ("Trace", "overhead"),
    }.items()
    for category in categories
}
_LAUNCH_SUFFIXES = ("_runtime", "_driver")
"""Kineto names the host's calls so for every kind of device: cuda, xpu, mtia, privateuse1."""
_STREAM_WAITS = ("event_wait", "event_record", "EVENT_WAIT", "EVENT_RECORD", "NOTIFY_WAIT")
"""MTIA and Ascend list these among their kernels, though the device does nothing in them."""


@dataclass(frozen=True)
class Events:
    """The events as columns of equal length. Rows are in no particular order."""

    phase: NDArray[np.uint8]
    """The Chrome format's `ph` as a byte. Begin and end pairs are read as spans, `X`."""
    name: NDArray[np.int32]
    """An index into `Trace.names`, as are `category` and `extra`."""
    category: NDArray[np.int32]
    track: NDArray[np.int32]
    """An index into `Trace.tracks`."""
    start: Ints
    """Nanoseconds: Unix time, where the source has it."""
    duration: Ints
    link: Ints
    """The `id` that joins the ends of a flow within one rank, or -1."""
    extra: NDArray[np.int32]
    """Any other keys of the Chrome event, as JSON text without the outer braces."""
    args_at: Ints
    """Where the event's arguments begin in `Trace.arguments`."""
    args_size: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.phase)

    @property
    def end(self) -> Ints:
        return self.start + self.duration

    def take(self, rows: Ints | Mask) -> Events:
        return Events(*(getattr(self, column.name)[rows] for column in fields(self)))

    @staticmethod
    def join(parts: Sequence[Events]) -> Events:
        if len(parts) == 1:
            return parts[0]
        columns = ([getattr(part, column.name) for part in parts] for column in fields(Events))
        return Events(*map(np.concatenate, columns))


@dataclass(frozen=True)
class Rank:
    """One target of a capture, or one file. `number` is None outside distributed jobs."""

    number: int | None = None
    pid: int | None = None
    host: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The top-level keys of the rank's Kineto file."""
    options: Options | None = None
    """What the capture asked for. None for a file that profd did not record."""
    normal_step_ms: float | None = None
    """The median step just before the capture."""
    scopes: frozenset[str] = frozenset()
    """Names given to `agent.scope` with kind="function", which look like operators."""
    sample_interval_ns: int | None = None
    """Set if the rank was only sampled. Each span is then a run of samples, and not one call."""


@dataclass(frozen=True)
class Track:
    """A thread, a GPU stream or a delegate. `rank` is an index into `Trace.ranks`."""

    rank: int
    pid: int | str
    tid: int | str
    process_name: str = ""
    name: str = ""


class Step(NamedTuple):
    """One training step. `rank` is an index into `Trace.ranks`, and times are nanoseconds."""

    rank: int
    number: int
    start: int
    duration: int


class Sample(NamedTuple):
    """One sample of a thread's Python stack, outermost frame first."""

    track: int
    time: int
    stack: tuple[Frame, ...]

    @property
    def site(self) -> Frame | None:
        """The innermost frame of the job's own code, or else the innermost of all."""
        return places.site(self.stack)


@dataclass(frozen=True, eq=False)
class CounterSeries:
    """One quantity of one process over time, such as its memory in use."""

    name: str
    """The counter event's name, its `[id]` if it has one, a space, and the argument's name."""
    rank: int
    """An index into `Trace.ranks`."""
    pid: int | str
    times: Ints
    """Nanoseconds on the clock of `Events.start`, in rising order."""
    values: NDArray[np.float64]
    """One finite value for each time."""


class Event(NamedTuple):
    """One row of the table, with its indices looked up. Times are nanoseconds."""

    name: str
    category: str
    kind: Kind
    track: Track
    start: int
    duration: int
    args: dict[str, Any]


@dataclass(frozen=True, repr=False, eq=False)
class Trace:
    """Everything that one source recorded, on one clock."""

    events: Events
    names: Sequence[str]
    """Each distinct string, once. They may hold lone surrogates: see `printable`."""
    tracks: Sequence[Track]
    ranks: Sequence[Rank]
    samples: Sequence[Sample]
    base_ns: int
    """The zero of the time axis for formats that store times as floats, which lose digits."""
    warnings: tuple[str, ...]
    arguments: bytearray
    """Every event's arguments, still as JSON. Read them with `args` or `raw_args`."""
    sample_states: Sequence[str] = ()
    """What each sample's thread was doing, as docs/dev/formats.md names it, or "". May be empty."""

    def __repr__(self) -> str:
        return f"<Trace of {len(self.events)} events in {len(self.ranks)} ranks>"

    @cached_property
    def kinds(self) -> NDArray[np.uint8]:
        """The `Kind` of each event."""
        kinds = classify(self.events, self.names)
        for pattern in _SERVER_STEPS:
            if named := [at for at, name in enumerate(self.names) if pattern.fullmatch(name)]:
                lacks_steps = ~np.isin(self.event_ranks, self.event_ranks[kinds == Kind.STEP])
                marks = np.isin(self.events.name, named) & (kinds == Kind.HOST)
                kinds[marks & lacks_steps] = Kind.STEP
        return kinds

    @cached_property
    def event_ranks(self) -> NDArray[np.int32]:
        """Each event's index into `ranks`."""
        return np.array([track.rank for track in self.tracks], np.int32)[self.events.track]

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of every rank, ordered by rank and then by time."""
        events, rows = self.events, self.rows(Kind.STEP)
        found: list[Step] = []
        for row in rows[np.lexsort((events.start[rows], self.event_ranks[rows]))].tolist():
            rank, start = int(self.event_ranks[row]), int(events.start[row])
            if numbered := _STEP.fullmatch(self.names[events.name[row]]):
                number = int(numbered[1])
            elif found and (last := found[-1]).rank == rank:
                number = last.number + 1
                # A server schedules between its steps. In a longer gap, it waits for requests.
                if start - last.start <= 2 * last.duration:
                    found[-1] = last._replace(duration=start - last.start)
            else:
                number = 0
            found.append(Step(rank, number, start, int(events.duration[row])))
        return found

    @cached_property
    def counters(self) -> list[CounterSeries]:
        """A series for each numeric argument of the counter events, by rank and then by name."""
        # Counters stay rows of `events`, so whatever merges, shifts or cuts events covers them too.
        events = self.events
        rows = np.flatnonzero(events.phase == COUNTER)
        points: dict[tuple[int, str, int | str], tuple[list[int], list[float]]]
        points = defaultdict(lambda: ([], []))
        for row in rows[np.argsort(events.start[rows], kind="stable")].tolist():
            track, counter = self.tracks[events.track[row]], self._counter_name(row)
            for argument, given in self.args(row).items():
                if (value := _finite_number(given)) is not None:
                    own_rows, values = points[track.rank, f"{counter} {argument}", track.pid]
                    own_rows.append(row)
                    values.append(value)
        found = [
            CounterSeries(name, rank, pid, events.start[own_rows], np.array(values, np.float64))
            for (rank, name, pid), (own_rows, values) in points.items()
        ]
        return sorted(found, key=lambda series: (series.rank, series.name))

    def _counter_name(self, row: int) -> str:
        """In the Chrome format, an `id` tells counters of one name apart."""
        name, extra = self.names[self.events.name[row]], self.names[self.events.extra[row]]
        if (link := self.events.link[row]) >= 0:
            return f"{name}[{link}]"
        text_id = parse_args(b"{%b}" % extra.encode()).get("id") if extra else None
        return name if text_id is None else f"{name}[{text_id}]"

    def rank_label(self, index: int) -> str:
        """A name that no other rank of the trace has."""
        return self._rank_labels[index]

    @cached_property
    def _rank_labels(self) -> list[str]:
        numbers = Counter(rank.number for rank in self.ranks)
        pids = Counter(rank.pid for rank in self.ranks)

        def label(index: int, rank: Rank) -> str:
            if rank.number is not None and numbers[rank.number] == 1:
                return f"rank {rank.number}"
            if rank.pid is not None and pids[rank.pid] == 1:
                return f"pid {rank.pid}"
            return f"part {index}"

        return [label(index, rank) for index, rank in enumerate(self.ranks)]

    def rows(self, *kinds: Kind) -> Ints:
        """The indices of the events of these kinds; with none given, of every span."""
        if wrong := [kind for kind in kinds if isinstance(kind, str)]:
            raise Invalid(f"{wrong[0]!r} is text. Give a profd.trace.Kind, such as Kind.STEP.")
        return np.flatnonzero(np.isin(self.kinds, kinds) if kinds else self.kinds != Kind.OTHER)

    def spans(self, *kinds: Kind) -> Iterator[Event]:
        """Yield the spans of these kinds, or all, in order of time. `events` is much faster."""
        events, rows = self.events, self.rows(*kinds)
        for row in rows[np.lexsort((-events.duration[rows], events.start[rows]))]:
            yield Event(
                self.names[events.name[row]],
                self.names[events.category[row]],
                Kind(self.kinds[row]),
                self.tracks[events.track[row]],
                int(events.start[row]),
                int(events.duration[row]),
                self.args(row),
            )

    def to_pandas(self, *kinds: Kind) -> Any:
        """A `pandas.DataFrame` with a row for each span of these kinds, or for every span."""
        from profd.trace._span_table import span_frame

        return span_frame(self, self.rows(*kinds))

    def raw_args(self, row: int) -> bytes:
        """An event's arguments as JSON; empty if it has none."""
        at = int(self.events.args_at[row])
        return bytes(self.arguments[at : at + int(self.events.args_size[row])])

    def args(self, row: int) -> dict[str, Any]:
        return parse_args(self.raw_args(row))


def loaded(trace: Trace) -> Trace:
    """Refuses an id or a path in the place of a trace."""
    if not isinstance(trace, Trace):
        raise Invalid(f"That is a {type(trace).__name__}, and not a Trace. `load` gives one.")
    return trace


def parse_args(raw: bytes | bytearray) -> dict[str, Any]:
    try:
        args = json.loads(raw) if raw else None
    except (ValueError, RecursionError):  # valid JSON can exceed Python's limits on digits or depth
        return {}
    return args if isinstance(args, dict) else {}


def _finite_number(value: Any) -> float | None:
    """Text such as "12" counts, since some tools write every number that way. Booleans do not."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None


def finite_or_text(number: str) -> float | str:
    """A `parse_float` for JSON that keeps a number such as 1e999 as text: JSON has no infinity."""
    return float(number) if math.isfinite(float(number)) else number


def classify(events: Events, names: Sequence[str]) -> NDArray[np.uint8]:
    """The `Kind` of each event."""
    by_category = np.array([_KINDS.get(name, Kind.HOST) for name in names], np.uint8)
    by_category[[name.endswith(_LAUNCH_SUFFIXES) for name in names]] = Kind.LAUNCH
    is_step = np.array([_STEP.fullmatch(name) is not None for name in names], np.bool_)
    kinds = by_category[events.category]
    kinds[(kinds == Kind.HOST) & is_step[events.name]] = Kind.STEP
    if waits := [at for at, name in enumerate(names) if name in _STREAM_WAITS]:
        kinds[(kinds == Kind.DEVICE) & np.isin(events.name, waits)] = Kind.DEVICE_SCOPE
    kinds[events.phase != SPAN] = Kind.OTHER
    return kinds
