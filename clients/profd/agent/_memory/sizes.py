"""Measures the memory that tensors, arrays and the items of a container keep alive."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from profd.agent._memory import objects
from profd.agent._memory.objects import BUFFERS, CONTAINERS, ancestors, base_of, class_name
from profd.agent._memory.skipping import Skippable

Storage = tuple[int, int, bool]
"""Its identity, its bytes, and whether they are the host's."""

_TENSOR_BYTES = 400
"""What torch keeps of a tensor beside its values."""
_SAMPLED = 24
_MAX_PAGES = 8 << 20
_OBJECTS_OF_AN_ITEM = 400
_SHARED = (type, ModuleType, CodeType, BuiltinFunctionType)
_BASIC_SIZE = vars(type)["__basicsize__"].__get__
_NUMBERS = (int, float, complex, type(None))


def types_of(module: str, *names: str) -> tuple[type, ...]:
    """Those of a library that the job may not have imported."""
    found = objects.namespace(sys.modules.get(module))
    return tuple(found[name] for name in names if base_of(found.get(name), (type,)))


def plain_torch() -> AbstractContextManager[object]:
    """On this thread, no subclass or mode of the job's sees what a tensor is asked."""
    return next((kind() for kind in types_of("torch._C", "DisableTorchFunction")), nullcontext())


def tensor_field(tensor: object, name: str) -> Any:
    return vars(sys.modules["torch"]._C.TensorBase)[name].__get__(tensor)


def storages(tensor: object) -> Iterator[Storage]:
    """Call it under `plain_torch`. A wrapper, such as a DTensor, has only its inner tensors'."""
    kinds = types_of("torch._C", "TensorBase")
    if tensor_field(tensor, "_python_dispatch"):
        for _, inner in objects.attributes(tensor):
            if base_of(inner, kinds) and not tensor_field(inner, "_python_dispatch"):
                yield from storages(inner)
    elif _has_memory(tensor):
        with suppress(RuntimeError):  # one of functorch's has none to show
            storage = tensor_field(tensor, "untyped_storage")()
            fields = vars(sys.modules["torch"]._C.StorageBase)  # a job may patch its subclass
            identity, size = fields["_cdata"].__get__(storage), fields["nbytes"](storage)
            yield identity, size, tensor_field(tensor, "is_cpu")


def _is_shared(tensor: object) -> bool:
    if not _has_own_pages(tensor):  # CUDA's storages all say that they are
        return False
    storage = tensor_field(tensor, "untyped_storage")()
    return bool(vars(sys.modules["torch"]._C.StorageBase)["is_shared"](storage))


def _has_memory(tensor: object) -> bool:
    """A meta tensor and a symbolic zero have storages with a size, and nothing in them."""
    if tensor_field(tensor, "is_meta") or tensor_field(tensor, "_is_zerotensor")():
        return False
    return bool(sys.modules["torch"]._C._has_storage(tensor))


def touched_bytes(value: Any) -> int | None:
    """Of an array or a tensor that is not yet all in memory, as a new replay buffer is not."""
    if base := base_of(value, types_of("numpy", "ndarray")):
        address, size = (
            base.__array_interface__.__get__(value)["data"][0],
            base.nbytes.__get__(value),
        )
    elif base_of(value, types_of("torch._C", "TensorBase")) and _has_own_pages(value):
        # `data_ptr` is for writing: it may raise, warn, or copy a lazy clone.
        address = sys.modules["torch"]._C._data_address(value)
        size = sum(each[1] for each in storages(value))
    else:
        return None
    if size > _MAX_PAGES * (page := os.sysconf("SC_PAGE_SIZE")):
        return None
    flags = ctypes.create_string_buffer(count := size // page)
    start, length = ctypes.c_void_p(address - address % page), ctypes.c_size_t(count * page)
    absent = 0 if ctypes.CDLL(None).mincore(start, length, flags) else flags.raw.count(0)
    return size - absent * page if absent else None


def _has_own_pages(tensor: object) -> bool:
    return not tensor_field(tensor, "_python_dispatch") and tensor_field(tensor, "is_cpu")


class Scale:
    """Weighs objects one after another. What they share counts for the first."""

    def __init__(self, pace: Callable[[], None], apart: Iterable[object] = ()) -> None:
        """What is `apart` counts only when it is weighed itself, whatever else refers to it."""
        self.has_graph = False
        self.opaque = ""
        """The type of a native object, which may hold memory that Python does not know of."""
        self.by_kind = Counter[str]()
        self.classes: dict[str, None] = {}
        """Of what is neither a container nor a plain value, as they were met."""
        self._pace = pace
        self._seen: set[int] = set()
        self._apart = set(map(id, apart))
        self._tensors = types_of("torch._C", "TensorBase")
        self._arrays = types_of("numpy", "ndarray")

    def weigh(self, values: Iterable[object]) -> float:
        before, pending = self.by_kind.total(), [(value, 1.0) for value in values]
        for _ in range(_OBJECTS_OF_AN_ITEM):
            if not pending:
                break
            self._pace()
            value, weight = pending.pop()
            if id(value) not in self._seen and not base_of(value, _SHARED):
                self._seen.add(id(value))
                with Skippable(value):
                    inner, factor = self._add(value, weight)
                    pending += [
                        (each, weight * factor) for each in inner if id(each) not in self._apart
                    ]
        return self.by_kind.total() - before

    def _add(self, value: Any, weight: float) -> tuple[list[object], float]:
        """Returns what it refers to, or a sample of that with the number that each stands for."""
        kind, inner, factor = "Python objects", [], 1.0
        if base_of(value, self._tensors):
            fresh = [each for each in storages(value) if each[0] not in self._seen]
            self._seen.update(each[0] for each in fresh)
            kind, size = "tensors", _TENSOR_BYTES + sum(each[1] for each in fresh)
            self.has_graph |= bool(fresh) and tensor_field(value, "requires_grad")
            if fresh and _is_shared(value):
                self.classes["shared tensor"] = None
        elif base := base_of(value, self._arrays):
            kind, size = "numpy arrays", base.__sizeof__(value)  # with its data, if it owns that
            inner = [base.base.__get__(value)]
        elif base := base_of(value, CONTAINERS):
            size, items = base.__sizeof__(value), objects.newest(value, base, _SAMPLED)
            inner = [part for pair in items for part in pair[base is not dict :]]
            factor = max(base.__len__(value) / max(len(items), 1), 1)
        elif base := base_of(value, (*BUFFERS, *_NUMBERS)):
            size = base.__sizeof__(value)
        else:
            # `object.__sizeof__` would take a pointer for the length of a frame or a generator.
            size = _BASIC_SIZE(type(value))
            is_function = type(value) is FunctionType
            inner = (
                [value.__closure__, value.__defaults__]
                if is_function
                else gc.get_referents(value)[: _SAMPLED * 4]
            )
            self.classes.update(dict.fromkeys(map(class_name, ancestors(type(value))[:-1])))
            self.opaque = self.opaque if gc.is_tracked(value) else objects.type_name(value)
        self.by_kind[kind] += round(weight * (-(-size // 16) + gc.is_tracked(value)) * 16)
        return inner, factor
