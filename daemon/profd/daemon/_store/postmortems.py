"""Post-mortems on disk. See docs/dev/formats.md. Each method blocks: call it in a thread."""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from profd._diagnosis.deaths.captures import POSTMORTEM_FOLDER, StoredPostmortem
from profd.daemon._store import files
from profd.daemon._store.backlog import Backlog
from profd.daemon._store.incidents import matches
from profd.model import MANIFEST, STORE_FORMAT, Death, Postmortem, Selector
from profd.v1 import postmortem_pb2

MAX_POSTMORTEMS = 1000
MAX_OF_ONE_COMMAND = 128
MAX_BYTES = 64 << 20
_NAME = re.compile(r"[0-9]{16}-(?P<id>[0-9a-f]{8})-(?P<command>[0-9a-f]{8})\.json")
_REMOVED = "The capture of its last steps has since been removed."
_WAITING = "The store cannot be written, so the daemon holds this until it can. Is the disk full?"


class PostmortemStore:
    def __init__(self, store: Path, backlog: Backlog | None = None) -> None:
        self._store = store
        self._backlog = backlog or Backlog(store)
        self._folder = store / POSTMORTEM_FOLDER

    def save(self, postmortem: Postmortem) -> None:
        """It replaces the earlier version of itself."""
        first = postmortem.processes[0]
        command = hashlib.sha256(first.command.encode(errors="replace")).hexdigest()[:8]
        earlier = next((m[0] for m in self._names() if m["id"] == postmortem.id), None)
        name = earlier or f"{int(first.time * 1e6):016}-{postmortem.id}-{command}.json"
        content = msgspec.json.encode(StoredPostmortem(STORE_FORMAT, postmortem))
        self._backlog.write(self._folder / name, content)
        if earlier is None:
            self._prune()

    def newest(self, selector: Selector, limit: int, prefix: str = "") -> list[Postmortem]:
        """The newest `limit` that match, oldest first. A limit of 0 means all."""
        return list(islice(self._read(selector, prefix), limit or None))[::-1]

    def _read(self, selector: Selector, prefix: str) -> Iterator[Postmortem]:
        for name in (match[0] for match in self._names() if match["id"].startswith(prefix)):
            with self._backlog.skipping_damage("postmortem", name):
                stored = self._backlog.read(self._folder / name, StoredPostmortem)
                deaths = stored.postmortem.processes
                if stored.format > STORE_FORMAT or not any(matches(selector, d) for d in deaths):
                    continue
                for death in deaths:
                    files.check_ranges(death, postmortem_pb2.Death, death.time)
                if self._folder / name in self._backlog.waiting:
                    deaths = tuple(replace(each, notes=(*each.notes, _WAITING)) for each in deaths)
                yield replace(stored.postmortem, processes=tuple(map(self._checked, deaths)))

    def _checked(self, death: Death) -> Death:
        if not death.capture_id or os.path.exists(self._store / death.capture_id / MANIFEST):
            return death
        return replace(death, capture_id="", notes=(*death.notes, _REMOVED))

    def _prune(self) -> None:
        """The command with the most loses its second oldest: a loop's first tells the most."""
        by_command: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for match in reversed(self._names()):
            with suppress(OSError):
                size = (self._folder / match[0]).stat().st_size
                by_command[match["command"]].append((match[0], size))
        sizes = [size for named in by_command.values() for _, size in named]
        count, total = len(sizes), sum(sizes)
        while count > 1:
            most = max(by_command.values(), key=len)  # of equals, the one that began first
            if len(most) <= MAX_OF_ONE_COMMAND and count <= MAX_POSTMORTEMS and total <= MAX_BYTES:
                return
            name, size = most.pop(1 if len(most) > 2 else 0)
            count, total = count - 1, total - size
            with suppress(OSError):
                (self._folder / name).unlink()

    def _names(self) -> list[re.Match[str]]:
        """Newest first."""
        names = sorted(self._backlog.names(self._folder), reverse=True)
        return list(filter(None, map(_NAME.fullmatch, names)))
