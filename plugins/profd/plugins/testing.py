"""Helpers for a plugin's own tests: a small sample trace, and checks of the contract.

    def test_conforms(tmp_path):
        check_exporter(MyExporter, tmp_path)

The checks raise AssertionError, and need no test framework.
"""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Iterable
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import zstandard

from profd.model import MANIFEST, Artifact, Capture, Invalid, Manifest, State, Target
from profd.plugins._contract import TARGET_UNIT, Plugin, PluginKind, describe
from profd.plugins._options import Value, typed_options
from profd.trace import Clocks, Trace, TraceError, load

__all__ = ["check_converter", "check_exporter", "sample_trace", "write_sample_capture"]

AWKWARD_NAME = 'say "hi", <b>\\\n\u6f22\U0001f600\udc80'
"""The name of a scope in the sample. Jobs really do produce all of these characters."""

_START_NS = 1_750_000_000 * 10**9
_STEP_NS = 1_000_000
# Name, category, and start and end in microseconds from the start of each step.
_SPANS = (
    ("forward", "user_annotation", 10, 600),
    ("aten::linear", "cpu_op", 20, 320),
    ("aten::addmm", "cpu_op", 50, 300),
    (AWKWARD_NAME, "user_annotation", 400, 400),
    ("Optimizer.step#SGD.step", "user_annotation", 700, 1000),
)
# Microseconds from the start of each step, and the innermost frame.
_SAMPLES = (
    (100, ("forward", "/job/model.py", 12)),
    (500, ("forward", "/job/model.py", 14)),
    (900, ("step", "/venv/lib/python3.11/site-packages/torch/optim/sgd.py", 120)),
)
_TENSOR_BYTES = 4096


def write_sample_capture(folder: Path, delegate_events: Iterable[str] = ("conv",)) -> Path:
    """Write a made-up capture of two ranks and two 1 ms steps into `folder`, and return it.

    Each step has spans, three stack samples, and the allocation and freeing of a tensor. In
    each, the back end `npu` reports each of `delegate_events`, 100,000 ticks long.
    """
    folder.mkdir(parents=True, exist_ok=True)
    names = list(delegate_events)
    targets = []
    for rank, pid in enumerate((4100, 4200)):
        lines = "".join(json.dumps(line) + "\n" for line in _lines(pid, names))
        kineto = {"baseTimeNanoseconds": _START_NS, "traceEvents": list(_memory_events(pid))}
        artifacts = (
            _store(folder, pid, "spans", lines),
            _store(folder, pid, "kineto", json.dumps(kineto)),
        )
        targets.append(
            Target(pid=pid, rank=rank, world_size=2, state=State.COMPLETE, artifacts=artifacts)
        )
    capture = Capture(id="sample", state=State.COMPLETE, targets=tuple(targets))
    (folder / MANIFEST).write_bytes(msgspec.json.encode(Manifest(capture=capture)))
    return folder


def _store(folder: Path, pid: int, kind: str, text: str) -> Artifact:
    content, file = zstandard.compress(text.encode()), f"{pid}.{kind}.zst"
    (folder / file).write_bytes(content)
    digest = hashlib.sha256(content).hexdigest()
    return Artifact(kind=kind, file=file, pid=pid, size=len(content), sha256=digest)


def _memory_events(pid: int) -> Iterable[dict[str, Any]]:
    event = {"ph": "i", "cat": "cpu_instant_event", "s": "t", "name": "[memory]"}
    tensor = {"Device Type": 0, "Device Id": -1, "Addr": 1 << 40, "Total Reserved": 0}
    for step in range(2):
        for time, change in ((60, _TENSOR_BYTES), (800, -_TENSOR_BYTES)):
            args = {**tensor, "Bytes": change, "Total Allocated": max(change, 0)}
            yield {**event, "pid": pid, "tid": pid, "ts": step * 1000 + time, "args": args}


def _lines(pid: int, delegate_events: list[str]) -> Iterable[dict[str, Any]]:
    yield {"t": "process", "pid": pid, "tid": pid, "worker": None}
    for number, (name, category, _, _) in enumerate(_SPANS):
        args = {"layer": number, "label": name}
        yield {"t": "name", "id": number, "name": name, "cat": category, "args": args}
    for number, (_, frame) in enumerate(_SAMPLES):
        yield {"t": "stack", "id": number, "frames": [("train", "/job/train.py", 30), frame]}
    for step in range(2):
        origin = _START_NS + step * _STEP_NS
        yield {"t": "step", "n": step, "start": origin, "end": origin + _STEP_NS}
        for number, (_, _, start, end) in enumerate(_SPANS):
            times = {"start": origin + start * 1000, "end": origin + end * 1000}
            yield {"t": "span", "name": number, "tid": pid, **times}
        for number, (time, _) in enumerate(_SAMPLES):
            yield {"t": "sample", "stack": number, "tid": pid, "time": origin + time * 1000}
        for number, name in enumerate(delegate_events, 1):
            ticks = {"start": number * 100_000, "end": (number + 1) * 100_000}
            where = {"backend": "npu", "tid": pid, "time": origin + 500_000}
            yield {"t": "delegate", "name": name, **ticks, **where}


def sample_trace(clocks: Clocks | None = None, delegate_events: Iterable[str] = ("conv",)) -> Trace:
    """The trace of the capture that `write_sample_capture` writes."""
    with tempfile.TemporaryDirectory() as folder:
        return load(write_sample_capture(Path(folder), delegate_events), clocks)


def check_exporter(exporter: Any, folder: Path, **options: Value) -> list[Path]:
    """Export the sample into a new folder inside `folder`, and return the files."""
    plugin, values = _check_contract("exporter", exporter, options)
    trace = sample_trace()
    before = astuple(trace.events)
    scratch = Path(tempfile.mkdtemp(dir=folder))
    files = exporter(**values).export(trace, scratch / f"sample{plugin.suffixes[0]}")
    _require(isinstance(files, list), f"export returned {files!r}, not a list of paths")
    written = {path for path in scratch.rglob("*") if path.is_file()}
    _require(set(map(Path, files)) == written, f"export wrote {written} but returned {files}")
    unchanged = map(np.array_equal, before, astuple(trace.events))
    _require(all(unchanged), "export changed the trace")
    _require(any(path.stat().st_size for path in written), "export wrote nothing")
    return list(map(Path, files))


def check_converter(converter: Any, names: Iterable[str] = ("conv",), **options: Value) -> Trace:
    """Convert events with these names to milliseconds, and return the trace that holds them."""
    plugin, values = _check_contract("converter", converter, options)
    unit = {TARGET_UNIT: "ms"} if plugin.takes_target_unit else {}
    try:
        return sample_trace(Clocks(partial(converter, **values, **unit)), names)
    except TraceError as error:
        raise AssertionError(str(error)) from error


def _check_contract(
    kind: PluginKind, plugin: Any, options: dict[str, Value]
) -> tuple[Plugin, dict[str, Value]]:
    try:
        described = describe(kind, getattr(plugin, "__name__", kind), plugin)
        values = typed_options(described, options)
    except Invalid as error:
        raise AssertionError(str(error)) from None
    _require(bool(described.summary), "it needs a docstring, which `profctl plugins` shows")
    return described, values


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
