"""Keeps the results of a check on disk, so that a build of torch is checked only once."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from time import time

from profd.agent._shared.address import why_untrusted

Results = dict[str, str]
"""For each feature that was tried, what went wrong. Empty text if nothing did."""

_FAILURES_KEPT_S = 3600.0
"""A failure may be the machine's, such as a full disk, so it is tried again."""


def folders() -> list[str]:
    """Best first. A container often has no home that it can write to."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [os.path.join(cache, "profd"), f"/tmp/profd-cache-{os.geteuid()}"]


def parse(data: bytes) -> Results | None:
    with suppress(ValueError):
        found = json.loads(data)
        if isinstance(found, dict) and all(isinstance(each, str) for each in found.values()):
            return found
    return None


def read(places: list[str], key: str) -> Results | None:
    for folder in places:
        with suppress(OSError):
            if why_untrusted(folder, {os.geteuid()}):
                continue
            with open(os.path.join(folder, f"{key}.json"), "rb") as file:
                found, age = parse(file.read()), time() - os.fstat(file.fileno()).st_mtime
            if found and (age < _FAILURES_KEPT_S or not any(found.values())):
                return found
    return None


def writable_folder(places: list[str]) -> str | None:
    for folder in places:
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            if os.access(folder, os.W_OK) and not why_untrusted(folder, {os.geteuid()}):
                return folder
    return None


def write(folder: str, key: str, results: Results) -> None:
    """A reader that finds half a file takes it for none."""
    with suppress(OSError), open(os.path.join(folder, f"{key}.json"), "w") as file:
        json.dump(results, file)
