"""File descriptors that the job may close behind the agent's back."""

from __future__ import annotations

import errno
import os
import posix

from profd.agent._process import guard

_CLOSE_ON_EXEC_AND_ALLOW_SEALS = 3


class Descriptor:
    """An open file that is checked against its inode before each use.

    A job that closes every descriptor gets our number again for its next file. Writing to it, or
    closing it, would then damage that file.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._inode = self._identify()

    @classmethod
    def in_memory(cls, name: str) -> Descriptor:
        """A new file that needs no disk."""
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create(name, _CLOSE_ON_EXEC_AND_ALLOW_SEALS))
        import ctypes  # conda's Python 3.10 is built against a libc too old to have the call

        libc = ctypes.CDLL(None, use_errno=True)
        number = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC_AND_ALLOW_SEALS)
        if number < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(number)

    @property
    def intact(self) -> bool:
        try:
            return self._identify() == self._inode
        except OSError as error:
            if guard.raised_by_signal_handler(error):  # a TimeoutError is an OSError too
                raise
            return False

    @property
    def unchecked(self) -> int:
        """The number, for a use that could not harm another file. Checking releases the GIL."""
        return self._number

    @property
    def identity(self) -> tuple[int, int, int]:
        """The number, device and inode, for C code that checks them without the GIL."""
        return self._number, *self._inode

    def fileno(self) -> int:
        if not self.intact:
            raise OSError(errno.EBADF, "the job has closed the agent's file")
        return self._number

    def close(self) -> None:
        if self.intact:
            number, self._number = self._number, -1
            posix.close(number)

    def _identify(self) -> tuple[int, int]:
        info = os.fstat(self._number)
        return info.st_dev, info.st_ino
