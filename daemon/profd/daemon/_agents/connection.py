"""One agent's socket, which carries lines of JSON and file descriptors. The peer is not trusted."""

from __future__ import annotations

import array
import asyncio
import json
import os
import re
import socket
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

import structlog
from google.protobuf import json_format

from profd.agent._shared.protocol import MAX_LINE, MAX_VALUES
from profd.model._secrets import mask_json
from profd.model._secrets.values import WORDS
from profd.v1.agent_pb2 import AgentMessage, DaemonMessage

MAX_FILES = 32
MAX_MESSAGES_PER_SECOND = 2_000
MAX_BYTES_PER_SECOND = 4 << 20
MAX_UNSENT = 4 << 20
_CHUNK = 1 << 16
_SECRETS_NAMES = re.compile(WORDS.encode())
_WITH_FILE: tuple[Any, ...] = ("attach", "ring", "exit_note")

log = structlog.get_logger()


class ProtocolViolation(Exception):
    """The peer broke the protocol or exceeded a limit, and is disconnected."""


class Connection:
    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[AgentMessage, list[int]], None],
        on_close: Callable[[], None],
    ) -> None:
        """`on_message` gets each message that is not an answer, and must close its descriptors."""
        self.open = True
        self._socket = sock
        self._on_message = on_message
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._files: deque[int] = deque()
        self._requests: dict[int, asyncio.Future[AgentMessage | None]] = {}
        self._ids = count(1)
        self._second = self._messages = self._bytes = 0
        sock.setblocking(False)
        self._loop.add_reader(sock, self._read)

    def send(self, **body: Any) -> None:
        if self.open:
            self._outbox += encode(DaemonMessage(**body))
            self._write()

    async def ask(self, timeout: float, **body: Any) -> AgentMessage | None:
        """Send a request. Returns the answer, or None on a timeout or a closed connection."""
        if not self.open:
            return None
        number = next(self._ids)
        self._requests[number] = self._loop.create_future()
        timer = self._loop.call_later(timeout, self._resolve, number, None)
        try:
            answer = self._requests[number]
            self.send(request_id=number, **body)
            return await answer
        finally:
            timer.cancel()
            self._requests.pop(number, None)

    def drain_and_close(self) -> None:
        """Read what is left before closing: a process may send its trace just before it exits."""
        while self.open and self._read():
            pass
        self.close()

    def close(self) -> None:
        if not self.open:
            return
        self.open = False
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        while self._files:
            os.close(self._files.pop())
        for number in list(self._requests):
            self._resolve(number, None)
        self._on_close()

    def _resolve(self, number: int, message: AgentMessage | None) -> None:
        answer = self._requests.get(number)
        if answer is not None and not answer.done():
            answer.set_result(message)

    def _write(self) -> None:
        try:
            del self._outbox[: self._socket.send(self._outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # `_read` closes the socket once it has read what is left
        if len(self._outbox) > MAX_UNSENT:
            self.close()
        elif self._outbox:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket)

    def _read(self) -> bool:
        """Read one chunk only, so that a flood cannot starve others. False if nothing was ready."""
        try:
            room = socket.CMSG_SPACE(MAX_FILES * 4)
            data, rights, flags, _ = self._socket.recvmsg(_CHUNK, room, socket.MSG_CMSG_CLOEXEC)
            for level, kind, packed in rights:
                if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                    self._files.extend(array.array("i", packed))
            if flags & socket.MSG_CTRUNC or len(self._files) > 2 * MAX_FILES:
                raise ProtocolViolation("too many files")
            if not data:
                raise ConnectionError
            self._dispatch(data)
        except BlockingIOError:
            return False
        except ProtocolViolation as violation:
            log.warning("agent.cut_off", reason=str(violation)[:300])
            self.close()
        except OSError:
            self.close()
        return True

    def _dispatch(self, data: bytes) -> None:
        self._enforce_rate_limit(data)
        *complete, rest = data.split(b"\n")
        for end in complete:
            line, self._inbox = self._inbox + end, bytearray()
            if not self.open:
                return
            message = decode(line)
            if message.request_id:
                self._resolve(message.request_id, message)
                continue
            file_count = len(message.result.artifacts) + sum(map(message.HasField, _WITH_FILE))
            if file_count > len(self._files):
                raise ProtocolViolation("fewer files than announced")
            self._on_message(message, [self._files.popleft() for _ in range(file_count)])
        self._inbox += rest
        if len(self._inbox) > MAX_LINE:
            raise ProtocolViolation("a line is too long")

    def _enforce_rate_limit(self, data: bytes) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._messages, self._bytes = second, 0, 0
        self._messages += data.count(b"\n")
        self._bytes += len(data)
        if self._messages > MAX_MESSAGES_PER_SECOND or self._bytes > MAX_BYTES_PER_SECOND:
            raise ProtocolViolation("too many messages")


def encode(message: DaemonMessage) -> bytes:
    plain = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return json.dumps(plain).encode() + b"\n"


def decode(line: bytes | bytearray) -> AgentMessage:
    # Protobuf's JSON parser is written in Python, and takes microseconds for each value.
    if len(line) > MAX_LINE or line.count(b",") > MAX_VALUES:
        raise ProtocolViolation("a line is too long")
    # So does masking, for each word that may be a secret's name.
    if len(line) > MAX_VALUES and len(_SECRETS_NAMES.findall(line.lower())) > MAX_VALUES:
        raise ProtocolViolation("a line is too long")
    try:
        plain = json.loads(mask_json(bytes(line)))
        if not isinstance(plain, dict):
            raise TypeError("not an object")
        return json_format.ParseDict(plain, AgentMessage(), ignore_unknown_fields=True)
    except Exception as error:  # the types that protobuf raises depend on its version
        raise ProtocolViolation(f"a malformed message: {error}") from None
