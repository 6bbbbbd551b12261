"""Masks the strings of JSON without parsing it, so that all else stays byte for byte."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from profd.model._secrets.text import mask_member

_STRING = re.compile(rb'"([^"\\\n]*(?:\\.[^"\\\n]*)*)("?)')
_NOT_TEXT = re.compile(rb"true|false|null|NaN|Infinity|[\s\d\[\]{}:,.+eE-]+")
_AFTER_NAME = re.compile(rb'(",\s*(?:"pid":|$))')
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_MAX_REMEMBERED_BYTES = 16 << 20


class JsonMasker:
    """Masks the many records of one trace.

    Most of them differ only in their numbers. With every digit made a zero, few distinct shapes
    are left, and only a record whose shape has a secret needs to be looked at.
    """

    def __init__(self) -> None:
        self._clean: set[bytes] = set()
        self._dirty: set[bytes] = set()
        self._remembered_bytes = 0
        self._mask_string = lru_cache(maxsize=None)(_mask_string)

    def lines(self, data: bytes) -> bytes:
        """`data` must not end in the middle of a line, unless the file does."""
        shapes = data.translate(_ZEROS).split(b"\n")
        if self._are_clean(shapes):
            return data
        return b"\n".join(self._masked(data.split(b"\n"), shapes))

    def values(self, values: Sequence[bytes]) -> Sequence[bytes]:
        """Each is valid JSON, or empty."""
        shapes = b"\0".join(values).translate(_ZEROS).split(b"\0")
        return values if self._are_clean(shapes) else self._masked(values, shapes)

    def _are_clean(self, shapes: list[bytes]) -> bool:
        if self._clean.issuperset(shapes):
            return True
        if self._remembered_bytes > _MAX_REMEMBERED_BYTES:
            self._clean, self._dirty, self._remembered_bytes = set(), set(), 0
            self._mask_string.cache_clear()
        new = set(shapes) - self._clean - self._dirty
        self._remembered_bytes += len(together := b"\n".join(new))
        if self._is_suspect(together):
            self._dirty.update(filter(self._is_suspect, new))
        self._clean |= new - self._dirty
        return self._dirty.isdisjoint(shapes)

    def _is_suspect(self, data: bytes) -> bool:
        """With zeros for its digits, an escape no longer says which character it was."""
        return b"\\u" in data or _mask_json(data, self._mask_string) != data

    def _masked(self, records: Sequence[bytes], shapes: list[bytes]) -> list[bytes]:
        return [
            mask_json(bytes(record)) if shape in self._dirty else record
            for record, shape in zip(records, shapes, strict=True)
        ]


def mask_json(data: bytes) -> bytes:
    """Valid JSON stays valid. A line that is not JSON is masked as plain text."""
    return _mask_json(data, _mask_string)


def _mask_json(data: bytes, mask_string: Callable[[bytes, bytes], bytes]) -> bytes:
    parts = _STRING.split(data)
    gaps, strings, closings = parts[::3], parts[1::3], parts[2::3]
    if _NOT_TEXT.sub(b"", b" ".join(set(gaps))):
        if b"\n" in data:
            return b"\n".join(_mask_json(line, mask_string) for line in data.split(b"\n"))
        # Kineto does not escape a name's quotes. The reader finds its end by what follows it.
        return b"".join(map(_mask_plain, _AFTER_NAME.split(data)))
    before = zip(gaps, [b"", *strings], strict=True)
    names = [string if gap.strip() == b":" else b"" for gap, string in before]
    if (masked := list(map(mask_string, names, strings))) == strings:
        return data
    pieces = zip(gaps, masked, closings, strict=False)
    return b"".join(b'%b"%b%b' % piece for piece in pieces) + gaps[-1]


def _mask_string(name: bytes, content: bytes) -> bytes:
    if b"\\" in content:
        with suppress(ValueError):  # Kineto does not escape backslashes either
            text = json.loads(f'"{content.decode(errors="replace")}"', strict=False)
            if (masked := mask_member(name.decode(errors="replace"), text)) == text:
                return content
            return json.dumps(masked, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")
    return _mask_plain(content, name)


def _mask_plain(content: bytes, name: bytes = b"") -> bytes:
    text = content.decode(errors="surrogateescape")
    return mask_member(name.decode(errors="replace"), text).encode(errors="surrogateescape")
