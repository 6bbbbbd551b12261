"""Merges each thread's stack samples, and its spans, into the trees of the flame graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from profd._diagnosis.frames import function_label
from profd._diagnosis.places import is_module_call, is_own, is_waiting
from profd.plugins.builtin._html._samples import SampledThread, is_own_call
from profd.plugins.builtin._html._timeline import Drawn
from profd.trace import Kind, Trace, printable
from profd.trace._model import Ints
from profd.trace._queries import rows_by

_MIN_SHARE = 0.0005
_MAX_DEPTH = 60
_SPAN_KINDS = {
    "operators": (Kind.STEP, Kind.HOST, Kind.LAUNCH, Kind.DELEGATE),
    "calls": (Kind.PYTHON,),
}


class _Tree:
    """Node 0 is the root. A parent comes before its children."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, str], int] = {}
        self._nodes: list[list[Any]] = [[-1, "all", 0.0, False]]

    def add(self, parent: int, name: str, value: float, own: bool = False) -> int:
        if (parent, name) not in self._numbers:
            self._numbers[parent, name] = len(self._nodes)
            self._nodes.append([parent, printable(name), 0.0, own])
        number = self._numbers[parent, name]
        self._nodes[number][2] += value
        self._nodes[0][2] += value * (parent == 0)
        return number

    def nodes(self) -> list[list[Any]]:
        """Those that are wide enough to see, each as its parent, name, value and `own`."""
        kept, found = {-1: -1}, list[list[Any]]()
        for number, (parent, name, value, own) in enumerate(self._nodes):
            if parent in kept and value >= _MIN_SHARE * self._nodes[0][2]:
                kept[number] = len(found)
                found.append([kept[parent], name, value, own])
        return found


def flames(
    trace: Trace, drawn: Drawn, sampled: dict[int, SampledThread]
) -> Iterator[dict[str, Any]]:
    for track, thread in sampled.items():
        counts = zip(thread.stacks, np.bincount(thread.stack).tolist(), strict=True)
        busy = sum(count for stack, count in counts if not is_waiting(stack))
        yield {"track": track, "of": "samples", "nodes": _of_samples(thread), "busy": busy}
    node = np.zeros(len(trace.events) + 1, np.int32)  # by row. The last is for "no parent"
    for title, kinds in _SPAN_KINDS.items():
        chosen = np.isin(trace.kinds[drawn.rows], kinds)
        for track, own in rows_by(trace.events.track[drawn.rows], chosen).items():
            if track in sampled and sampled[track].are_spans:
                continue
            if (nodes := _of_spans(trace, drawn, own, node))[0][2] > 0:
                yield {"track": track, "of": title, "nodes": nodes}


def _of_samples(thread: SampledThread) -> list[list[Any]]:
    tree = _Tree()
    for stack, count in zip(thread.stacks, np.bincount(thread.stack).tolist(), strict=True):
        node = 0
        for frame in [frame for frame in stack if not is_module_call(frame)][:_MAX_DEPTH]:
            node = tree.add(node, function_label(frame), count, is_own(frame))
    return tree.nodes()


def _of_spans(trace: Trace, drawn: Drawn, own: Ints, node: np.ndarray) -> list[list[Any]]:
    tree, events = _Tree(), trace.events
    for level in rows_by(drawn.depth[own].astype(np.int32)).values():
        rows = drawn.rows[own[level]]
        names = np.where(trace.kinds[rows] == Kind.STEP, 0, events.name[rows] + 1)
        keys, index = np.unique(
            node[drawn.parent[own[level]]].astype(np.int64) << 32 | names, return_inverse=True
        )
        totals, numbers = np.bincount(index, events.duration[rows]) / 1e3, []
        for key, total in zip(keys.tolist(), totals.tolist(), strict=True):
            parent, name = divmod(key, 1 << 32)
            text = trace.names[name - 1] if name else "steps"
            numbers.append(tree.add(parent, text, total, is_own_call(text)))
        node[rows] = np.array(numbers)[index]
    return tree.nodes()
