"""Incidents on disk. See docs/dev/formats.md. Every method blocks: call it in a thread."""

from __future__ import annotations

import hashlib
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from profd.daemon._store import files
from profd.daemon._store.backlog import Backlog
from profd.model import STORE_FORMAT, Death, Incident, Run, Selector
from profd.v1 import watch_pb2

MAX_INCIDENTS = 10_000
_PRUNE_EVERY = 100
_NAME = re.compile(r"[0-9]{16}-[0-9a-f]{8}\.json")


class _Stored(msgspec.Struct, frozen=True):
    format: int
    incident: Incident


class IncidentStore:
    def __init__(self, store: Path, backlog: Backlog | None = None) -> None:
        self._backlog = backlog or Backlog(store)
        self._folder = store / "incidents"
        self._written = 0

    def has(self, incident: Incident) -> bool:
        return os.path.exists(self._path(incident))

    def add(self, incident: Incident, replaces: Sequence[Incident] = ()) -> None:
        content = msgspec.json.encode(_Stored(STORE_FORMAT, incident))
        try:
            self._backlog.write(self._path(incident), content)
        finally:  # if that has failed, the backlog holds it
            for earlier in replaces:
                self._backlog.remove(self._path(earlier))
        if self._written % _PRUNE_EVERY == 0:
            for name in self._names()[MAX_INCIDENTS:]:
                with suppress(OSError):
                    (self._folder / name).unlink()
        self._written += 1

    def newest(self, selector: Selector, limit: int) -> list[Incident]:
        """The newest `limit` incidents that match, oldest first. A limit of 0 means all."""
        matching = (incident for incident in self._read() if matches(selector, incident))
        return list(islice(matching, limit or None))[::-1]

    def _read(self) -> Iterator[Incident]:
        for name in self._names():
            with self._backlog.skipping_damage("incident", name):
                stored = self._backlog.read(self._folder / name, _Stored)
                files.check_ranges(stored.incident, watch_pb2.Incident, stored.incident.time)
                if stored.format <= STORE_FORMAT:
                    yield stored.incident

    def _names(self) -> list[str]:
        """The incidents' file names, newest first."""
        return sorted(filter(_NAME.fullmatch, self._backlog.names(self._folder)), reverse=True)

    def _path(self, incident: Incident) -> Path:
        """An incident that its agent sends again gets the same path, and so is stored once."""
        who = f"{incident.host} {incident.pid} {incident.step} {incident.kind}".encode()
        digest = hashlib.sha256(who).hexdigest()[:8]
        return self._folder / f"{int(incident.time * 1e6):016}-{digest}.json"


def matches(selector: Selector, incident: Incident | Death | Run) -> bool:
    pids = {incident.pid, *incident.ancestors} if incident.host == socket.gethostname() else set()
    return (
        (not selector.pids or not pids.isdisjoint(selector.pids))
        and (not selector.jobs or not {incident.job, *incident.job_ids}.isdisjoint(selector.jobs))
        and (not selector.ranks or incident.rank in selector.ranks)
    )
