"""Builds the traces, captures and ETDumps that tests load. Times are microseconds from BASE."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

import flatbuffers
import msgspec
import pytest
import zstandard

from profd.model import MANIFEST, Artifact, Capture, Manifest, State, Target

ROOT = Path(__file__).parents[2]
ETDUMPS = ROOT / "tests/data/etdump"
PUBLISHED = ROOT.parent / "shared/data/traces"
needs_published_traces = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the published GPU traces are not beside this checkout"
)

BASE = 1_750_000_000 * 10**9
PID = 700


def ns(microseconds):
    return BASE + round(microseconds * 1000)


def op(name, start, end, cat="cpu_op", pid=PID, tid=PID, **args):
    times = {"ts": start, "dur": end - start}
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times, "args": args}


def flow(phase, number, time, cat="ac2g", pid=PID, tid=PID):
    event = {"ph": phase, "id": number, "pid": pid, "tid": tid, "ts": time, "cat": cat, "name": cat}
    return {**event, "bp": "e"} if phase == "f" else event


def counter(name, time, pid=PID, tid=PID, **values):
    return {"ph": "C", "name": name, "pid": pid, "tid": tid, "ts": time, "args": values}


def kineto(events, **metadata) -> bytes:
    document = {"baseTimeNanoseconds": BASE, **metadata, "traceEvents": events}
    return json.dumps(document, indent=1).encode()


def steps(*boundaries, first=0):
    """The `step` lines of a spans artifact: one between each two boundaries."""
    return [
        {"t": "step", "n": first + n, "start": ns(boundaries[n]), "end": ns(boundaries[n + 1])}
        for n in range(len(boundaries) - 1)
    ]


def name(number, text, cat="user_annotation", **args):
    return {"t": "name", "id": number, "name": text, "cat": cat, "args": args}


def span(number, start, end, tid=PID):
    return {"t": "span", "name": number, "tid": tid, "start": ns(start), "end": ns(end)}


def delegate(text, start, end, time, backend="npu", tid=PID):
    where = {"backend": backend, "tid": tid, "time": ns(time)}
    return {"t": "delegate", "name": text, "start": start, "end": end, **where}


def device(runtime="cuda", requested=True):
    return {"t": "device", "runtime": runtime, "requested": requested}


def spans(lines, pid=PID, worker=None) -> bytes:
    process = {"t": "process", "pid": pid, "tid": pid, "worker": worker}
    return "".join(json.dumps(line) + "\n" for line in [process, *lines]).encode()


def store(folder: Path, kind: str, content: bytes, pid=PID) -> Artifact:
    """Write `content` into a capture's folder, as an artifact of this kind."""
    folder.mkdir(exist_ok=True)
    packed = zstandard.compress(content)
    digest = hashlib.sha256(packed).hexdigest()
    file = f"{pid}-{digest[:8]}.{kind}.zst"
    (folder / file).write_bytes(packed)
    return Artifact(kind=kind, file=file, pid=pid, size=len(packed), sha256=digest)


def target(folder: Path, lines, events=None, more=(), pid=PID, **fields) -> Target:
    """A target with these spans lines and Kineto events. The job saw its own pid as PID.

    `pid` is the one that the daemon knew it by, and `more` are further artifacts.
    """
    artifacts = [store(folder, "spans", spans(lines), pid), *more]
    if events is not None:
        artifacts.append(store(folder, "kineto", kineto(events), pid))
    return Target(pid=pid, state=State.STORING, artifacts=tuple(artifacts), **fields)


def manifest(folder: Path, *targets: Target, version=1, **fields) -> Path:
    content = Manifest(format=version, capture=Capture(id="test", targets=targets, **fields))
    (folder / MANIFEST).write_bytes(msgspec.json.encode(content))
    return folder


def capture(folder: Path, lines, events=None, **fields) -> Path:
    """Write a capture of one target, and return its folder."""
    return manifest(folder, target(folder, lines, events, **fields))


def timeline(trace, *kinds):
    """Each span's name, start and end, in microseconds from BASE."""
    return [
        (event.name, (event.start - BASE) / 1000, (event.start + event.duration - BASE) / 1000)
        for event in trace.spans(*kinds)
    ]


def etdump(runs, *, prefixed=True, repeat=1) -> bytes:
    """Runs of (name, delegated, instruction, start, end), written by the flatbuffers library.

    With `repeat`, each vector points at each of its tables that many times.
    """
    builder = flatbuffers.Builder()

    def table(offsets, scalars=()):
        builder.StartObject(8)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for prepend, *slot_value_default in scalars:
            prepend(*slot_value_default)
        return builder.EndObject()

    def vector(tables):
        builder.StartVector(4, len(tables) * repeat, 4)
        for offset in reversed(tables * repeat):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def event(text, delegated, instruction, start, end):
        scalars = [
            (builder.PrependInt32Slot, 2, instruction, -1),
            (builder.PrependUint64Slot, 6, start, 0),
            (builder.PrependUint64Slot, 7, end, 0),
        ]
        return table({0: table({4 if delegated else 0: builder.CreateString(text)}, scalars)})

    blocks = [
        table({0: builder.CreateString("Execute"), 3: vector([event(*e) for e in run])})
        for run in runs
    ]
    root = table({1: vector(blocks)})
    (builder.FinishSizePrefixed if prefixed else builder.Finish)(root, b"ED00")
    return bytes(builder.Output())
