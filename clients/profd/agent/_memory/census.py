"""Compares several walks, and describes the holders that have gained in each."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from time import monotonic
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from profd.agent._memory import garbage, objects, sizes
from profd.agent._memory.lines import Lines
from profd.agent._memory.objects import CACHE, CONTAINERS, base_of
from profd.agent._memory.walk import Place, Walk
from profd.agent._shared.paths import describe
from profd.agent._steps.history import History

_MAX_HOLDERS, _MAX_USES = 12, 40
_MAX_WEIGHED = 100
_ITEMS_WEIGHED = 32
_MIN_LARGE = 10_000
_MIN_UNTOUCHED = 16 << 20
_MAX_TEXT = 300
_MAX_CLASSES, _MAX_NAME = 20, 40

Holder = dict[str, Any]
"""A `Holder` message."""


class _Reading(NamedTuple):
    amount: int
    step: int
    time: float
    is_preallocated: bool


class Census:
    def __init__(self, history: History, pace: Callable[[], None]) -> None:
        self.parameters: dict[int, sizes.Storage] = {}
        self.is_whole = True
        self._history, self._pace = history, pace
        self._walks: list[dict[str, _Reading]] = []
        self._found: list[tuple[Place, Holder]] = []

    def look(self, lasting: Collection[tuple[int, CodeType]], is_last: bool) -> None:
        self._walks.append(readings := {})

        def visit(place: Place, value: Any, amount: int) -> None:
            touched = sizes.touched_bytes(value) if amount >= _MIN_UNTOUCHED else None
            reading = _Reading(touched or amount, self._history.count, monotonic(), bool(touched))
            readings[place.path] = reading
            if is_last and all(place.path in walk for walk in self._walks):
                self._examine(place, value, [walk[place.path] for walk in self._walks])

        (walk := Walk(visit, self._pace)).run(lasting)
        self.parameters, self.is_whole = walk.parameters, walk.is_whole

    @property
    def measured_bytes_per_s(self) -> float:
        return float(sum(holder.get("bytes_per_s", 0) for _, holder in self._found))

    def holders(
        self, running: Collection[CodeType], with_garbage: bool, asked: list[str]
    ) -> Iterator[Holder]:
        """Of each kind, those that gain or hold the most."""
        lines = Lines(running, self._pace)
        finders = {"growing": lines.adding_to, "carried": lines.carrying, "large": lines.reading}
        self._found.sort(key=lambda pair: (-pair[1].get("bytes_per_s", 0), -pair[1]["bytes"]))
        for kind, find in finders.items():
            for place, holder in [p for p in self._found if p[1]["kind"] == kind][:_MAX_HOLDERS]:
                where = holder.get("where") or find(place.name, place.owner)
                if where or kind != "carried":
                    names = {"name": place.name[-_MAX_TEXT:], "owner": place.owner[:_MAX_TEXT]}
                    yield {**holder, **names, "where": where[-_MAX_TEXT:]}
        for holder in garbage.commonest(self._pace) if with_garbage else ():
            where = lines.reading(name := holder["name"], "")[-_MAX_TEXT:]
            yield {**holder, "kind": "cycles", "name": name[:_MAX_TEXT], "where": where}
        uses = [(*use, name) for name in asked for use in lines.using(name)]
        for is_near, where, name in sorted(uses, reverse=True)[:_MAX_USES]:
            yield {"kind": "use", "name": name, "where": where[-_MAX_TEXT:], "is_near": is_near}

    def _examine(self, place: Place, value: Any, readings: list[_Reading]) -> None:
        first, last = readings[0], readings[-1]
        amounts, gain = [each.amount for each in readings], last.amount - first.amount
        is_counted = type(value) is CACHE or base_of(value, CONTAINERS)
        kind = place.behind or objects.type_name(value)
        holder: Holder = {"type": kind[:_MAX_TEXT], "bytes": last.amount}
        # A container that gains rarely may do so between only two of the walks.
        is_growing = gain > 0 and amounts == sorted(amounts)
        is_growing = is_growing and (is_counted or len(set(amounts)) == len(amounts))
        is_tensor = base_of(value, sizes.types_of("torch._C", "TensorBase"))
        holder["has_graph"] = bool(is_tensor and sizes.tensor_field(value, "requires_grad"))
        if is_counted and (is_growing or last.amount >= _MIN_LARGE):
            if sum("length" in each for _, each in self._found) >= _MAX_WEIGHED:
                return
            holder.update(self._weigh(value, last.amount, gain))
        elif not (is_growing or holder["has_graph"]):
            return
        if is_growing:
            holder.setdefault("is_bounded", first.is_preallocated)
            gained, steps = gain * holder["bytes"] / last.amount, last.step - first.step
            holder["bytes_per_s"] = gained / (last.time - first.time)
            holder["items_per_s"] = gain / (last.time - first.time)
            holder["bytes_per_step"] = gained / steps if steps else 0
        holder["kind"] = "growing" if is_growing else "large" if is_counted else "carried"
        self._found.append((place, holder))

    def _weigh(self, container: Any, length: int, gain: int) -> Holder:
        """By its newest items. An older one goes first, to take what they all share."""
        fields: Holder = {"length": length}
        if type(container) is CACHE:
            fields.update(_describe_cache(container))
            container = objects.cached(container)
        base = base_of(container, CONTAINERS)
        if base is deque:
            fields.update(_bound(deque.maxlen.__get__(container)))
        count = min(gain if gain > 0 else length, _ITEMS_WEIGHED)
        older, *items = objects.newest(container, base, count + 1) or [(None, None)]
        # An item may refer to its container or its neighbours, as a traceback's frames do.
        scale = sizes.Scale(self._pace, apart=[container, *(value for _, value in items)])
        size = scale.weigh(older)
        if items:
            scale.by_kind.clear()
            scale.classes.clear()
            scale.has_graph, scale.opaque = False, ""
            size = sum(scale.weigh(pair[base is not dict :]) for pair in items) / len(items)
        return {
            **fields,
            "bytes": round(size * length + base.__sizeof__(container)),
            "items": max(scale.by_kind, key=scale.by_kind.__getitem__, default="") if items else "",
            "has_graph": scale.has_graph,
            "opaque": scale.opaque[:_MAX_TEXT],
            "classes": [name[:_MAX_NAME] for name in scale.classes][:_MAX_CLASSES] if items else [],
        }


def _describe_cache(cache: Any) -> Holder:
    fields: Holder = {"type": "cache", **_bound(CACHE.cache_info(cache).maxsize)}
    function = objects.namespace(cache).get("__wrapped__")
    if type(function) is FunctionType:
        code = function.__code__
        fields["where"] = describe(((code.co_name, code.co_filename, code.co_firstlineno),))
    return fields


def _bound(capacity: int | None) -> Holder:
    return {"is_bounded": capacity is not None, "capacity": capacity or 0}
