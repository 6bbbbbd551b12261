"""Fetches a stored capture by its id, for the commands and for `profd.trace.load`."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from profd.model import NotFound, ProfdError

if TYPE_CHECKING:
    from profd.client._client import Client


def find_capture(client: Client, text: str) -> str:
    """The full id. The id of a post-mortem stands for the capture of its last steps."""
    try:
        return client.capture(text).id
    except NotFound:
        postmortems = []
        with suppress(ProfdError):  # an older daemon keeps none
            postmortems = client.postmortems(id_prefix=text)
        if len(postmortems) != 1:
            raise
    from profd.model._deaths.diagnosis import diagnose_death

    if capture_id := diagnose_death(postmortems[0]).capture_id:
        return capture_id
    raise NotFound(f"That post-mortem has no capture. `profctl postmortem {text}` says why.")


@contextmanager
def downloaded(client: Client, capture_id: str) -> Iterator[Path]:
    """A temporary folder that holds a copy of the capture."""
    with tempfile.TemporaryDirectory(prefix="profd-capture-") as folder:
        client.download(capture_id, folder)
        yield Path(folder)
