"""Samples every thread's stack into the shared memory, with the longer garbage collections.

The journal is a ring of pages, whose lines are those of a span log. Each page names the stacks and
threads that it uses, so any run of pages can be read alone. Only the link thread writes.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from time import monotonic_ns, time_ns
from typing import Any

from profd.agent._process import stacks, threads
from profd.agent._process.gc_timing import GcEvents
from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.layout import PAGE_BYTES, PAGE_HEADER, WORD

_THREADS_AT_ONCE = 12
_DEPTH = 100
_MAX_TEXT = 200
_MIN_COLLECTION_NS = 200_000
_GC_NAME = 0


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
        self._turn = 0

    def sample(self, training: int, device: str, tell: Callable[[int, stacks.Stack], None]) -> None:
        """Sample the thread with this ident, and the next few of the others in turn.

        `tell` gets each ident and stack, before a write lets that thread run on.
        """
        listed = threads.listed()
        others = [ident for ident in listed if ident != training]
        if len(others) > _THREADS_AT_ONCE:
            self._turn = (self._turn + _THREADS_AT_ONCE) % len(others)
            others = (others[self._turn :] + others)[:_THREADS_AT_ONCE]
        for ident in (training, *others):
            tid, name = listed.get(ident, (0, ""))
            if tid and (stack := stacks.stack_of(ident)):
                tell(ident, stack)
                self._add(self._sample_lines, stack[-_DEPTH:], tid, name, time_ns(), device)
        for start, end, tid in self.collections.drain():
            if end - start >= _MIN_COLLECTION_NS:
                self._add(self._collection_lines, start, end, tid)

    def note_gauges(self, readings: dict[str, float]) -> None:
        self._add(partial(_line, "gauges", readings=readings))

    def _sample_lines(
        self, stack: stacks.Stack, tid: int, name: str, time: int, device: str
    ) -> str:
        lines = ""
        if device and self._is_new(device):
            lines += _line("device", runtime=device, requested=False)
        if self._is_new((tid, name)):
            lines += _line("thread", tid=tid, name=name[:_MAX_TEXT])
        if (number := self._in_page.get(stack)) is None:
            number = self._is_new(stack)
            frames = [(each[:_MAX_TEXT], file[-_MAX_TEXT:], line) for each, file, line in stack]
            lines += _line("stack", id=number, frames=frames)
        return f'{lines}{{"t":"sample","stack":{number},"tid":{tid},"time":{time}}}\n'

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
        if len(data) <= room:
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


def _line(kind: str, **fields: Any) -> str:
    return json.dumps({"t": kind, **fields}) + "\n"
