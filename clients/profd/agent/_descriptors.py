"""File descriptors that the job may close behind the agent's back."""

from __future__ import annotations

import errno
import os


class Descriptor:
    """An open file that is known by its inode.

    A job that closes every descriptor gets our number again for its next file. Writing to it, or
    closing it, would then damage that file.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._inode = self._identify()

    @property
    def intact(self) -> bool:
        try:
            return self._identify() == self._inode
        except OSError:
            return False

    def fileno(self) -> int:
        if not self.intact:
            raise OSError(errno.EBADF, "the job has closed the agent's file")
        return self._number

    def close(self) -> None:
        if self.intact:
            number, self._number = self._number, -1
            os.close(number)

    def _identify(self) -> tuple[int, int]:
        info = os.fstat(self._number)
        return info.st_dev, info.st_ino
