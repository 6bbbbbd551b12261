"""Looks into the job's objects without running any of their code.

Every call here goes to a built-in type's own C function, past whatever a subclass overrides, and
copies a bounded number of items in one step, so that another thread cannot change them under it.
A type is compared with `is`, as `in` would call its metaclass, and a name counts only if it is a
plain `str`.
"""

from __future__ import annotations

import ctypes
import gc
import io
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from sys import stdlib_module_names
from types import MemberDescriptorType, ModuleType
from typing import Any

from profd.agent._shared.paths import is_own

CONTAINERS = (list, dict, deque, set, tuple, frozenset)
BUFFERS = (bytes, str, bytearray, io.BytesIO, io.StringIO)
CACHE = type(lru_cache(len))
_MAX_NAMES = 2000
_IMMUTABLE = 1 << 8
"""A flag that no class has which is written in Python."""
_MRO, _DICT, _NAME, _MODULE, _DICT_OFFSET, _FLAGS = (
    vars(type)[f"__{name}__"].__get__
    for name in ("mro", "dict", "name", "module", "dictoffset", "flags")
)
# It takes an address: ctypes would ask an object for its `__class__`.
_GET_DICT = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def base_of(value: object, kinds: tuple[type, ...]) -> Any:
    """The first of these types that it has. `isinstance` would ask it for its `__class__`."""
    own = type(value)
    for kind in kinds:
        if type.__subclasscheck__(kind, own):
            return kind
    return None


def type_name(value: object) -> str:
    return class_name(type(value))


def class_name(kind: type) -> str:
    return str.__str__(_NAME(kind))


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
    file, name = names.get("__file__"), names.get("__name__")
    return is_own(file) if type(file) is str else type(name) is str and name == "__main__"


def own_modules(pace: Callable[[], None]) -> Iterator[tuple[str, object]]:
    for name, module in named(list(sys.modules.items())):
        pace()
        if is_own_module(module):
            yield name, module


def named(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    return (pair for pair in pairs if type(pair[0]) is str)


def namespace(value: object) -> dict[Any, Any]:
    """An instance's own dict. Its `__dict__` may be a property, or a proxy's that is lazy."""
    if not _DICT_OFFSET(type(value)) or base_of(value, (type,)):
        return {}
    names = _GET_DICT(id(value), None)
    return names if type(names) is dict else {}


def class_members(kind: type) -> list[tuple[str, Any]]:
    return list(named(list(_DICT(kind).items())))


def ancestors(kind: type) -> tuple[type, ...]:
    return tuple(_MRO(kind))


def attributes(value: object) -> Iterator[tuple[str, Any]]:
    yield from named(newest(namespace(value), dict, _MAX_NAMES))
    for kind in _MRO(type(value)):
        for name, slot in class_members(kind) if "__slots__" in _DICT(kind) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError, TypeError):
                    yield name, slot.__get__(value)


def hidden(value: object) -> list[Any]:
    """What an object of one of Python's own C types refers to, as the collector sees it.

    Another library's type might list millions in that one call, or run the job's code.
    """
    kind = next(each for each in _MRO(type(value)) if _FLAGS(each) & _IMMUTABLE)
    module = None if kind is object else _MODULE(kind)
    if type(module) is not str or module.partition(".")[0] not in stdlib_module_names:
        return []
    own = namespace(value)
    return [each for each in gc.get_referents(value) if each is not own]


def cached(cache: Any) -> dict[Any, Any]:
    """The dict of an unbounded `functools` cache. Listing a bounded one's links takes long."""
    if CACHE.cache_info(cache).maxsize is not None:
        return {}
    return next((each for each in reversed(hidden(cache)) if type(each) is dict), {})


def newest(container: Any, base: Any, count: int) -> list[tuple[Any, Any]]:
    """Its last items, oldest first, each with its key or index. A set has no order."""
    if base is dict:
        found = list(islice(chain.from_iterable(map(reversed, [dict.items(container)])), count))
        return found[::-1]
    begin = base.__reversed__ if base in (list, deque) else base.__iter__
    items = list(islice(chain.from_iterable(map(begin, [container])), count))
    first = base.__len__(container) - len(items) if base in (list, deque) else 0
    return list(enumerate(items[::-1] if base in (list, deque) else items, first))
