"""Masks the secrets in an artifact on its way into the store. See docs/dev/formats.md."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.layout import CHUNK_BYTES, SECTION, WORD
from profd.model._secrets import JsonMasker, mask

_MAX_LINE_BYTES = 32 << 20
"""No reader takes a longer record."""
_RECORD_BYTES, _TEXT_BYTES = 16, 7
_SLOTS = CHUNK_BYTES // _RECORD_BYTES
_KINDS = bytes(byte & 7 for byte in range(256))
_SPELLING = re.compile(b"[%c%c]%c*" % (layout.NAME, layout.TEXT, layout.TEXT))
_LENGTH_MASK = 0xFFFFFFF << 4


def masked(kind: str, blocks: Iterable[bytes]) -> Iterable[bytes]:
    """Other kinds than these stay as they are, since changing them could break them."""
    if kind in ("kineto", "spans"):
        return _masked_lines(blocks)
    return _masked_ring(iter(blocks)) if kind == "ring" else blocks


def has_secrets(kind: str, blocks: Iterable[bytes]) -> bool:
    before = after = 0

    def summed() -> Iterator[bytes]:
        nonlocal before
        for block in blocks:
            before = zlib.crc32(block, before)
            yield block

    for block in masked(kind, summed()):
        after = zlib.crc32(block, after)
    return before != after


def _masked_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    masker, rest = JsonMasker(), bytearray()
    for block in blocks:
        end = block.rfind(b"\n") + 1
        if end or len(rest) > _MAX_LINE_BYTES:
            yield masker.lines(bytes(rest) + block[:end])
            rest.clear()
        rest += block[end:]
    yield masker.lines(bytes(rest))


def _masked_ring(blocks: Iterator[bytes]) -> Iterator[bytes]:
    masker, rest, chunks_left = JsonMasker(), bytearray(), 0
    for block in blocks:
        rest += block
        while len(rest) >= (CHUNK_BYTES if chunks_left else SECTION.size):
            count = min(chunks_left, len(rest) // CHUNK_BYTES)
            part = rest[: count * CHUNK_BYTES or SECTION.size]
            del rest[: len(part)]
            if count:
                _mask_chunks(part, masker)
                chunks_left -= count
            else:
                magic, _, chunks_left, _ = SECTION.unpack(part)
                if magic != layout.MAGIC or not chunks_left:  # a reader stops here too
                    yield from chain([bytes(part + rest)], blocks)
                    return
            yield bytes(part)
    yield bytes(len(rest))  # a reader takes only whole chunks, but reports the cut


def _mask_chunks(chunks: bytearray, masker: JsonMasker) -> None:
    """A reused chunk is not cleared, so it may hold the end of an old name. That is erased."""
    kinds = chunks[WORD.size :: _RECORD_BYTES].translate(_KINDS)
    for slot in range(_SLOTS - layout.RECORDS):  # those of the chunk's header
        kinds[slot::_SLOTS] = bytes(len(chunks) // CHUNK_BYTES)
    for run in _SPELLING.finditer(kinds):
        words = range(
            run.start() * _RECORD_BYTES + WORD.size, run.end() * _RECORD_BYTES, _RECORD_BYTES
        )
        has_head = run[0][0] == layout.NAME
        places = words[has_head:]
        letters = b"".join([chunks[at + 1 : at + WORD.size] for at in places])
        name = b""
        if has_head:
            [head] = WORD.unpack_from(chunks, words[0])
            if (length := (head & _LENGTH_MASK) >> 4) <= len(letters):
                name = _mask_name(letters[:length], masker)[:length]
                WORD.pack_into(chunks, words[0], head & ~_LENGTH_MASK | len(name) << 4)
        if (name := name.ljust(len(letters), b"\0")) != letters:
            for index, at in enumerate(places):
                chunks[at + 1 : at + WORD.size] = name[index * _TEXT_BYTES :][:_TEXT_BYTES]


def _mask_name(name: bytes, masker: JsonMasker) -> bytes:
    if name.startswith(b'["'):  # a scope of the agent's
        return masker.lines(name)
    return mask(name.decode(errors="surrogateescape")).encode(errors="surrogateescape")
