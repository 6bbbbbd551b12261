"""Saves the page or the Markdown that a command's `-o` asks for, with its secrets masked."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from profd._diagnosis.frames import printable
from profd.model import Invalid
from profd.model._secrets import mask
from profd.plugins._export import STAGING_PREFIX
from profd.plugins._plan import check_writable


def check_destination(path: Path, suffixes: Sequence[str] = (".html", ".md")) -> None:
    """Raises `Invalid` if it could not be written there. It leaves no file."""
    if not path.name.lower().endswith(tuple(suffixes)):
        raise Invalid(f"End the name {path} in {' or '.join(suffixes)}.")
    with _explaining_errors(path):
        check_writable(path)
        check_writable(Path(os.path.realpath(path)))


def save_page(name: str, scripts: Sequence[str], data: dict[str, Any], path: Path) -> None:
    from profd.plugins.builtin._html._page import render

    save(render(name, scripts, _masked(data)), path)


def save(text: str, path: Path) -> None:
    """If it fails, it raises `Invalid` and changes no file."""
    check_destination(path)
    # A symbolic link's target is replaced, as an export's is.
    target = Path(os.path.realpath(path))
    with (
        _explaining_errors(path),
        tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=target.parent) as staging,
    ):
        (file := Path(staging, target.name)).write_text(text, "utf-8")
        file.replace(target)


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Invalid(f"Cannot write {path}: {error.strerror}. Choose another -o.") from None


def _masked(value: Any) -> Any:
    """Names and sentences may quote a command line, which has passed no other masking."""
    if isinstance(value, dict):
        return {key: _masked(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each) for each in value]
    return mask(printable(value)) if isinstance(value, str) else value
