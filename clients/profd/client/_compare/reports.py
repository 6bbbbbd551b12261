"""The messages between a compared command's agents (agent/_turns/gate.py) and the comparison."""

from __future__ import annotations

import socket
import sys
from contextlib import suppress

import msgspec
from msgspec import Struct


class Grant(Struct, frozen=True):
    until: int
    """The job waits again before this step."""
    timed_from: int = 0
    batches: bool = False
    losses: bool = False


class Report(Struct, frozen=True):
    """What a process has done since its last report. Times are in nanoseconds."""

    step: int
    """The one that would begin next."""
    is_last: bool
    lengths: list[int]
    losses: list[str]
    """Both lists end with the step before `step`. A step with no loss has an empty text."""
    wall: int
    ran: int
    waited: int
    """The training thread's time on a core and waiting for one, in the `wall` from `timed_from`."""
    faults: int
    """The process's minor page faults in that time."""
    rank: int | None
    versions: str
    on_device: bool
    threads: int
    memory: dict[str, int]
    device_share: float
    precision: str
    batch: dict[str, int]


class Trainer:
    """The connection of one process that takes steps."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.pid = int.from_bytes(
            connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), sys.byteorder
        )
        self.first: Report | None = None
        self.report: Report | None = None
        """None while it runs."""
        self._inbox = b""

    def read(self) -> bool:
        """Returns whether it is still connected."""
        data = b""
        with suppress(ConnectionError):
            data = self.connection.recv(1 << 16)
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for line in lines:
            self.report = msgspec.json.decode(line, type=Report)
            self.first = self.first or self.report
        return bool(data)

    def grant(self, grant: Grant | None) -> None:
        """None lets it run on freely."""
        self.report = None
        with suppress(ConnectionError):
            self.connection.sendall(msgspec.json.encode(grant) + b"\n", socket.MSG_NOSIGNAL)
