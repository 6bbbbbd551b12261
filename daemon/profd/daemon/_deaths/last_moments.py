"""Reads a dead process's last steps and stack samples from its flight recorder's memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._agents.sanitizing import sanitize, sanitize_frames, sanitize_gauges
from profd.daemon._captures.held_steps import HeldSteps
from profd.model import Frame, Gauge, Step, Thread
from profd.model._postmortems import SampledThread
from profd.model._secrets import JsonMasker

_STEPS = 20
_MARKS = 512
_MAX_THREADS = 32
_DEPTH = 100
_FRAMES_OF_OTHER_THREADS = 20
_SAMPLED_WITHIN_NS = 5_000_000_000
"""Threads are sampled in turn. One that has had no turn for longer has ended."""
_Small = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class _Line(msgspec.Struct):
    """Any line of the journal."""

    t: str
    id: int = 0
    name: str | int = ""
    frames: list[tuple[str, str, _Small]] = []
    like: int = 0
    shared: _Small = 0
    stack: int = 0
    tid: _Small = 0
    readings: dict[str, float] = {}
    time: Annotated[int, msgspec.Meta(ge=0, le=layout.NEVER)] = 0


_DECODER = msgspec.json.Decoder(_Line)


def read(memory: SharedMemory, ended: float) -> tuple[dict[str, Any], bool]:
    """Fields of a `Death`, and whether operators were being recorded at the end."""
    held = HeldSteps(memory, _MARKS, ended)
    steps = (Step(step=s.number, duration_ms=(s.end - s.start) / 1e6) for s in held.ended[-_STEPS:])
    last = memory.marks(1)
    training = (held.running and held.running.tid) or memory.word(layout.PID_AT)
    lines = list(_lines(memory.journal(held.now - _SAMPLED_WITHIN_NS)[0]))
    threads = _threads(lines, training, ended)
    readings = next((line.readings for line in reversed(lines) if line.t == "gauges"), {})
    gauges = sanitize_gauges(Gauge(name=name, value=value) for name, value in readings.items())
    fields: dict[str, Any] = {"steps": tuple(steps), "threads": threads, "gauges": gauges}
    if last:
        fields["step"] = min(last[0].step, layout.NEVER)
    if held.running:
        fields["since_step_s"] = sanitize((held.running.end - held.running.start) / 1e9)
    if threads and threads[0].thread.training:
        fields.update(frames=threads[0].thread.frames, where_age_s=threads[0].age_s)
    return fields, bool(last and last[0].operators)


def _threads(lines: list[_Line], training: int, ended: float) -> tuple[SampledThread, ...]:
    """The training thread first."""
    stacks: dict[int, list[tuple[str, str, int]]] = {}
    names, latest = {}, {}
    for line in lines:
        if line.t == "stack":
            stacks[line.id] = stacks.get(line.like, [])[: min(line.shared, _DEPTH)] + line.frames
        elif line.t == "thread":
            names[line.tid] = str(line.name)
        elif line.t == "sample" and line.stack in stacks and line.time <= ended * 1e9:
            latest[line.tid] = line
    newest = max((line.time for line in latest.values()), default=0)
    alive = [line for line in latest.values() if newest - line.time < _SAMPLED_WITHIN_NS]
    found = []
    for line in sorted(alive, key=lambda line: line.tid != training)[:_MAX_THREADS]:
        frames = sanitize_frames(
            [Frame(function=f, file=p, line=n) for f, p, n in stacks[line.stack]]
        )
        thread = Thread(
            tid=line.tid,
            name=sanitize(names.get(line.tid, "")),
            training=line.tid == training,
            frames=frames if line.tid == training else frames[-_FRAMES_OF_OTHER_THREADS:],
        )
        found.append(SampledThread(thread=thread, age_s=round(ended - line.time / 1e9, 3)))
    return tuple(found)


def _lines(pages: list[bytes]) -> Iterator[_Line]:
    for page in map(JsonMasker().lines, pages):
        for line in page.splitlines():
            with suppress(ValueError, RecursionError, msgspec.DecodeError):
                yield _DECODER.decode(line)
