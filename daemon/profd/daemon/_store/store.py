"""Captures on disk. docs/dev/formats.md gives the format. Every method blocks: call it in a thread.

Daemons may share a store, as nodes with one home directory do. Each holds a lock on the captures
that it is working on, and the others leave those alone.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import structlog
import zstandard

from profd.daemon._store import files, masking, runs
from profd.model import (
    MANIFEST,
    STORE_FORMAT,
    Artifact,
    Busy,
    Capture,
    Denied,
    Invalid,
    Manifest,
    NotFound,
    ProfdError,
)
from profd.model._records import AUTOMATIC_CALLERS, POSTMORTEM_CALLER
from profd.v1 import capture_pb2

SUMMARY = "summary.json"
MAX_ARTIFACT_BYTES = 32 << 30
_ID = re.compile(r"[0-9a-f]{8}")
_LOCK = ".lock"
_CHUNK = 1 << 20
_MAX_EXPANSION = 2500
"""No reader takes an artifact that expands to more times its size."""
MAX_INCIDENT_CAPTURES = 50
_INCIDENT_SHARE = 0.1
"""Of the store's limit, the most that incidents' captures take, apart from the newest.

Post-mortems' captures have the same two limits, for themselves.
"""
_NO_MANIFEST, _DAMAGED, _OF_INCIDENT, _ASKED_FOR = range(4)
_Place = tuple[int, float]
"""In the order of eviction: one of those four, and then the capture's time."""

log = structlog.get_logger()


class _DamagedCapture(ProfdError):
    """The manifest will never be readable."""


class _NewerCapture(ProfdError):
    """Only a later release can read the manifest."""


class _Format(msgspec.Struct):
    format: int


class Store:
    def __init__(self, root: Path, limit: int) -> None:
        self.root = root
        self.limit = limit
        self._locks: dict[str, int] = {}
        self._cache: dict[str, tuple[tuple[int, int], Capture]] = {}
        """By id: the manifest's inode and modification time, and the capture that it held."""
        self._logged: set[str] = set()
        """The captures that the log has named as unreadable."""
        try:
            root.mkdir(parents=True, exist_ok=True, mode=0o700)
            owner = root.stat().st_uid
        except OSError as error:
            raise Denied(
                f"Cannot create the store {root}: {error.strerror}. Set PROFD_STORE."
            ) from None
        if owner not in (0, os.geteuid()):
            raise Denied(f"The store {root} belongs to user {owner}. Set PROFD_STORE.")

    def create(self) -> str:
        """Create and lock the folder for a new capture. Returns the capture's id."""
        self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        while True:
            with suppress(FileExistsError):
                (self.root / (capture_id := secrets.token_hex(4))).mkdir(mode=0o700)
                if self.lock(capture_id):
                    return capture_id

    def lock(self, capture_id: str) -> bool:
        """Lock a capture. Returns False if this daemon or another already holds its lock."""
        if capture_id in self._locks:
            return False
        lock = os.open(self.folder(capture_id) / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return False
        except OSError:
            pass  # a file system with no locks
        self._locks[capture_id] = lock
        return True

    def claim(self, capture_id: str) -> Capture:
        """Lock a capture, and load it. If this raises, the lock is not held."""
        try:
            if not self.lock(capture_id):
                raise _in_progress(capture_id)
        except FileNotFoundError:
            raise _not_found(capture_id) from None
        try:
            return self.load(capture_id)
        except ProfdError:
            self.unlock(capture_id)
            raise

    def unlock(self, capture_id: str) -> None:
        if (lock := self._locks.pop(capture_id, None)) is not None:
            os.close(lock)

    def folder(self, capture_id: str) -> Path:
        if not _ID.fullmatch(capture_id):
            raise _not_found(capture_id)
        return self.root / capture_id

    def save(self, capture: Capture) -> None:
        self.write(capture.id, MANIFEST, [msgspec.json.encode(Manifest(capture=capture))])

    def write(self, capture_id: str, name: str, chunks: Iterable[bytes]) -> None:
        files.write_atomically(self.folder(capture_id) / name, chunks)

    def add(self, capture_id: str, name: str, kind: str, pid: int, source: int) -> Artifact:
        """Mask and compress what an agent's open file holds now, into the capture's folder."""
        artifact = Artifact(kind=kind, file=name, pid=pid, size=0, sha256="")
        return self._add(capture_id, artifact, _blocks_of(source))

    def mask(self, capture_id: str, artifact: Artifact) -> Artifact:
        """Mask an imported artifact, which an earlier release on another host may have stored."""
        path = self.folder(capture_id) / artifact.file
        try:
            if masking.has_secrets(artifact.kind, _decompress(path)):
                return self._add(capture_id, artifact, _decompress(path))
        except zstandard.ZstdError:
            pass  # reading it back reports the damage
        return artifact

    def _add(self, capture_id: str, artifact: Artifact, blocks: Iterable[bytes]) -> Artifact:
        digest, size = hashlib.sha256(), 0

        def compressed() -> Iterator[bytes]:
            nonlocal size
            for chunk in _compress(masking.masked(artifact.kind, blocks)):
                digest.update(chunk)
                if (size := size + len(chunk)) > self.limit:
                    raise OSError(errno.EFBIG, "it is larger than the store's limit")
                yield chunk

        self.write(capture_id, artifact.file, compressed())
        return msgspec.structs.replace(artifact, size=size, sha256=digest.hexdigest())

    def prune(self, capture: Capture) -> None:
        """Delete the files that a capture's manifest does not name."""
        named = {MANIFEST, _LOCK, *(artifact.file for artifact in capture.artifacts)}
        for file in self.folder(capture.id).iterdir():
            if file.name not in named and not (file.name == SUMMARY and capture.artifacts):
                file.unlink()

    def load(self, capture_id: str) -> Capture:
        path = self.folder(capture_id) / MANIFEST
        try:
            info = path.stat()
            version = (info.st_ino, info.st_mtime_ns)
            if (cached := self._cache.get(capture_id)) is not None and cached[0] == version:
                return cached[1]
            data = files.read(path)
            if (found := files.decode(data, _Format).format) > STORE_FORMAT:
                raise _NewerCapture(
                    f"Capture {capture_id} has format {found}, from a newer profd. Upgrade profd."
                )
            capture = files.decode(data, Manifest).capture
            files.check_ranges(capture, capture_pb2.Capture, capture.created)
        except FileNotFoundError:
            raise _not_found(capture_id) from None
        except OSError as error:
            raise ProfdError(
                f"Cannot read {path}: {error.strerror}. Check that file, and try again."
            ) from None
        except files.Damaged as error:
            raise _DamagedCapture(
                f"Capture {capture_id} is damaged ({MANIFEST}: {error}). "
                f"`profctl rm {capture_id}` removes it."
            ) from None
        capture = msgspec.structs.replace(capture, id=capture_id)  # the folder may be renamed
        self._cache[capture_id] = (version, capture)
        return capture

    def captures(self) -> list[Capture]:
        """All readable captures, oldest first."""
        found = []
        for capture_id in self._ids():
            try:
                found.append(self.load(capture_id))
            except ProfdError as error:
                if not isinstance(error, NotFound) and capture_id not in self._logged:
                    self._logged.add(capture_id)
                    log.warning("capture.unreadable", capture=capture_id, error=str(error))
        return sorted(found, key=lambda capture: capture.created)

    def summary(self, capture_id: str) -> str | None:
        """The text of the capture's cached summary, if it has one."""
        try:
            return files.read(self.folder(capture_id) / SUMMARY).decode()
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError, files.Damaged) as error:
            raise ProfdError(
                f"{SUMMARY} of capture {capture_id} cannot be read "
                f"({getattr(error, 'strerror', error)}). "
                f"`profctl summary {capture_id}` works it out from the trace."
            ) from None

    def open_artifact(self, capture_id: str, name: str) -> BinaryIO:
        try:
            return files.open_regular(self.folder(capture_id) / name)
        except (ValueError, files.Damaged) as error:
            raise ProfdError(
                f"{name[:100]!r} of capture {capture_id} is damaged ({error}). Capture again."
            ) from None

    def resolve(self, text: str) -> str:
        """The id that a prefix, or "last", stands for."""
        if text == "last":
            if captures := self.captures():
                # An incident must not come between a user's `trigger` and `export last`.
                asked_for = [c for c in captures if c.caller not in AUTOMATIC_CALLERS]
                return (asked_for or captures)[-1].id
            raise NotFound("There are no captures yet. `profctl trigger` makes one.")
        matches = [known for known in self._ids() if text and known.startswith(text)]
        if len(matches) > 1:
            raise Invalid(
                f"{text!r} is the start of {len(matches)} captures' ids. Type more of it."
            )
        if not matches:
            raise _not_found(text)
        return matches[0]

    def remove(self, capture_id: str) -> None:
        try:
            if not self._lock_for_removal(capture_id):
                raise _in_progress(capture_id)
        except OSError as error:
            raise Denied(f"Cannot remove {self.folder(capture_id)}: {error.strerror}.") from None
        self._delete_locked(capture_id)

    def size(self) -> int:
        return sum(map(self._size_of, self._ids())) + runs.size(self.root)

    def evict(self) -> list[str]:
        """Remove folders until the store fits its limits. Returns their ids.

        What an interrupted removal or import has left goes first, then damaged captures, then those
        of incidents and post-mortems, and only then the oldest that a user asked for.
        """
        try:
            # An empty folder frees nothing, and may be one that `create` is about to lock.
            sizes = {each: size for each in self._ids() if (size := self._size_of(each))}
        except OSError as error:
            log.error("store.unreadable", error=str(error))
            return []
        removed = [each for caller in AUTOMATIC_CALLERS for each in self._evict_old(caller, sizes)]
        histories = min(runs.size(self.root), int(runs.SHARE * self.limit))
        excess = sum(sizes.values()) + histories - self.limit
        order = []
        for capture_id in sizes if excess > 0 else ():
            try:
                if (place := self._eviction_place(capture_id)) is not None:
                    order.append((place, capture_id))
            except (ProfdError, OSError):
                excess -= sizes[capture_id]  # good captures must not go in its stead
        for place, capture_id in sorted(order):
            if excess <= 0:
                break
            with suppress(ProfdError, OSError):
                if not self._remove_if_unchanged(capture_id, place):
                    continue
                removed.append(capture_id)
            excess -= sizes[capture_id]  # also if it cannot be removed, for the same reason
        return removed

    def _evict_old(self, caller: str, sizes: dict[str, int]) -> list[str]:
        """Takes out of `sizes` those that it removes, and those that it cannot remove yet."""
        removed, total, found = [], 0, []
        for capture_id in sizes:
            known = self._cache.get(capture_id)
            if known is None or known[1].caller == caller:
                with suppress(ProfdError):
                    found.append(self.load(capture_id))
        found.sort(key=lambda capture: -capture.created)
        found = [capture for capture in found if capture.caller == caller]
        for index, capture in enumerate(_in_turns(found) if caller == POSTMORTEM_CALLER else found):
            total += sizes.get(capture.id, 0)
            over = index >= MAX_INCIDENT_CAPTURES or total > _INCIDENT_SHARE * self.limit
            if capture.id in self._locks or not capture.state.final:
                sizes.pop(capture.id, None)
            elif index and over:
                sizes.pop(capture.id, None)
                with suppress(ProfdError):
                    self.remove(capture.id)
                    removed.append(capture.id)
        return removed

    def _eviction_place(self, capture_id: str) -> _Place | None:
        """The lowest is evicted first. None for a capture that has not ended."""
        try:
            capture = self.load(capture_id)
        except NotFound:
            return _NO_MANIFEST, 0
        except _DamagedCapture:
            return _DAMAGED, 0
        except _NewerCapture:
            return _ASKED_FOR, (self.folder(capture_id) / MANIFEST).stat().st_mtime
        group = _OF_INCIDENT if capture.caller in AUTOMATIC_CALLERS else _ASKED_FOR
        return (group, capture.created) if capture.state.final else None

    def _remove_if_unchanged(self, capture_id: str, place: _Place) -> bool:
        """False if the folder is in use, or if an import has given it a manifest meanwhile."""
        if not self._lock_for_removal(capture_id):
            return False
        unchanged = False
        try:
            unchanged = self._eviction_place(capture_id) == place
        finally:
            if not unchanged:
                self.unlock(capture_id)
        if unchanged:
            self._delete_locked(capture_id)
        return unchanged

    def _lock_for_removal(self, capture_id: str) -> bool:
        """Creates no lock file, because a full disk must not prevent a removal."""
        return not (self.folder(capture_id) / _LOCK).exists() or self.lock(capture_id)

    def _delete_locked(self, capture_id: str) -> None:
        folder = self.folder(capture_id)
        try:
            with suppress(FileNotFoundError, IsADirectoryError):
                (folder / MANIFEST).unlink()  # without it, the folder is no capture
        except OSError as error:
            raise Denied(f"Cannot remove {folder}: {error.strerror}.") from None
        finally:
            self.unlock(capture_id)  # NFS cannot delete a folder that has an open file
        self._cache.pop(capture_id, None)
        shutil.rmtree(folder, ignore_errors=True)

    def _ids(self) -> list[str]:
        with suppress(FileNotFoundError):
            return [name for name in os.listdir(self.root) if _ID.fullmatch(name)]
        return []

    def _size_of(self, capture_id: str) -> int:
        with suppress(OSError), os.scandir(self.folder(capture_id)) as entries:
            return sum(entry.stat().st_size for entry in entries)
        return 0


def _in_turns(newest_first: list[Capture]) -> list[Capture]:
    """Each command's newest, then its next, so that a crash loop pushes out only its own."""
    turns, counts = {}, Counter[str]()
    for capture in newest_first:
        command = "".join(target.command for target in capture.targets[:1])
        turns[capture.id] = counts[command] = counts[command] + 1
    return sorted(newest_first, key=lambda capture: turns[capture.id])


def _blocks_of(source: int) -> Iterator[bytes]:
    info = os.fstat(source)
    # Reading a pipe or a device could block for ever.
    if not stat.S_ISREG(info.st_mode) or info.st_size > MAX_ARTIFACT_BYTES:
        raise OSError(errno.EINVAL, "the agent sent no regular file of at most 32 GB")
    for offset in range(0, info.st_size, _CHUNK):
        yield os.pread(source, min(_CHUNK, info.st_size - offset), offset)


def _compress(blocks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True).compressobj()
    yield from map(compressor.compress, blocks)
    yield compressor.flush()


def _decompress(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        reader = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
        while block := reader.read(_CHUNK):
            if reader.tell() > _CHUNK + _MAX_EXPANSION * file.tell():
                raise zstandard.ZstdError("it expands too far")
            yield block


def _in_progress(capture_id: str) -> Busy:
    return Busy(f"Capture {capture_id} is in progress. `profctl cancel {capture_id}` ends it.")


def _not_found(text: str) -> NotFound:
    return NotFound(f"There is no capture {text[:100]!r}. `profctl captures` lists them.")
