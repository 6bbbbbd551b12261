"""Writes stack samples, facts and the longer garbage collections into the shared memory.

The journal is a ring of pages, whose lines are those of a span log. Each page names the stacks and
threads that it uses, so any run of pages can be read alone. Only the link thread writes.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from time import monotonic_ns, time_ns
from typing import Any

from profd.agent._process import stacks
from profd.agent._process.gc_timing import GcEvents
from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.layout import PAGE_BYTES, PAGE_HEADER, WORD
from profd.agent._recorders.sampling.sampler import Round, Sample
from profd.agent._shared.samples import Stack

_REPEAT_NS, _MAX_REPEATS = 20_000_000, 100
_DEPTH = 100
_MAX_TEXT = 200
_MIN_COLLECTION_NS = 200_000
_GC_NAME = 0
_OF_THE_MOMENT = ("history", "memory_curve", "cpu_curve")
"""Facts that are long, and soon out of date."""


class Journal:
    def __init__(self, write: Callable[[int, bytes], None]) -> None:
        """`write` takes an offset in the shared memory."""
        self.collections = GcEvents()
        self._write = write
        self._pages = self._page_at = 0
        self._used = PAGE_BYTES
        self._in_page: dict[object, int] = {}
        """The stacks, threads and other lines that this page has, each with its id."""
        self._last_id = _GC_NAME
        self._callers: dict[tuple[int, object], int] = {}
        """This page's stacks as a tree: the node for each node and frame below it."""
        self._stack_at = [0]
        """For each node, the id of a stack that passes through it."""
        self._facts = ""
        """The line with which each page begins."""

    def note_samples(self, found: Round, device: str) -> None:
        times = found.times(_REPEAT_NS, _MAX_REPEATS)
        for sample in found.samples:
            if sample.tid and sample.stack:
                self._add(self._sample_lines, sample, times, device)

    def note_collections(self) -> None:
        for start, end, tid in self.collections.drain():
            if end - start >= _MIN_COLLECTION_NS:
                self._add(self._collection_lines, start, end, tid)

    def note_gauges(self, readings: dict[str, float]) -> None:
        self._add(partial(_line, "gauges", readings=readings))

    def note_usage(self, changes: dict[str, float]) -> None:
        self._add(partial(_line, "usage", time=time_ns(), changes=changes))

    def note_idle_device(self, **fields: object) -> None:
        self._add(partial(_line, "idle", **fields))

    def note_facts(self, facts: dict[str, Any]) -> None:
        lasting = _line("facts", facts={k: v for k, v in facts.items() if k not in _OF_THE_MOMENT})
        self._facts = lasting if len(lasting) < PAGE_BYTES // 4 else ""
        self._add(partial(_line, "facts", facts=facts))

    def _sample_lines(self, sample: Sample, times: range, device: str) -> str:
        lines, stack = "", sample.stack[-_DEPTH:]
        if device and self._is_new(device):
            lines += _line("device", runtime=device, requested=False)
        if self._is_new((sample.tid, sample.name)):
            lines += _line("thread", tid=sample.tid, name=sample.name[:_MAX_TEXT])
        if (number := self._in_page.get(stack)) is None:
            number = self._is_new(stack)
            lines += self._stack_line(number, stack, stacks.generators(sample.ident))
        start = f'{{"t":"sample","stack":{number},"tid":{sample.tid},"state":"{sample.state}"'
        return lines + "".join([f'{start},"time":{time}}}\n' for time in times])

    def _stack_line(self, number: int, stack: Stack, generators: list[str]) -> str:
        """A framework's stacks are long and alike, so each borrows its start from another."""
        node = shared = 0
        while shared < len(stack) and (node, stack[shared]) in self._callers:
            node, shared = self._callers[node, stack[shared]], shared + 1
        fields: dict[str, Any] = {"like": self._stack_at[node], "shared": shared} if shared else {}
        for frame in stack[shared:]:
            self._callers[node, frame] = len(self._stack_at)
            node = len(self._stack_at)
            self._stack_at.append(number)
        if generators:
            fields["generators"] = generators
        frames = [(f[:_MAX_TEXT], file[-_MAX_TEXT:], line) for f, file, line in stack[shared:]]
        return _line("stack", id=number, frames=frames, **fields)

    def _collection_lines(self, start: int, end: int, tid: int) -> str:
        name = _line("name", id=_GC_NAME, name="garbage collection", cat="gc")
        span = _line("span", name=_GC_NAME, tid=tid, start=start, end=end)
        return name + span if self._is_new(_GC_NAME) else span

    def _is_new(self, key: object) -> int:
        """A new id, or 0 if this page has the key already."""
        if key in self._in_page:
            return 0
        self._in_page[key] = self._last_id = self._last_id + 1
        return self._last_id

    def _add(self, make_lines: Callable[..., str], *arguments: Any) -> None:
        room = PAGE_BYTES - PAGE_HEADER.size
        data = make_lines(*arguments).encode()
        if self._used + len(data) > room:
            self._turn_page()
            data = make_lines(*arguments).encode()
        if self._used + len(data) <= room:
            self._write(self._page_at + PAGE_HEADER.size + self._used, data)
            self._used += len(data)
            self._write(self._page_at + WORD.size, WORD.pack(self._used))  # last, for readers

    def _turn_page(self) -> None:
        self._page_at = layout.JOURNAL_AT + self._pages % layout.PAGES * PAGE_BYTES
        self._write(self._page_at, PAGE_HEADER.pack(monotonic_ns(), 0))
        self._pages += 1
        self._write(layout.NEXT_PAGE_AT, WORD.pack(self._pages))
        self._used = 0
        self._in_page.clear()
        self._callers, self._stack_at = {}, [0]
        self._add(str, self._facts)


def _line(kind: str, **fields: Any) -> str:
    return json.dumps({"t": kind, **fields}) + "\n"
