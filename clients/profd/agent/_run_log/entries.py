"""What the run log holds, for the agent and for those who read it. Times are in nanoseconds."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from profd.agent._process.stacks import Stack

_LONG_STEPS, _LONG_NS = 1.5, 5_000_000
_MAX_NODES = 1000
"""Two messages with this many still fit into one line for the daemon."""
_MAX_TEXT = 200


class Seen(NamedTuple):
    """A sample of one thread."""

    stack: Stack
    ns: int
    """The time that it stands for, which is that since the one before."""
    step: int = 0
    time: int = 0
    """Since the agent started."""
    held: int = 0
    """For so much of `ns` a call kept the GIL, and no stack changed."""
    delay: str = ""
    """Why it was late, from `gil_delay`."""
    no_grad: bool = False
    step_ns: int = 0
    """The length of its step, if that was long and has lost its edges."""


class Edge(NamedTuple):
    """A step's start. The log has both edges of each long step, and a few of the others."""

    step: int
    time: int
    total_wait: int
    """The running total of waits for input."""
    typical: int
    """The length of an ordinary step at that time, or zero if it is unknown."""


def long_step_ns(typical: int) -> int:
    return int(_LONG_STEPS * typical) + _LONG_NS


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
