"""Speaks to the agent socket from the test's own process, which lets it say anything."""

import json
import os
import socket
from contextlib import suppress

TRAINER = {"role": "ROLE_TRAINER", "step": 5, "torch_version": "2.13.0"}


class FakeAgent:
    def __init__(self, path, hello=True, **status):
        self.status = {**TRAINER, **status}
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect(os.fspath(path))
        self._lines = self.socket.makefile("rb")
        if hello:
            self.send(hello={"protocol": 1, "process": self.status})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._lines.close()
        self.socket.close()

    def send(self, files=(), **message):
        line = json.dumps(message).encode() + b"\n"
        self.socket.sendall(line[socket.send_fds(self.socket, [line], files) :])

    def serve(self, until):
        """Answer requests, and return the body of the first message of one kind."""
        for line in self._lines:
            message = json.loads(line)
            if "request_id" in message:
                answer = {"status": self.status} if "get_status" in message else {"armed": {}}
                self.send(request_id=message["request_id"], **answer)
            if until in message:
                return message[until]
        raise ConnectionError

    def was_cut_off(self):
        with suppress(ConnectionError):
            while self.socket.recv(1 << 16):
                pass
        return True
