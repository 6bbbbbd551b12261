"""The model's tree, with each layer's forward and backward. Repeated blocks share a row."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import inf
from statistics import median_low

import numpy as np

from profd.model.summary import Layer
from profd.trace._analysis.calls import Calls
from profd.trace._analysis.device.launches import calls_around
from profd.trace._analysis.graph import Graph
from profd.trace._analysis.rank import RankTime
from profd.trace._analysis.roles import Role
from profd.trace._model import Ints, printable

_MAX_LAYERS, _MAX_DEPTH = 500, 50
_MIN_LEAVES = 4
"""Fewer layers of one class, with nothing in them, are most likely of different sizes."""
_STANDS_OUT = 3
"""A block that takes so many times as long as its like keeps a row of its own."""
_NUMBERED = re.compile(r"(.*\.|)([0-9]{1,9})", re.DOTALL)
_CALLS, _FORWARD, _BACKWARD, _DEVICE_FORWARD, _DEVICE_BACKWARD = range(5)


@dataclass
class _Node:
    """A module, as one parent calls it. `figures` leave out its children."""

    path: str = ""
    kind: str = ""
    depth: int = -1
    first_call: int = 0
    briefest_ns: float = inf
    """Of its forward calls, which a busy machine does not lengthen."""
    figures: np.ndarray = field(default_factory=lambda: np.zeros(5))
    children: dict[str, _Node] = field(default_factory=dict)

    def total(self) -> np.ndarray:
        inner = sum((child.total() for child in self.children.values()), np.zeros(5))
        return np.append(self.figures[:1], (self.figures + inner)[1:])


def layers(ranks: Sequence[RankTime]) -> tuple[Layer, ...]:
    """Of the first rank that has modules' spans, in the order of their calls."""
    for rank in ranks:
        own = rank.host.take(rank.on_training_threads)
        if len(modules := own.take(own.having(Role.MODULE))):
            nodes = own.take(own.having(Role.BACKWARD))
            graph = Graph(rank, own.take(own.having(Role.OPERATOR, Role.BACKWARD)))
            around = calls_around(nodes, modules.track, modules.start)
            root = _tree(rank, modules, around >= 0, _figures(rank, modules, around, nodes, graph))
            rows = _rows([root], "", len(rank.lengths), bool(rank.device), bool(graph))
            return tuple(rows)[:_MAX_LAYERS]
    return ()


def _figures(
    rank: RankTime, modules: Calls, around: Ints, nodes: Calls, graph: Graph
) -> np.ndarray:
    """For each call. One with a node `around` it is run again for a checkpoint, as its backward."""
    again = around >= 0
    figures = np.zeros((len(modules) + 1, 5))  # the last row takes what is no module's
    figures[:-1, _CALLS], figures[:-1, _FORWARD] = ~again, modules.self_time * ~again
    makers = np.full(len(nodes) + 1, -1)
    if graph and len(nodes):
        makers[:-1] = calls_around(modules, *graph.makers(nodes))
        np.add.at(figures[:, _BACKWARD], makers[:-1], nodes.duration)
        inner = np.flatnonzero((outer := _parents(nodes)) >= 0)
        np.subtract.at(figures[:, _BACKWARD], makers[outer[inner]], nodes.duration[inner])
        figures[:-1, _BACKWARD] += modules.self_time * again
        np.subtract.at(figures[:, _BACKWARD], makers[around], modules.self_time * again)
    if device := rank.device:
        launched = device.launches
        times = device.calls.duration * launched.found * (device.calls.role != Role.COMM_KERNEL)
        node, module = launched.inside(nodes), launched.inside(modules)
        np.add.at(figures[:, _DEVICE_FORWARD], module, times * (node < 0))
        owners = np.where(np.append(again, False)[module], module, makers[node])
        np.add.at(figures[:, _DEVICE_BACKWARD], owners, times)
    return figures[:-1]


def _parents(calls: Calls) -> Ints:
    """The index of the call that each lies in, or -1."""
    found, end = np.full(len(calls), -1), (calls.start + calls.duration).tolist()
    stacks: dict[int, list[int]] = defaultdict(list)
    for at in np.lexsort((-calls.duration, calls.start)).tolist():
        stack = stacks[int(calls.track[at])]
        while stack and end[stack[-1]] < end[at]:
            stack.pop()
        found[at] = stack[-1] if stack else -1
        stack.append(at)
    return found


def _tree(rank: RankTime, modules: Calls, again: np.ndarray, figures: np.ndarray) -> _Node:
    root, parents = _Node(), _parents(modules).tolist()
    of_call, by_path = {-1: root}, dict[str, _Node]()
    for at in np.lexsort((-modules.duration, modules.start)).tolist():
        path, parent = rank.callees[modules.callee[at]].name, of_call[parents[at]]
        if again[at] and path in by_path:
            node = by_path[path]
        elif parent.depth >= _MAX_DEPTH:
            node = parent
        elif path in parent.children:
            node = parent.children[path]
        else:
            kind = printable(str(rank.trace.args(int(modules.row[at])).get("class", "")))
            node = parent.children[path] = by_path[path] = _Node(path, kind, parent.depth + 1, at)
        of_call[at] = node
        node.figures += figures[at]
        if not again[at] and node is not parent:
            node.briefest_ns = min(node.briefest_ns, int(modules.duration[at]))
    return root


def _rows(
    parents: Sequence[_Node], name: str, steps: int, on_device: bool, has_backward: bool
) -> Iterator[Layer]:
    """The children of these modules, which share a row with that name."""
    by_name: dict[str, list[_Node]] = defaultdict(list)
    for parent in parents:
        for path, child in parent.children.items():
            is_own = parent.path and path.startswith(f"{parent.path}.")
            by_name[name + path.removeprefix(parent.path) if is_own else path].append(child)
    for title, nodes in sorted(_folded(by_name), key=lambda row: row[1][0].first_call):
        calls, *times = (sum(node.total() for node in nodes) / steps).tolist()  # type: ignore[union-attr]
        forward, backward, device_forward, device_backward = (ns / 1e6 for ns in times)
        yield Layer(
            name=title,
            kind=nodes[0].kind,
            depth=nodes[0].depth,
            repeats=len({node.path for node in nodes}),
            calls=calls,
            forward_ms=device_forward if on_device else forward,
            backward_ms=(device_backward if on_device else backward) if has_backward else None,
            host_forward_ms=forward if on_device else None,
            host_backward_ms=backward if on_device and has_backward else None,
            span=max(nodes, key=lambda node: float(node.total()[1:].sum())).path,
        )
        yield from _rows(nodes, title, steps, on_device, has_backward)


def _folded(by_name: dict[str, list[_Node]]) -> Iterator[tuple[str, list[_Node]]]:
    """Numbered modules of one class and one build are repeats."""
    alike: dict[object, list[tuple[int, str]]] = defaultdict(list)
    for name, (node, *_) in by_name.items():
        match, build = _NUMBERED.fullmatch(name), [each.kind for each in node.children.values()]
        key = (match[1], node.kind, *build) if match else name
        alike[key].append((int(match[2]) if match else 0, name))
    for group in alike.values():
        usual = median_low(by_name[name][0].briefest_ns for _, name in group)
        odd = {name for _, name in group if by_name[name][0].briefest_ns > _STANDS_OUT * usual}
        yield from ((name, by_name[name]) for name in sorted(odd))
        numbered = [pair for pair in group if pair[1] not in odd]
        first, nodes = numbered[0][1], [node for _, name in numbered for node in by_name[name]]
        if len(numbered) >= (2 if nodes[0].children else _MIN_LEAVES):
            yield first.rstrip("0123456789") + _range(sorted(n for n, _ in numbered)), nodes
        else:
            yield from ((name, by_name[name]) for _, name in numbered)


def _range(numbers: Sequence[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    parts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ",".join(parts if len(parts) <= 3 else (*parts[:2], "…", parts[-1]))
