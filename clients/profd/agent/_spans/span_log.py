"""The span log: everything that a capture records in Python. docs/dev/formats.md has its format."""

from __future__ import annotations

import json
import os
import posix
from collections import deque
from collections.abc import Callable
from itertools import count
from time import time_ns
from typing import Any

from profd.agent._process import guard, identity
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.threads import RLock, get_native_id, listed
from profd.agent._shared.samples import Stack

active: SpanLog | None = None
"""The log of the capture that is recording now. Only `SpanRecorder` sets it."""

_LINES_PER_WRITE = 500  # keeps each hold of the GIL short


class SpanLog:
    """Any thread adds lines; `flush` moves them to a file in memory that the daemon can be sent."""

    def __init__(self) -> None:
        self.file = Descriptor.in_memory("profd-spans")
        self.lines_written = 0
        self.dumps: list[tuple[Descriptor, Callable[[], None]]] = []
        """ETDumps that spans refer to by index, each with the function that fills it."""
        self._lines: deque[str] = deque()
        self._names: dict[tuple[str, str], int] = {}
        self._stacks: dict[Stack, int] = {}
        self._ids = count(1)
        self._flushing = RLock()

    def line(self, kind: str, **fields: Any) -> None:
        self._lines.append(json.dumps({"t": kind, **fields}) + "\n")

    def name(self, name: str, category: str, args: dict[str, Any] | None = None) -> int:
        """An id for spans of this name. With `args`, it is a new one every time."""
        if args is None and (known := self._names.get((name, category))) is not None:
            return known
        number = next(self._ids)
        self.line("name", id=number, name=name, cat=category, args=args or {})
        if args is None:
            self._names[name, category] = number
        return number

    @guard.uncompiled
    def span(self, name: int, start: int, end: int, tid: int = 0) -> None:
        tid = tid or get_native_id()
        self._lines.append(
            f'{{"t":"span","name":{name},"tid":{tid},"start":{start},"end":{end}}}\n'
        )

    def stack(self, frames: Stack, generators: Callable[[], list[str]]) -> int:
        """An id for samples of this stack. `generators` is asked only about a new one."""
        number = self._stacks.get(frames)
        if number is None:
            number = self._stacks[frames] = next(self._ids)
            self.line("stack", id=number, frames=frames, generators=generators())
        return number

    def sample(self, time: int, tid: int, stack: int, state: str) -> None:
        self._lines.append(
            f'{{"t":"sample","stack":{stack},"tid":{tid},"time":{time},"state":"{state}"}}\n'
        )

    def describe_process(self, tid: int) -> None:
        """Log this process's pid, its recording thread `tid`, and the names of its threads."""
        self.line("process", pid=os.getpid(), tid=tid, worker=identity.worker_id())
        for native_id, name in listed().values():
            if native_id:
                self.line("thread", tid=native_id, name=name)

    def discard(self) -> None:
        self._lines.clear()
        self._names.clear()
        self._stacks.clear()

    def close(self) -> None:
        with self._flushing:
            self.file.close()

    def flush_if_full(self) -> None:
        """Flush rarely: each system call hands the GIL over, which slows the training thread."""
        if len(self._lines) >= _LINES_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        with self._flushing:
            if not self.file.intact:
                self._lines.clear()
            left = len(self._lines)
            while left:
                batch = min(left, _LINES_PER_WRITE)
                data = "".join([self._lines.popleft() for _ in range(batch)]).encode()
                while data:
                    data = data[posix.write(self.file.fileno(), data) :]
                left -= batch
                self.lines_written += batch


@guard.shield
def input_span(name: str, start: int) -> None:
    """Log a span from `start` until now, in which this thread was fetching data."""
    end, log = time_ns(), active
    if log is not None:
        log.span(log.name(name, "data"), start, end)
