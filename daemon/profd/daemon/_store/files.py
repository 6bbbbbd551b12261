"""Reads and writes the daemon's files. Every function blocks: call it in a thread.

A file on disk may hold anything. Whatever is wrong with it is raised here as `Damaged`, so that it
fails no answer that also covers other files.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from google.protobuf.message import Message

from profd.model import wire
from profd.model._secrets import mask_json

T = TypeVar("T")

_MAX_READ_BYTES = 200 << 20
"""Less than the largest message that a client accepts."""
_MAX_UNIX_TIME = 9e9


class Damaged(Exception):
    """A file's content is unusable. An `OSError`, in contrast, may not happen a second time."""


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Write a file so that a reader sees either all of it or none of it."""
    temporary = path.with_name(f".{path.name}.part")
    try:
        with temporary.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def open_regular(path: Path) -> BinaryIO:
    """Open a file for reading. Opening a pipe, or reading a device, could block for ever."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise Damaged("it is not a regular file")
    return path.open("rb")


def read(path: Path) -> bytes:
    """A file of JSON. An earlier release stored secrets, so they are masked here."""
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_size > _MAX_READ_BYTES:
            raise Damaged(f"it is larger than {_MAX_READ_BYTES >> 20} MB")
        return mask_json(file.read())


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise Damaged("it is nested too deeply") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise Damaged(str(error)[:300]) from None


def check_ranges(value: msgspec.Struct, message: type[Message], unix_time: float = 0) -> None:
    """Check that a value fits its message, and that its time is a date. JSON has no limits."""
    try:
        message(**wire.fields(value))
    except (ValueError, TypeError, OverflowError) as error:
        raise Damaged(str(error)[:300]) from None
    if not 0 <= unix_time < _MAX_UNIX_TIME:
        raise Damaged(f"its time is out of range: {unix_time:g}")
