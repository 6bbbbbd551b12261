"""The folder of runs' histories, within its share of the store. Every method blocks."""

from __future__ import annotations

import os
import re
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from profd.daemon._store import files, run_file
from profd.daemon._store.backlog import Backlog
from profd.model import Run
from profd.model._history import RUN_PREFIX
from profd.v1 import history_pb2

MAX_RUNS = 2000
SHARE = 0.1
"""Of the store's limit, the most that the histories take."""
_FOLDER = "history"
_NAME = re.compile(rf"({RUN_PREFIX}[0-9a-f]{{8}})\.sqlite")


def listing(store: Path) -> dict[str, os.stat_result]:
    """By the run's id."""
    found = {}
    with suppress(OSError), os.scandir(store / _FOLDER) as entries:
        for entry in entries:
            with suppress(OSError):
                if match := _NAME.fullmatch(entry.name):
                    found[match[1]] = entry.stat()
    return found


def size(store: Path) -> int:
    return sum(each.st_size for each in listing(store).values())


class RunStore:
    def __init__(self, store: Path, limit: int, backlog: Backlog | None = None) -> None:
        self._store, self._limit = store, SHARE * limit
        self.skipping_damage = (backlog or Backlog(store)).skipping_damage
        self._cache: dict[str, tuple[object, Run]] = {}

    def path(self, run_id: str) -> Path:
        return self._store / _FOLDER / f"{run_id}.sqlite"

    def runs(self) -> dict[str, Run]:
        """All that can be read, without their buckets."""
        earlier, self._cache = self._cache, {}
        for run_id, status in listing(self._store).items():
            version = status.st_mtime_ns, status.st_size
            if (known := earlier.get(run_id)) and known[0] == version:
                self._cache[run_id] = known
                continue
            with (
                self.skipping_damage("history", run_id),
                run_file.opened(self.path(run_id)) as file,
            ):
                if (run := file.get("run", Run)) is not None and run.id == run_id:
                    moments = (run.started, run.seen, run.last_step_at, run.ended or 0)
                    for moment in (*moments, *(change.at for change in run.changes)):
                        files.check_ranges(Run(id=""), history_pb2.Run, moment)
                    files.check_ranges(run, history_pb2.Run)
                    self._cache[run_id] = version, run
        return {run_id: run for run_id, (_, run) in self._cache.items()}

    def prune(self, live: Container[str]) -> None:
        """The runs that were last written longest ago go first. A live one loses its older half."""
        found = listing(self._store)
        total, count = sum(each.st_size for each in found.values()), len(found)
        for run_id in sorted(found, key=lambda each: (each in live, found[each].st_mtime)):
            if total <= self._limit and (count <= MAX_RUNS or run_id in live):
                return
            with suppress(OSError, files.Damaged):
                total -= found[run_id].st_size
                if run_id in live:
                    with run_file.opened(self.path(run_id)) as file:
                        file.forget_older_half()
                    total += self.path(run_id).stat().st_size
                else:
                    self.remove(run_id)
                    count -= 1

    def remove(self, run_id: str) -> None:
        path = self.path(run_id)
        for each in (path, path.with_name(f"{path.name}-journal")):
            each.unlink(missing_ok=True)
