"""Marks the path of a file that was installed outside site-packages, as by `pip install --target`.

Only the job's machine can tell such a file from the job's own, and evidence is read elsewhere. So
the answer goes into the path: "/libs/lib/a.py" becomes "/libs//./lib/a.py", which is the same file.
"""

from __future__ import annotations

import os
import posix  # gevent patches `os`
import sys
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import FileFinder

ROOT_END = "//./"
"""Stands between the folder that a package was installed in, and the package."""

_METADATA = ".dist-info"
"""A project's own folder has an egg-info, which does not count."""
_MAX_RECORDS, _MAX_BYTES, _MAX_PATH = 32, 4 << 20, 1000
_disk: str | None = None


def read_from_disk() -> None:
    """For a process that reads a job's files, and has imported nothing from the job's folders."""
    global _disk
    _disk = ""


@lru_cache(maxsize=8192)
def marked(path: str, disk: str | None = None) -> str:
    """Outside the job, `disk` is where its "/" is. The daemon must not call this."""
    disk = _disk if disk is None else disk
    # It may be there already, or by chance.
    folder = path = path.replace(ROOT_END, "/")
    if "-packages/" in path or len(path) > _MAX_PATH:
        return path
    while folder:
        folder, _, name = folder.rpartition("/")
        if folder and _is_installed(folder, name, disk):
            return folder + ROOT_END + path[len(folder) + 1 :]
    return path


def _is_installed(folder: str, name: str, disk: str | None) -> bool:
    names = _imported_from(folder) if disk is None else _listed(disk + folder)
    return name in names and _is_recorded((disk or "") + folder, name, names)


def _imported_from(folder: str) -> frozenset[str]:
    """The listing that `import` has kept. A new one would give up the GIL for each entry."""
    finders = sys.path_importer_cache
    for entry in (folder, *sys.path):  # an entry may be relative, or end with a slash
        finder = finders.get(entry) if type(entry) is str else None
        if type(finder) is FileFinder and finder.path.rstrip("/") == folder:
            return _kept_by(finder, getattr(finder, "_path_mtime", 0))
    return frozenset()


@lru_cache(maxsize=1024)
def _kept_by(finder: FileFinder, _listed_at: float) -> frozenset[str]:
    return _if_any_installed(frozenset(getattr(finder, "_path_cache", ())))


@lru_cache(maxsize=1024)
def _listed(folder: str) -> frozenset[str]:
    try:
        return _if_any_installed(frozenset(os.listdir(folder)))
    except (OSError, ValueError):
        return frozenset()


def _if_any_installed(names: frozenset[str]) -> frozenset[str]:
    return names if any(name.endswith(_METADATA) for name in names) else frozenset()


@lru_cache(maxsize=1024)
def _is_recorded(folder: str, name: str, names: frozenset[str]) -> bool:
    """The job's own files may lie beside installed ones, so a distribution must claim the name."""
    module = name.removesuffix(".py").lower()
    projects = {each: each.partition("-")[0].lower() for each in names if each.endswith(_METADATA)}

    def unlikely(each: str) -> tuple[bool, bool, bool, str]:
        """Pillow's package is PIL, and so it has no folder of its own name."""
        project = projects[each]
        return project != module, project not in module, project in names, each

    for each in sorted(projects, key=unlikely)[:_MAX_RECORDS]:
        metadata = f"{folder}/{each}"
        # It is searched and not parsed, since torch's has 12,000 lines.
        if record := _read(f"{metadata}/RECORD"):
            line = os.fsencode(name + ("," if name.endswith(".py") else "/"))
            is_claimed = record.startswith(line) or b"\n" + line in record
        else:
            tops = os.fsdecode(_read(f"{metadata}/top_level.txt")).lower().split()
            is_claimed = module in (tops or [projects[each]])
        if is_claimed:
            return b'"editable":true' not in _read(f"{metadata}/direct_url.json").replace(b" ", b"")
    return False


def _read(path: str) -> bytes:
    with suppress(OSError, ValueError, MemoryError):
        file = posix.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return posix.read(file, _MAX_BYTES)
        finally:
            posix.close(file)
    return b""
