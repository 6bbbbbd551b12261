"""Finds the objects that a frame's code names, such as `self.batches`, without running any code."""

from __future__ import annotations

import dis  # torch has imported these
import gc
import inspect
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from math import inf
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

from profd.agent._memory import variables

_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "STORE_FAST_LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ENTERS = ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
_MAX_CODE_BYTES, _MAX_ITEMS, _MAX_ATTRIBUTES = 20_000, 16, 100
_CONTAINERS = (dict, list, set, tuple, deque)
_MISSING = object()


class Use(NamedTuple):
    """One expression of names and dots."""

    line: int
    names: tuple[str, ...]
    holds_until: float = 0
    """If it takes a lock, by `with` or `acquire`, the last line that may run with that held."""


@lru_cache(maxsize=128)
def uses_in(code: CodeType) -> list[Use]:
    if len(code.co_code) > _MAX_CODE_BYTES:
        return []
    found: list[Use] = []
    lines, line, is_open = dict(dis.findlinestarts(code)), 0, False
    furthest: dict[int, int] = {}
    """By the index of each `with`, the furthest line since."""
    for each in dis.get_instructions(code):
        line = lines.get(each.offset) or line
        if each.opname.startswith(_VARIABLES):
            names = each.argval if type(each.argval) is tuple else (each.argval,)  # two at once
            found += [Use(line, (name,)) for name in names]
            is_open = True
        elif each.opname in _ATTRIBUTES and is_open:
            found[-1] = Use(line, (*found[-1].names, each.argval))
        elif each.opname != "EXTENDED_ARG":
            is_open = False
        if each.opname in _ENTERS and found:
            found[-1] = found[-1]._replace(holds_until=inf)
            furthest[len(found) - 1] = line
        for at, last in furthest.items():
            furthest[at] = max(last, line)
            # A block is left by `__exit__(None, None, None)`, on the line of its `with`.
            if line == found[at].line < last and (each.opname, each.argval) == ("LOAD_CONST", None):
                found[at] = found[at]._replace(holds_until=last)
    return [_until_release(use, found) if use.names[-1] == "acquire" else use for use in found]


def _until_release(use: Use, uses: list[Use]) -> Use:
    later = (u.line for u in uses if u.names == (*use.names[:-1], "release") and u.line > use.line)
    return use._replace(holds_until=max(later, default=inf))


def objects_of(frame: FrameType, uses: list[Use]) -> Iterator[tuple[str, Any]]:
    """Each object along each of these expressions, with the part that leads to it."""
    own = dict(variables.of(frame))
    for use in uses:
        value = own.get(use.names[0], dict.get(frame.f_globals, use.names[0], _MISSING))
        for length in range(1, len(use.names) + 1):
            value = attribute(value, use.names[length - 1]) if length > 1 else value
            if value is _MISSING:
                break
            path = ".".join(use.names[:length])
            yield path, value
            if type(value) in (list, tuple, dict):  # as in `queues[rank].get()`
                items = value.values() if type(value) is dict else value
                for item in list(islice(items, _MAX_ITEMS)):
                    yield f"{path}[…]", item


def attribute(owner: Any, name: str) -> Any:
    value = inspect.getattr_static(owner, name, _MISSING)
    if type(value) is MemberDescriptorType:  # a slot
        try:
            return value.__get__(owner)
        except (AttributeError, TypeError):
            return _MISSING
    return value


def self_of(frame: FrameType) -> Any:
    return next((value for name, value in variables.of(frame) if name == "self"), None)


def ids_in_reach(frame: FrameType) -> set[int]:
    return set(map(id, in_reach(frame)))


def in_reach(frame: FrameType) -> list[Any]:
    """What its code names, and its `self`'s attributes, which another method may use."""
    found = [value for _, value in objects_of(frame, uses_in(frame.f_code))]
    if (owner := self_of(frame)) is not None and not issubclass(type(owner), _CONTAINERS):
        for part in gc.get_referents(owner)[:_MAX_ATTRIBUTES]:
            found += list(islice(part.values(), _MAX_ATTRIBUTES)) if type(part) is dict else [part]
    return found
