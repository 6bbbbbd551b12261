"""Reads back the end of a command's output, where that went to a file.

Nothing stands between the command and its streams. What it wrote to a terminal or a pipe cannot be
read back, and need not be: the error follows it there.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from profd.model._secrets import mask

_LINES, _BYTES = 10, 2000


class Output:
    """Make it before the command starts."""

    def __init__(self, stdout: int | None) -> None:
        self._file = 1 if stdout is None else stdout
        self._start: int | None = None
        with suppress(OSError):
            own = os.fstat(self._file)
            if stat.S_ISREG(own.st_mode) and not os.path.samestat(own, os.fstat(2)):
                self._start = own.st_size

    def tail(self) -> str:
        if self._start is not None:
            # The descriptor itself may be only for writing.
            with suppress(OSError), open(f"/proc/self/fd/{self._file}", "rb") as file:
                file.seek(max(self._start, os.fstat(self._file).st_size - _BYTES))
                lines = file.read(_BYTES).decode(errors="replace").splitlines()
                return mask("\n".join(lines[-_LINES:]))
        return ""
