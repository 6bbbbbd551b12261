"""Looks into the job's objects without running any of their code.

Every call here goes to a built-in type's own C function, past whatever a subclass overrides, and
copies a bounded number of items in one step, so that another thread cannot change them under it.
"""

from __future__ import annotations

import io
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from profd.agent._process.paths import AGENT_FILES, is_library

CONTAINERS = (list, dict, deque, set, tuple, frozenset)
BUFFERS = (bytes, str, bytearray, io.BytesIO, io.StringIO)
CACHE = type(lru_cache(len))
_MAX_NAMES = 2000
_MRO, _DICT, _NAME, _MODULE = (
    vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__name__", "__module__")
)


def base_of(value: object, kinds: tuple[type, ...]) -> Any:
    """The first of these types that it has. `isinstance` would ask it for its `__class__`."""
    own = type(value)
    for kind in kinds:
        if type.__subclasscheck__(kind, own):
            return kind
    return None


def type_name(value: object) -> str:
    return str(_NAME(type(value)))


def is_own_class(kind: type) -> bool:
    """Whether the job's own code defines it."""
    name = None
    with suppress(AttributeError):
        name = _MODULE(kind)
    return type(name) is str and is_own_module(sys.modules.get(name))


def is_own_module(module: object) -> bool:
    if not base_of(module, (ModuleType,)):
        return False
    names = namespace(module)
    file = names.get("__file__")
    return is_own_file(file) if type(file) is str else names.get("__name__") == "__main__"


def is_own_file(path: str) -> bool:
    return not (is_library(path) or path.startswith(AGENT_FILES))


def namespace(value: object) -> dict[Any, Any]:
    """Its `__dict__`, unless that is a property."""
    for kind in _MRO(type(value)):
        if (found := _DICT(kind).get("__dict__")) is not None:
            is_plain = type(found) in (GetSetDescriptorType, MemberDescriptorType)
            names = found.__get__(value) if is_plain else None
            return names if type(names) is dict else {}
    return {}


def class_members(kind: type) -> list[tuple[str, Any]]:
    return list(_DICT(kind).items())


def ancestors(kind: type) -> tuple[type, ...]:
    return tuple(_MRO(kind))


def attributes(value: object) -> Iterator[tuple[str, Any]]:
    names = namespace(value)
    yield from (pair for pair in newest(names, dict, _MAX_NAMES) if type(pair[0]) is str)
    for kind in _MRO(type(value)):
        for name, slot in class_members(kind) if "__slots__" in _DICT(kind) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError, TypeError):
                    yield name, slot.__get__(value)


def newest(container: Any, base: Any, count: int) -> list[tuple[Any, Any]]:
    """Its last items, oldest first, each with its key or index. A set has no order."""
    if base is dict:
        found = list(islice(chain.from_iterable(map(reversed, [dict.items(container)])), count))
        return found[::-1]
    begin = base.__reversed__ if base in (list, deque) else base.__iter__
    items = list(islice(chain.from_iterable(map(begin, [container])), count))
    first = base.__len__(container) - len(items) if base in (list, deque) else 0
    return list(enumerate(items[::-1] if base in (list, deque) else items, first))
