"""An agent inside the test's own process, which can send any message, valid or not."""

import json
import os
import socket
import threading
from contextlib import contextmanager, suppress

TRAINER = {"role": "ROLE_TRAINER", "step": 5, "torch_version": "2.13.0", "recorder_reason": "fake"}


class FakeAgent:
    def __init__(self, path, hello=True, **status):
        self.status = {**TRAINER, **status}
        self.answers = {"arm": {"armed": {}}}
        """By kind of request: the answer, or a function that makes it from the request."""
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
                self.send(request_id=message["request_id"], **self._answer(message))
            if until in message:
                return message[until]
        raise ConnectionError

    @contextmanager
    def serving(self):
        """Answer requests on another thread during the block. The connection ends with it."""

        def serve_until_closed():
            with suppress(ConnectionError):
                self.serve(until=None)

        thread = threading.Thread(target=serve_until_closed)
        thread.start()
        try:
            yield
        finally:
            self.socket.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _answer(self, message):
        [kind] = message.keys() - {"request_id"}
        answer = {"get_status": {"status": self.status}, **self.answers}.get(kind, {})
        return answer(message[kind]) if callable(answer) else answer

    def was_cut_off(self):
        """Wait until the daemon closes the connection. Raises on a timeout."""
        with suppress(ConnectionError):
            while self.socket.recv(1 << 16):
                pass
        return True
