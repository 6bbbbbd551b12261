"""A SOURCE on the command line: a trace file, a folder of them, or a capture's id."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from profd.cli._exports import downloaded
from profd.model import NotFound

_CAPTURE_ID = re.compile(r"[0-9a-f]{1,8}|last")
_SUFFIXES = re.compile(r"(\.(pt|trace|json|etdump|etdp|gz|zst))+$", re.IGNORECASE)


class Source(NamedTuple):
    path: Path
    stem: str
    """A name for files that are made from it."""


@contextmanager
def opened(text: str) -> Iterator[Source]:
    """Files need no daemon."""
    if os.path.exists(text):
        path = Path(text)
        yield Source(path, f"profd-{_SUFFIXES.sub('', path.resolve().name)}")
        return
    if not _CAPTURE_ID.fullmatch(text):
        raise NotFound(
            f"There is no file, folder or capture {text!r}. `profctl captures` lists the captures."
        )
    from profd.client import Client

    with Client() as client:
        capture_id = client.capture(text).id
        with downloaded(client, capture_id) as folder:
            yield Source(folder, f"profd-{capture_id}")
