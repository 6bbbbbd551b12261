"""Lets a client cancel a trigger whose answer, and so whose capture's id, it may never have got."""

from __future__ import annotations

from profd.daemon._captures.lifecycle import Lifecycle

_REMEMBERED = 1024
_MAX_KEY = 64


class Triggers:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._captures: dict[str, str | None] = {}
        """The id for each client's key. None if the key was withdrawn before it had one."""

    def started(self, key: str, capture_id: str) -> None:
        if key and self._remember(key, capture_id) is None:
            self._cancel(capture_id)

    def withdraw(self, key: str) -> None:
        if (capture_id := self._remember(key, None)) is not None:
            self._cancel(capture_id)

    def _remember(self, key: str, capture_id: str | None) -> str | None:
        """Returns what came first."""
        if len(self._captures) >= _REMEMBERED:
            del self._captures[next(iter(self._captures))]
        return self._captures.setdefault(key[:_MAX_KEY], capture_id)

    def _cancel(self, capture_id: str) -> None:
        """A window that its client has ended is one that it wants to keep."""
        run = self._lifecycle.runs.get(capture_id)
        if run is not None and not (run.stopped or run.finished.is_set()):
            self._lifecycle.stop(run, discard=True)
