"""Basic printing. Results go to stdout and progress to stderr. Text from jobs is escaped."""

from __future__ import annotations

import json
import os
from pathlib import PurePath
from typing import Any

import click
import msgspec

# The exit statuses.
COMPLETE, FAILURE, USAGE, PARTIAL, SLOWER = 0, 1, 2, 3, 4


def safe(text: str) -> str:
    """The text with its control characters escaped, so that a terminal will not act on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def styled(text: str, **style: Any) -> str:
    """Colours the text unless NO_COLOR is set. click strips colours outside a terminal."""
    return text if os.environ.get("NO_COLOR") else click.style(text, **style)


def note(text: str) -> None:
    """Print a line to stderr."""
    click.echo(safe(text), err=True)


def print_json(value: Any, indent: int | None = 2) -> None:
    def convert(inner: object) -> str:
        if isinstance(inner, PurePath):
            return str(inner)
        raise NotImplementedError

    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=convert), indent=indent))
