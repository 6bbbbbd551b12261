"""Copies from the shared memory while the job writes to it, or after the job has died.

The agent and the daemon both use this. The job owns the memory, so no number in it is trusted:
each is only ever used modulo a fixed size, and no loop runs for longer than the memory is large.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.layout import CHUNK_BYTES, LAG, MARK, MARKS, NEVER, Ring

_CHUNKS_AT_ONCE = 256


class Mark(NamedTuple):
    time: int
    step: int
    tid: int
    operators: int


class SharedMemory:
    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        """`read` takes a size and an offset."""
        self._read = read

    def word(self, at: int) -> int:
        return min(int(layout.WORD.unpack(self._read(8, at))[0]), NEVER)

    def next_chunk(self, ring: Ring) -> int:
        return self.word(8 * ring.id)

    def first_chunk_since(self, ring: Ring, time: int) -> int:
        """The first chunk that the records from this time on need. It may be overwritten."""
        stop = self.next_chunk(ring)
        held = range(max(stop - ring.chunks, 1), stop)
        index = bisect_right(held, time, key=lambda number: self.chunk_time(ring, number))
        return max(held.start + index - LAG - 1, 1)

    def complete_since(self, ring: Ring) -> int:
        """The time from which the ring has every record, with some room for those now coming."""
        oldest = self.next_chunk(ring) - ring.chunks
        return self.chunk_time(ring, oldest + LAG + LAG // 4) if oldest > -LAG // 4 else 0

    def sections(self, ring: Ring, first: int, stop: int) -> Iterator[bytes]:
        """Those of the chunks from `first` up to `stop` that are still held, as an artifact."""
        first = max(first, stop - ring.chunks)
        while first < stop:
            count = min(stop - first, _CHUNKS_AT_ONCE, ring.chunks - first % ring.chunks)
            data = self._read(count * CHUNK_BYTES, ring.chunk_at(first))
            # Asked after the copy, since a writer may have overtaken us during it.
            lost = max(self.next_chunk(ring) - ring.chunks - first, 0)
            if lost < count:
                header = layout.SECTION.pack(layout.MAGIC, ring.id, count - lost, first + lost)
                yield header + data[lost * CHUNK_BYTES :]
            first += count

    def marks(self, count: int = MARKS) -> list[Mark]:
        """The newest `count`, oldest first."""
        stop = self.word(layout.NEXT_MARK_AT)
        data = self._read(MARKS * MARK.size, layout.MARKS_AT)
        first = max(max(self.word(layout.NEXT_MARK_AT), stop) - MARKS + 1, stop - count, 0)
        at, size = first % MARKS * MARK.size, max(stop - first, 0) * MARK.size
        return list(map(Mark._make, MARK.iter_unpack((data[at:] + data[:at])[:size])))

    def last_step(self) -> int:
        at = layout.MARKS_AT + (self.word(layout.NEXT_MARK_AT) - 1) % MARKS * MARK.size
        return Mark._make(MARK.unpack(self._read(MARK.size, at))).step

    def journal(self, since: int) -> tuple[list[bytes], bool]:
        """The lines of each page that reaches past this time, and whether they go back to it."""
        pages: list[bytes] = []
        stop = self.word(layout.NEXT_PAGE_AT)
        for number in reversed(range(max(stop - layout.PAGES, 0), stop)):
            at = layout.JOURNAL_AT + number % layout.PAGES * layout.PAGE_BYTES
            time, length = layout.PAGE_HEADER.unpack(self._read(layout.PAGE_HEADER.size, at))
            room = layout.PAGE_BYTES - layout.PAGE_HEADER.size
            lines = self._read(min(length, room), at + layout.PAGE_HEADER.size)
            if number <= self.word(layout.NEXT_PAGE_AT) - layout.PAGES:
                return pages[::-1], False  # it is the next to be reused
            pages.append(lines[: lines.rfind(b"\n") + 1])
            if time <= since:
                break
        return pages[::-1], True

    def chunk_time(self, ring: Ring, number: int) -> int:
        header = self._read(layout.CHUNK_HEADER.size, ring.chunk_at(number))
        time, found, _ = layout.CHUNK_HEADER.unpack(header)
        # With another number, it has either been reused, or its writer has only just taken it.
        return int(time) if found == number else 0 if found > number else NEVER
