"""The link thread, which is the agent's only permanent one, and its connection to the daemon.

Messages are those of `profd/v1/agent.proto` in their JSON form, one to a line. Only this thread
touches the socket, so a slow or dead daemon can block no other thread.
"""

from __future__ import annotations

import _socket  # `socket` is slow to import, and some jobs patch it
import json
import os
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Protocol

from profd.agent._process import guard
from profd.agent._process.descriptors import Descriptor
from profd.agent._process.threads import readable, sleep
from profd.agent._shared import address
from profd.agent._shared.protocol import MAX_LINE, RECONNECT_S

_LATE_S = 0.04
_SEND_TIMEOUT_S = 5.0

Message = dict[str, Any]


class Handler(Protocol):
    """What the link thread runs."""

    def directories(self) -> list[str]:
        """Where to look for a daemon."""

    def on_connect(self) -> None:
        """A connection is open, and nothing has been sent on it."""

    def on_message(self, message: Message) -> None: ...

    def tick(self) -> float:
        """Do what is due, and return the seconds until the next tick."""


class Link:
    def __init__(self, handler: Handler) -> None:
        self.wait: Callable[[int, float], bool] = readable
        """How this thread waits for a descriptor. The sampler does that, to take samples."""
        self._handler = handler
        self._socket: tuple[_socket.socket, Descriptor] | None = None
        self._outbox: deque[tuple[Message, Sequence[Descriptor]]] = deque()
        self._inbox = b""
        self._next_attempt = 0.0
        self._skipped_read = False

    @property
    def up(self) -> bool:
        return self._socket is not None

    def start(self) -> None:
        guard.spawn(partial(guard.run_untraced, self._run))

    def send(self, message: Message, files: Sequence[Descriptor] = ()) -> None:
        """Queue a message. With no connection it is dropped: `on_connect` resends the state."""
        if self.up:
            self._outbox.append((message, files))

    def wait_until(self, queued: Callable[[], bool]) -> None:
        """Wait up to a second, until `queued` is true and the outbox has been sent."""
        deadline = monotonic() + 1.0
        while (not queued() or self._outbox) and monotonic() < deadline:
            sleep(0.002)

    def close(self) -> None:
        held, self._socket = self._socket, None
        self._outbox.clear()
        self._inbox = b""
        if held is not None:
            held[0].detach()
            held[1].close()

    def _run(self) -> None:
        while True:
            try:
                self._run_once()
            except OSError:
                self.close()
                sleep(0.01)
            except Exception as error:
                guard.fail(error)
                sleep(RECONNECT_S)

    def _run_once(self) -> None:
        if self._socket is None and monotonic() >= self._next_attempt:
            self._next_attempt = monotonic() + RECONNECT_S
            if any(self._connect(directory) for directory in self._handler.directories()):
                self._handler.on_connect()
        pause, began = RECONNECT_S, monotonic()
        try:
            pause = self._handler.tick()
        except Exception as error:  # go on, because the daemon must still hear of the error
            guard.fail(error)
        if self._socket is None:
            self.wait(-1, min(pause, RECONNECT_S))
            return
        sock, descriptor = self._socket
        self._flush(sock, descriptor)
        # After C code has held the GIL, the next tick comes first: any wait or read would let the
        # job leave that line. Never twice in a row, or a busy job would stop all reads.
        overdue = float("inf") if self._skipped_read else began + pause + _LATE_S
        has_data = monotonic() < overdue and self.wait(sock.fileno(), pause)
        self._skipped_read = monotonic() >= overdue
        if has_data and not self._skipped_read:
            self._read(sock, descriptor)
            self._flush(sock, descriptor)  # before the next tick, which the job may not live to see

    def _flush(self, sock: _socket.socket, own: Descriptor) -> None:
        while self._outbox:
            message, files = self._outbox[0]
            if all(file.intact for file in files):  # else its capture has ended meanwhile
                self._write(sock, own, message, files)
            self._outbox.popleft()

    def _connect(self, directory: str) -> bool:
        owners = address.trusted_owners()
        with suppress(OSError):
            if address.why_untrusted(directory, owners):
                return False
            sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
            self._socket = (sock, Descriptor(sock.fileno()))
            sock.settimeout(_SEND_TIMEOUT_S)
            sock.connect(os.path.join(directory, address.AGENT_SOCKET))
            credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] in owners:
                return True
        self.close()
        return False

    def _write(
        self, sock: _socket.socket, own: Descriptor, message: Message, files: Sequence[Descriptor]
    ) -> None:
        data = encode(message)
        numbers = struct.pack(f"{len(files)}i", *(file.fileno() for file in files))
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if files else []
        while data:
            own.fileno()
            # Without the flag, a job that has restored SIGPIPE would die with the daemon.
            data = data[sock.sendmsg([data], rights, _socket.MSG_NOSIGNAL) :]
            rights = []

    def _read(self, sock: _socket.socket, own: Descriptor) -> None:
        own.fileno()
        data = sock.recv(1 << 16)
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        if not data or len(self._inbox) > MAX_LINE:
            raise ConnectionError
        for line in lines:
            try:
                message = json.loads(line)
            except (ValueError, RecursionError):
                raise ConnectionError from None
            if isinstance(message, dict):
                self._handler.on_message(message)


def encode(message: Message) -> bytes:
    # Protobuf's strings must be UTF-8, which a file name or an argument need not be.
    return json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
