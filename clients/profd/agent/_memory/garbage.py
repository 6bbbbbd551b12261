"""Finds cycles that nothing refers to, among the newest objects, and collects none of them."""

from __future__ import annotations

import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain, compress
from operator import itemgetter, methodcaller, not_
from typing import Any

from profd.agent._memory import objects, sizes
from profd.agent._memory.objects import CONTAINERS, base_of
from profd.agent._process.threads import atomically, once

_NEWEST = 4000
# Listing a generation holds the GIL, for up to about 50 ms at these sizes.
_MAX_BLOCKS, _MAX_YOUNG = 1_150_000, 300_000
_MAX_LENGTH = 1000
_MIN_COUNT = 5
_MAX_CLASSES = 4


def commonest(pace: Callable[[], None]) -> list[dict[str, Any]]:
    """Fields of a `Holder` for the classes with the most such objects, the job's own first."""
    (young, collections, _), threshold = gc.get_count(), gc.get_threshold()[0]
    is_small = sys.getallocatedblocks() <= _MAX_BLOCKS
    are_short = (
        young <= _MAX_YOUNG,
        collections * threshold <= _MAX_YOUNG and gc.isenabled(),
        False,
    )
    found: list[Any] = []
    try:
        for generation in (at for at in range(3) if is_small or are_short[at]):
            pace()
            _add_newest(found, generation)
        return _commonest_of(found, pace)
    finally:
        found.clear()  # it is among the newest objects itself, and would wait for a collection


def _commonest_of(found: list[Any], pace: Callable[[], None]) -> list[dict[str, Any]]:
    found[:] = {id(each): each for each in found if each is not found}.values()
    found.append(object())  # only we refer to this one
    *counted, ours = map(sys.getrefcount, found)
    index = {id(each): at for at, each in enumerate(found[:-1])}
    edges = [[index[key] for key in _referents(each, pace) if key in index] for each in found[:-1]]
    dead = (found[at] for at in _in_cycles([count - ours for count in counted], edges, pace))
    by_class: dict[tuple[bool, str], list[Any]] = defaultdict(list)
    for each in dead:
        by_class[objects.is_own_class(type(each)), objects.type_name(each)].append(each)
    holders = []
    likeliest = sorted(by_class, key=lambda key: (key[0], len(by_class[key])), reverse=True)
    for key in likeliest[:_MAX_CLASSES]:
        older, *members = by_class[key]
        if len(members) >= _MIN_COUNT:
            scale = sizes.Scale(pace, apart=members)  # they may be linked to one another
            scale.weigh([older])  # it takes what they all share
            sampled = sum(scale.weigh([each]) for each in members[:_MIN_COUNT])
            size = sampled / _MIN_COUNT * len(members)
            holders.append({"name": key[1], "length": len(members) + 1, "bytes": round(size)})
    return holders


def _in_cycles(counts: list[int], edges: list[list[int]], pace: Callable[[], None]) -> set[int]:
    """As the collector does. What has died since it was listed is no cycle, and is peeled off."""
    inside = Counter(chain.from_iterable(edges))
    alive = [at for at, count in enumerate(counts) if count > inside[at]]
    dead = set(range(len(counts))).difference(alive)
    for at in alive:  # it grows
        pace()
        alive += (fresh := dead.intersection(edges[at]))
        dead -= fresh
    freed = [at for at in dead if not inside[at]]
    for at in freed:
        pace()
        inside.subtract(edges[at])
        freed += {each for each in edges[at] if each in dead and not inside[each]}
    return dead.difference(freed)


def _add_newest(kept: list[Any], generation: int) -> None:
    """No tuple leaves this one C call: a thread that is still filling one fails if we hold it."""
    unwanted = {id(kind) for kind in (tuple, *sizes.types_of("torch", "Tensor"))}
    tail: list[Any] = []
    listed = map(itemgetter(slice(-_NEWEST, None)), once(partial(gc.get_objects, generation)))
    is_wanted = map(not_, map(unwanted.__contains__, map(id, map(type, tail))))
    steps = (
        partial(tail.extend, chain.from_iterable(listed)),
        partial(kept.extend, compress(tail, is_wanted)),
        tail.clear,
    )
    atomically(partial(list, map(methodcaller("__call__"), steps)))


def _referents(value: object, pace: Callable[[], None]) -> list[int]:
    pace()
    base = base_of(value, CONTAINERS)
    if base and base.__len__(value) > _MAX_LENGTH:
        return []
    direct = gc.get_referents(value)
    tuples = [each for each in direct if type(each) is tuple and len(each) <= _MAX_LENGTH]
    return list(map(id, chain(direct, *tuples)))
