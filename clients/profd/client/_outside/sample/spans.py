"""Turns py-spy's Chrome trace, which has only the changes of each stack, back into samples."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from profd.agent._shared.samples import Stack
from profd.client._outside.pyspy import path_in
from profd.client._outside.sample.record import Recording
from profd.model import ProfdError

_THREAD = re.compile(r"thread \((\w+)\)(?:: (.*))?", re.DOTALL)
_ABOVE_ANY_TID = 1 << 22


class _Location(Struct, gc=False):
    filename: str = ""
    line: int | None = None


class _Event(Struct, gc=False):
    ph: str
    name: str
    pid: int
    tid: int
    ts: int
    args: _Location


@dataclass
class Thread:
    name: str
    reported_id: int
    changes: list[tuple[int, Stack]] = field(default_factory=list)
    """Each stack, and when it was first seen."""


def read_threads(recording: Recording) -> dict[int, dict[int, Thread]]:
    """The recorded threads, by pid and then by thread id."""
    try:
        text = recording.output.read_bytes()
        events = msgspec.json.decode(text, type=list[_Event])
    except (ValueError, msgspec.DecodeError) as error:
        raise ProfdError(f"py-spy's output cannot be read ({error}). Upgrade py-spy.") from None
    processes: dict[int, dict[int, Thread]] = defaultdict(dict)
    # py-spy keeps one stack for each pthread id, which a fork shares with its parent. So the events
    # are replayed as it made them, and each result is stored under the process that it names.
    stacks: dict[int, list[tuple[str, str, int]]] = defaultdict(list)
    path = cache(path_in)
    for (pid, handle, micros), changes in groupby(events, lambda e: (e.pid, e.tid, e.ts)):
        stack = stacks[handle]
        for event in changes:
            if event.ph == "B":
                stack.append((event.name, path(pid, event.args.filename), event.args.line or 0))
            elif event.ph == "E" and stack:
                stack.pop()
        # Frames with no file stand for the processes, and the last of them for the thread.
        labels = [name for name, file, _ in stack if not file]
        if labels and (label := _THREAD.fullmatch(labels[-1])):
            name = label[2] or ""
            tid = (
                int(label[1]) if label[1].isdecimal() else _ABOVE_ANY_TID + handle % _ABOVE_ANY_TID
            )
            thread = processes[pid].setdefault(
                pid if name == "MainThread" else tid, Thread(name, tid)
            )
            frames = tuple(frame for frame in stack if frame[1])
            thread.changes.append((recording.started_ns + micros * 1000, frames))
    return processes


def span_records(
    recording: Recording, pid: int, threads: dict[int, Thread]
) -> Iterator[dict[str, Any]]:
    """The records of one process's spans file. A stack is sampled until the next one appears."""
    interval, last_seen = recording.interval_ns, recording.seen.last_seen
    yield {"t": "process", "pid": pid, "tid": pid, "worker": None}
    yield {"t": "sampling", "interval": interval}
    numbers: dict[Stack, int] = {}
    # In a container, or before Python 3.11, py-spy's ids are not the ones that /proc lists.
    same_ids = any(thread.reported_id == pid for thread in threads.values())
    # Viewers show threads in this order, so the busiest comes first.
    for tid, thread in sorted(threads.items(), key=lambda pair: -len(pair[1].changes)):
        yield {"t": "thread", "tid": tid, "name": thread.name or f"thread {tid}"}
        ended = last_seen.get(tid, 0 if same_ids else last_seen.get(pid, 0))
        time, last = thread.changes[0][0], thread.changes[-1][0]
        ends = [*(start for start, _ in thread.changes[1:]), max(ended, last + 1)]
        for (_, stack), end in zip(thread.changes, ends, strict=True):
            times = range(time, end, interval)
            time += len(times) * interval
            if stack and times and stack not in numbers:
                numbers[stack] = len(numbers)
                yield {"t": "stack", "id": numbers[stack], "frames": stack}
            for at in times if stack else ():
                yield {"t": "sample", "stack": numbers[stack], "tid": tid, "time": at}
