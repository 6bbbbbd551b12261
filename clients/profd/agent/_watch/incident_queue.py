"""Incidents on their way to the daemon. Each is kept until a daemon has stored it."""

from __future__ import annotations

from collections import deque
from itertools import count
from time import monotonic, time
from typing import Any

from profd.agent._link.link import Link
from profd.agent._run_log.encoding import encode

MAX_PER_MINUTE = 60
_MAX_PENDING = 60
_NEVER_RATE_LIMITED = ("hang", "slowdown")


class IncidentQueue:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._pending: dict[int, dict[str, Any]] = {}
        self._numbers = count(1)
        self._sent_at: deque[float] = deque(maxlen=MAX_PER_MINUTE)
        self._dropped = 0
        self._last_hang: tuple[int, set[str]] = (0, set())

    def hang_reported_for(self, step: int) -> set[str]:
        """The ids of the rules for which this step has been reported as a hang, to any daemon."""
        return self._last_hang[1] if self._last_hang[0] == step else set()

    def add(self, incident: dict[str, Any], **evidence: Any) -> None:
        """`evidence` has the other fields of a `Caught` message, with samples as lists."""
        if incident["kind"] == "hang":
            step = incident["step"]
            self._last_hang = (step, {*self.hang_reported_for(step), *incident["rules"]})
        flood = len(self._sent_at) == MAX_PER_MINUTE and monotonic() - self._sent_at[0] < 60
        limited = flood and incident["kind"] not in _NEVER_RATE_LIMITED
        if limited or len(self._pending) >= _MAX_PENDING:
            self._dropped += 1
            return
        if self._dropped:
            more = f"{self._dropped} before it were left out, as too many came at once."
            incident["note"], self._dropped = f"{incident.get('note', '')} {more}".lstrip(), 0
        self._sent_at.append(monotonic())
        number = next(self._numbers)
        self._pending[number] = {"incident": {**incident, "time": time()}, **evidence}
        self._send(number)

    def redeliver(self) -> None:
        for number in self._pending:
            self._send(number)

    def forget(self, number: int) -> None:
        self._pending.pop(number, None)

    def _send(self, number: int) -> None:
        if self._link.up:
            fields = {
                n: encode(v) if type(v) is list else v for n, v in self._pending[number].items()
            }
            self._link.send({"caught": {"number": number, **fields}})
