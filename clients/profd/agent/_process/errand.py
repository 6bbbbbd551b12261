"""Answers a request of the daemon's from a thread of its own, which nothing waits for."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from profd.agent._process import guard, threads

_MAX_WAITING = 16


class Errand:
    """The link thread asks for an answer, and fetches it on a later tick.

    Requests that come meanwhile share that answer.
    """

    def __init__(self, field: str) -> None:
        """`field` is the answer's, in a message to the daemon."""
        self.requests: list[object] = []
        """The ids of the requests that wait."""
        self._field = field
        self._running = threads.allocate_lock()
        self._result: dict[str, Any] = {}

    def answers(self) -> list[dict[str, Any]]:
        if not self.requests or self._running.locked():
            return []
        requests, self.requests, answer = self.requests, [], self._answer()
        return [{"request_id": each, self._field: answer} for each in requests]

    def on_exit(self) -> bool:
        """Returns whether the thread has ended. torch must not be destroyed under it."""
        return self._running.acquire(timeout=1)

    def _answer(self) -> dict[str, Any]:
        return self._result

    def _join(self, request_id: object) -> bool:
        """Have a request wait. Returns whether the work for it is still to be started."""
        self.requests = [*self.requests[-_MAX_WAITING:], request_id]
        return not self._running.locked()

    def _start(self, work: Callable[[], dict[str, Any]]) -> None:
        def run() -> None:
            try:
                self._result = work()
            finally:
                self._running.release()

        if self._running.acquire(blocking=False):
            try:
                guard.spawn(partial(guard.run_untraced, run))
            except RuntimeError:
                self._result = {"problem": "its agent could not start a thread"}
                self._running.release()
