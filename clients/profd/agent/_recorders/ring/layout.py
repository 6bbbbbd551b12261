"""The layout of the shared memory, which `ring.cpp` mirrors. docs/dev/formats.md has its parts.

Jobs outlive upgrades, so a changed layout needs a new `MAGIC`, and the daemon must read both.
"""

from struct import Struct
from typing import NamedTuple

MAGIC = b"profdrg1"

WORD = Struct("<Q")
NEXT_MARK_AT = 16
# The two rings' counters and that of the marks come first. Python writes the fields from here on.
MAGIC_AT = 64
PID_AT = 72
CLOCK_OFFSET_AT = 80
"""Unix time minus monotonic time, in nanoseconds. Marks and records have monotonic times."""
NEXT_PAGE_AT = 88
SCOPES_SINCE_AT = 96
"""The time since which every `agent.scope` has been recorded, or `NEVER`."""
NEVER = 2**62

MARK = Struct("<QQII")
"""A step's start, or a switch in mid-step: time, step number, thread id, and operators on."""
MARKS = 32_768
MARKS_AT = 4096

CHUNK_BYTES = 4096
CHUNK_HEADER = Struct("<QQQ8x")
"""The time at which a thread took the chunk, the chunk's number, and that thread's id."""
RECORDS = 254
LAG = 256
"""A chunk that is this many behind the newest gets no more records, and its names are not used."""
END, FUNCTION, BACKWARD, USER, AGENT_SCOPE, SEQUENCE, NAME, TEXT = range(8)
"""The kinds of record."""


class Ring(NamedTuple):
    """Chunks are numbered from 1, and chunk n lies at n modulo `chunks`."""

    id: int
    at: int
    chunks: int

    def chunk_at(self, number: int) -> int:
        return self.at + number % self.chunks * CHUNK_BYTES


OPERATORS = Ring(0, MARKS_AT + MARKS * MARK.size, 6144)
SCOPES = Ring(1, OPERATORS.at + OPERATORS.chunks * CHUNK_BYTES, 1024)
RINGS = (OPERATORS, SCOPES)

JOURNAL_AT = SCOPES.at + SCOPES.chunks * CHUNK_BYTES
PAGES = 32
PAGE_BYTES = 128 << 10
PAGE_HEADER = Struct("<QQ")
"""A page of the journal begins with its monotonic time, and the length of its lines."""

SIZE = JOURNAL_AT + PAGES * PAGE_BYTES

SECTION = Struct("<8sIIQ")
"""In an artifact, precedes consecutive chunks: `MAGIC`, the ring's id, their count, the first."""
MAX_WINDOW_BYTES = 512 << 20
"""The most that one window records, about 14 million operators. Reading takes six times that."""
