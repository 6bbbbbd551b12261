"""Holds the small files that the store cannot take, as on a full disk, until it can.

They are read as if they were stored. A copy in the daemon's own directory, which is often on
another file system, lets them outlive the daemon. Every method blocks: call it in a thread.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

import structlog

from profd.daemon._store import files

T = TypeVar("T")

MAX_BYTES = 16 << 20

log = structlog.get_logger()


class Backlog:
    def __init__(self, store: Path, copies: Path | None = None) -> None:
        self.waiting: dict[Path, bytes] = {}
        self._store, self._copies = store, copies
        self._logged: set[str] = set()
        self._writing = threading.Lock()
        """Keeps an older version that was waiting from replacing a newer one."""
        for copy in copies.glob("*%2F*.json") if copies else ():
            with suppress(OSError, files.Damaged):
                self.waiting[store / unquote(copy.name)] = files.read(copy)

    def write(self, path: Path, content: bytes) -> None:
        """It raises what kept the file out of the store, though it holds it."""
        try:
            with self._writing if path in self.waiting else nullcontext():
                _write(path, content)
                self._drop(path)
        except OSError:
            self._hold(path, content)
            raise

    def read(self, path: Path, kind: type[T]) -> T:
        return files.decode(self.waiting.get(path) or files.read(path), kind)

    @contextmanager
    def skipping_damage(self, what: str, name: str) -> Iterator[None]:
        """Leave the block if the file has gone or is unreadable. The log says the latter once."""
        try:
            yield
        except FileNotFoundError:
            pass
        except (OSError, files.Damaged) as error:
            if name not in self._logged:
                self._logged.add(name)
                log.warning(f"{what}.unreadable", file=name, error=str(error))

    def remove(self, path: Path) -> None:
        self._drop(path)
        path.unlink(missing_ok=True)

    def names(self, folder: Path) -> set[str]:
        held = {path.name for path in list(self.waiting) if path.parent == folder}
        with suppress(FileNotFoundError):
            held.update(os.listdir(folder))
        return held

    def flush(self) -> None:
        for path in list(self.waiting):
            with self._writing, suppress(OSError):
                if content := self.waiting.get(path):
                    _write(path, content)
                    self._drop(path)

    def close(self) -> None:
        self.flush()
        for path in list(self.waiting):
            if not ((copy := self._copy_of(path)) and os.path.exists(copy)):
                log.error("store.lost", file=str(path))

    def _hold(self, path: Path, content: bytes) -> None:
        with self._writing:
            others = sum(len(each) for held, each in list(self.waiting.items()) if held != path)
            if others + len(content) > MAX_BYTES:
                log.error("store.lost", file=str(path))
                return
            self.waiting[path] = content
            if copy := self._copy_of(path):
                with suppress(OSError):
                    _write(copy, content)

    def _drop(self, path: Path) -> None:
        if self.waiting.pop(path, None) and (copy := self._copy_of(path)):
            with suppress(OSError):
                copy.unlink()

    def _copy_of(self, path: Path) -> Path | None:
        return self._copies and self._copies / quote(str(path.relative_to(self._store)), safe="")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.write_atomically(path, [content])
