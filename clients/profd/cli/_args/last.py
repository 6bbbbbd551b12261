"""Says which capture "last" is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from profd.cli._terminal.output import note
from profd.client._stored import explain_last

if TYPE_CHECKING:
    from profd.client import Client


def resolved(client: Client, text: str) -> str:
    """An id in place of "last", so that the capture that was named is the one that is used."""
    if text != "last":
        return text
    capture = client.capture(text)
    for sentence in explain_last(client, capture):
        note(sentence)
    return capture.id
