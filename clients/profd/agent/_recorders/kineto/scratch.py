"""A temporary file for the trace. It has no name, so a job that is killed leaves nothing behind.

Kineto writes to its path with ".tmp" added, and then renames that onto the path. It gets the file's
link in /proc with a NUL after it, where the kernel stops reading. So both of its names are that
link, and Linux lets anything be renamed onto itself. Where that fails, as it may in a sandbox, the
file keeps its name until it is taken.
"""

from __future__ import annotations

import errno
import os
import posix
import re
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from profd.agent._process import threads
from profd.agent._process.descriptors import Descriptor

_TRACE_BYTES_PER_OPERATOR = 600
_PLAIN_PATH = re.compile(r"/[\w./+@-]*\Z", re.ASCII).match  # Kineto copies it into its JSON as is
_TAIL_BYTES = 8192
_DESCRIPTOR_WAIT_S = 2.0
_FULL_BYTES = 1 << 20
_FREE_SPACE = "Free some space, or set its TMPDIR."
NO_DESCRIPTORS = "the job had run out of file descriptors. Try again, or raise its `ulimit -n`."

Save = Callable[[Callable[[str], object]], None]
"""Takes a function that writes the trace to a path, and calls it."""


class Scratch:
    def __init__(self, may_wait: bool) -> None:
        """With `may_wait`, it waits a moment for a job that has run out of descriptors."""
        self.problem = f"no temporary directory of the job is writable. {_FREE_SPACE}"
        """Why there is no trace, and what to try."""
        self._wait_s = _DESCRIPTOR_WAIT_S if may_wait else 0
        self._file: Descriptor | None = None
        self._place = self._name = ""
        self._needed = 0

    def create(self, operators: int) -> Save | None:
        """Make the file, if possible where the trace has room."""
        self.close()  # a signal handler may have interrupted an earlier call
        places = [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm"]
        self._needed = needed = operators * _TRACE_BYTES_PER_OPERATOR
        for place in sorted(filter(_PLAIN_PATH, places), key=lambda place: _free(place) < needed):
            self._place, self._name = place, f"{place}/profd-trace-{os.urandom(6).hex()}"
            self._file = self._open(f"{self._name}.tmp", os.O_RDWR | os.O_CREAT | os.O_EXCL)
            if self._file is not None or self.problem == NO_DESCRIPTORS:
                break
        if self._file is None:
            return None
        with suppress(OSError):
            os.rename(_link(self._file), _link(self._file))
            self.unlink()
        if (for_kineto := self._open(os.devnull, os.O_RDONLY)) is not None:
            for_kineto.close()
        elif self.problem == NO_DESCRIPTORS:
            self.close()
            return None
        return self._save

    def take(self) -> Descriptor | None:
        """The saved trace. None if it is not whole: a failed save does not raise."""
        if self._file is None:
            return None
        if _free(self._place) < self._needed + _FULL_BYTES:
            self.problem = f"torch could not save it in {self._place}, which is full. {_FREE_SPACE}"
        else:
            self.problem = (
                f"torch could not write its file in {self._place}. The job may have been out of "
                "file descriptors, or over a quota. Try again."
            )
        with suppress(OSError):
            if _mend_ending(self._file.fileno()):
                trace, self._file = self._file, None
                return trace
        return None

    def unlink(self) -> None:
        name, self._name = self._name, ""
        for path in (f"{name}.tmp", name) if name else ():
            with suppress(OSError):
                os.unlink(path)

    def close(self) -> None:
        self.unlink()
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _save(self, write: Callable[[str], object]) -> None:
        if self._file is not None and self._file.intact:
            write(self._name or f"{_link(self._file)}\0")

    def _open(self, path: str, flags: int) -> Descriptor | None:
        deadline = monotonic() + self._wait_s
        while True:
            try:
                return Descriptor(posix.open(path, flags, 0o600))
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE):
                    return None
            if monotonic() >= deadline:
                self.problem = NO_DESCRIPTORS
                return None
            threads.sleep(0.05)


def _link(file: Descriptor) -> str:
    return f"/proc/self/fd/{file.unchecked}"


def _mend_ending(file: int) -> bool:
    """Kineto gives the path after the last event, with our NUL. Returns whether it got that far."""
    start = max(os.fstat(file).st_size - _TAIL_BYTES, 0)
    tail = os.pread(file, _TAIL_BYTES, start)
    if (at := tail.rfind(b"\0")) >= 0:
        os.pwrite(file, b" ", start + at)
    return b'"traceName"' in tail and tail.rstrip().endswith(b"}")


def _free(place: str) -> int:
    try:
        info = os.statvfs(place)
    except OSError:
        return 0
    return info.f_bavail * info.f_frsize
