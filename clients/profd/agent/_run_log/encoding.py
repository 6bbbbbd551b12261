"""Puts the run log's entries into columns, for the daemon."""

from collections.abc import Container, Iterable
from typing import Any

from profd.agent._shared.samples import Seen

_MAX_NODES = 1000
"""Two messages with this many still fit into one line for the daemon."""
_MAX_TEXT = 200


def columns(rows: Iterable[tuple[Any, ...]], names: Iterable[str]) -> dict[str, Any]:
    return dict(zip(names, zip(*rows, strict=True), strict=False))


def encode(
    samples: Iterable[Seen], saving: Container[tuple[str, str]] = (), may_end: bool = False
) -> dict[str, Any]:
    """A `Samples` message. Once it is full, it either ends, or stacks lose their new frames."""
    texts: dict[str, int] = {}
    nodes: dict[tuple[int, tuple[str, str, int]], int] = {}
    known: dict[int, int] = {}
    rows = []
    for seen in samples:
        if may_end and len(nodes) + len(seen.stack) > _MAX_NODES:
            break
        if (node := known.get(id(seen.stack))) is None:
            node = 0
            for frame in seen.stack:
                if len(nodes) >= _MAX_NODES and (node, frame) not in nodes:
                    break
                node = nodes.setdefault((node, frame), len(nodes) + 1)
            known[id(seen.stack)] = node
        rows.append((node, *seen[1:]))
    frames = [
        (
            caller,
            texts.setdefault(function[:_MAX_TEXT], len(texts)),
            texts.setdefault(file[-_MAX_TEXT:], len(texts)),
            max(line, 0),
            (function, file) in saving,
        )
        for caller, (function, file, line) in nodes
    ]
    return {
        "texts": list(texts),
        **columns(frames, ("caller", "function", "file", "line", "saves")),
        **columns(rows, Seen._fields),
    }
