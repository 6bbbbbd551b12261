"""Reads a spans artifact: what the agent recorded in Python. docs/dev/formats.md has the format."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from profd.model._secrets import JsonMasker
from profd.trace._model import Frame
from profd.trace._readers import limits
from profd.trace._readers.builder import MAX_NS
from profd.trace._readers.stream import Warn, read_blocks

Time = Annotated[int, Meta(ge=0, le=MAX_NS)]
ChunkNumber = Annotated[int, Meta(ge=0, le=2**62)]


class _Line(Struct, tag_field="t", gc=False):
    pass


class ProcessLine(_Line, tag="process"):
    pid: int
    tid: int
    worker: int | None = None


class ThreadLine(_Line, tag="thread"):
    tid: int
    name: str


class StepLine(_Line, tag="step"):
    n: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    start: Time
    end: Time
    operators: bool = True
    tid: int | None = None
    """The thread that ended it, if that is not the process's training thread."""


class RingLine(_Line, tag="ring"):
    """Says which of the ring artifacts' chunks belong to the capture, in each ring."""

    clock_offset: Annotated[int, Meta(ge=0, le=MAX_NS // 2)]
    first_chunks: tuple[ChunkNumber, ChunkNumber]
    next_chunks: tuple[ChunkNumber, ChunkNumber]
    past: bool = False
    """Whether the daemon took them, so that the agent's scopes are in the ring alone."""


class NameLine(_Line, tag="name"):
    id: int
    name: str
    cat: str = "user_annotation"
    args: dict[str, Any] | None = None


class SpanLine(_Line, tag="span"):
    name: int
    tid: int
    start: Time
    end: Time


class StackLine(_Line, tag="stack"):
    id: int
    frames: Annotated[list[tuple[str, str, int | None]], Meta(max_length=limits.STACK_FRAMES)]
    generators: tuple[str, ...] = ()
    like: int = 0
    shared: Annotated[int, Meta(ge=0, le=limits.SHARED_FRAMES)] = 0
    """So many frames come before its own. They are the first of the stack `like`."""


class SampleLine(_Line, tag="sample"):
    stack: int
    tid: int
    time: Time
    state: str = ""


class FactsLine(_Line, tag="facts"):
    facts: dict[str, Any]


class UsageLine(_Line, tag="usage"):
    time: Time
    changes: dict[str, float]


class EarlierLine(_Line, tag="earlier"):
    starts: Annotated[list[Time], Meta(max_length=100_000)]


class SamplingLine(_Line, tag="sampling"):
    interval: Annotated[int, Meta(gt=0, le=10**12)]


class DelegateLine(_Line, tag="delegate"):
    name: str
    start: int | float
    end: int | float
    tid: int
    time: Time
    backend: str = ""


class DeviceLine(_Line, tag="device"):
    runtime: str
    requested: bool = True


class IdleLine(_Line, tag="idle"):
    """The device is busy from `since`, then idle and busy in turn at each edge but the last."""

    since: Time
    edges_us: Annotated[list[Annotated[int, Meta(ge=0, le=10**13)]], Meta(min_length=1)]
    own_work: tuple[tuple[int, Time], ...] = ()
    """Some steps' numbers, each with the device's time until it first reduced gradients."""


Line = (
    ProcessLine
    | ThreadLine
    | StepLine
    | NameLine
    | SpanLine
    | StackLine
    | SampleLine
    | SamplingLine
    | DelegateLine
    | DeviceLine
    | IdleLine
    | RingLine
    | FactsLine
    | UsageLine
    | EarlierLine
)
_DECODER = msgspec.json.Decoder(Line)
_TYPES = {line.__struct_config__.tag: line for line in get_args(Line)}


@dataclass
class Spans:
    """The content of one process's spans artifact."""

    process: ProcessLine | None = None
    threads: dict[int, str] = field(default_factory=dict)
    steps: list[StepLine] = field(default_factory=list)
    names: dict[int, NameLine] = field(default_factory=dict)
    spans: list[SpanLine] = field(default_factory=list)
    stacks: dict[int, tuple[Frame, ...]] = field(default_factory=dict)
    samples: list[SampleLine] = field(default_factory=list)
    sample_interval: int | None = None
    delegates: list[DelegateLine] = field(default_factory=list)
    device: DeviceLine | None = None
    idle: list[IdleLine] = field(default_factory=list)
    ring: RingLine | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    generators: set[str] = field(default_factory=set)
    usage: list[UsageLine] = field(default_factory=list)
    earlier_starts: list[int] = field(default_factory=list)

    def add(self, line: Line) -> None:
        if isinstance(line, SpanLine | StepLine) and line.end < line.start:
            line.end = line.start  # the wall clock was set back
        match line:
            case SpanLine():
                self.spans.append(line)
            case SampleLine():
                self.samples.append(line)
            case DelegateLine():
                self.delegates.append(line)
            case StepLine():
                self.steps.append(line)
            case NameLine():
                self.names[line.id] = line
            case StackLine():
                shared = self.stacks[line.like][: line.shared] if line.shared else ()
                self.stacks[line.id] = (*shared, *(Frame(*f[:2], f[2] or 0) for f in line.frames))
                self.generators.update(line.generators)
            case FactsLine():
                self.facts = line.facts
            case UsageLine():
                self.usage.append(line)
            case EarlierLine():
                self.earlier_starts = line.starts
            case ThreadLine():
                self.threads[line.tid] = line.name
            case SamplingLine():
                self.sample_interval = line.interval
            case ProcessLine():
                self.process = line
            case DeviceLine():
                self.device = line
            case IdleLine():
                self.idle.append(line)
            case RingLine():
                self.ring = line


def read_spans(path: Path, warn: Warn) -> Spans:
    spans = Spans()
    damaged = 0
    for text, complete in _lines(path, warn):
        try:
            if line := _decode(text):
                spans.add(line)
        except (ValueError, TypeError, KeyError, msgspec.DecodeError, RecursionError):
            damaged += complete
            limits.check_malformed(path, damaged)
    if damaged:
        warn(f"{damaged} damaged lines of {path.name} were left out")
    return spans


def _lines(path: Path, warn: Warn) -> Iterator[tuple[bytes, bool]]:
    """Yield each line, and whether it ended in a newline. A cut last line is not damage."""
    masker, rest = JsonMasker(), bytearray()
    for block in read_blocks(path, warn):
        first, *others = block.split(b"\n")
        rest += first
        if len(rest) > limits.RECORD_BYTES:
            rest = bytearray(b"?")
        if others:
            lines = masker.lines(b"\n".join([rest, *others[:-1]])).split(b"\n")
            rest = bytearray(others[-1])
            yield from ((line, True) for line in filter(bytes.strip, lines))
    yield masker.lines(bytes(rest)), False


def _decode(text: bytes) -> Line | None:
    line: Line
    try:
        line = _DECODER.decode(text)
    except (ValueError, msgspec.DecodeError):
        # msgspec refuses lone surrogates and NaN, both of which a job may put in a scope.
        members = json.loads(text.decode(errors="replace"))
        known = _TYPES.get(members["t"])
        return msgspec.convert(members, known) if known else None
    return line
