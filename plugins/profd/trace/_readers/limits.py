"""How much input the readers accept."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from profd.trace._errors import TraceError

EXPANSION = 250
"""How many times its size a compressed file may expand to. Real traces expand 10 to 30 times."""
FREE_BYTES = 1 << 20
"""Content that does not count towards `EXPANSION`, so that any small file can be read."""
FILE_BYTES = 16 << 30
ETDUMP_BYTES = 512 << 20
RING_EXPANSION = 2500
"""A thread that runs one operator and ends leaves a chunk that is nearly all zeros."""
RING_BYTES = 640 << 20
"""One target's. The agent ends a window a little before it gets there."""
MANIFEST_BYTES = 64 << 20
RECORD_BYTES = 32 << 20
"""One event, one line of a spans artifact, or the keys before or after the events."""
MALFORMED_RECORDS = 100_000
STACK_FRAMES = 4096
SHARED_FRAMES = 100
NESTING_DEPTH = 1000
SCOPE_ARGUMENT_BYTES = 1 << 30
"""The arguments of one target's scopes. They are stored once, and copied to each span."""
SOURCE_FILES = 100_000
SOURCE_BYTES = 64 << 30


def size_text(size: int) -> str:
    return f"{size >> 30} GB" if size >= 1 << 30 else f"{size >> 20} MB"


TOO_MANY_SCOPE_ARGUMENTS = (
    f"Its scopes' arguments take over {size_text(SCOPE_ARGUMENT_BYTES)} in all, which is the "
    "limit. Give scopes smaller arguments, or capture fewer steps."
)


def check_source(folder: Path, files: Collection[Path]) -> None:
    """Refuse a folder or a capture that is too large, before any of its files is read."""
    advice = "Give a folder with fewer ranks, or one file."
    if len(files) > SOURCE_FILES:
        raise TraceError(f"{folder} has over {SOURCE_FILES:,} files, which is the limit. {advice}")
    size = 0
    for path in files:
        with suppress(OSError, ValueError):  # the file's own reader reports it
            size += path.stat().st_size
    if size > SOURCE_BYTES:
        raise TraceError(
            f"The files in {folder} take over {size_text(SOURCE_BYTES)}, which is the limit. "
            f"{advice}"
        )


def check_malformed(path: Path, count: int) -> None:
    """Refuse a file that is mostly junk. Skipping a record costs far more than its few bytes."""
    if count > MALFORMED_RECORDS:
        raise TraceError(
            f"{path} has over {MALFORMED_RECORDS:,} malformed records, which is the limit. "
            "Check that it is a trace, and copy or record it again."
        )
