"""Walks from the job's variables to the containers and buffers that they hold, nearest first."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from profd.agent._memory import objects, sizes, variables
from profd.agent._memory.objects import BUFFERS, CACHE, CONTAINERS, base_of
from profd.agent._memory.skipping import Skippable
from profd.agent._process import stacks
from profd.agent._shared.paths import AGENT_FILES, is_own

_MAX_OBJECTS = 60_000
_MAX_DEPTH = 14
_ENTERED = {dict: 300, list: 64, tuple: 64, deque: 16}
"""A longer container is only counted."""
_MIN_BLOCK = 50
_MIN_BUFFER = 4096
_MAX_KEY = 40
_HOOKS = "_backward_hooks"
_SIMPLE = frozenset(map(id, (int, float, bool, type(None), CodeType, range)))
_MODULE_FIELDS = ("._modules", "._parameters", "._buffers")


class Place(NamedTuple):
    """Where an object was found."""

    path: str
    """From a variable on, as in `trainer.history`. It begins with its scope and a space."""
    name: str
    """From the last object of the job's own classes on, as in `self.history`."""
    owner: str
    """That class, or else the function or module of the variable."""
    depth: int = 0
    behind: str = ""
    """The type of the C object that has that name, if this is a nameless part of it."""


Visit = Callable[[Place, Any, int], None]
"""Gets a container with its length, or a buffer or tensor with its bytes."""


class Walk:
    def __init__(self, visit: Visit, pace: Callable[[], None]) -> None:
        self.parameters: dict[int, sizes.Storage] = {}
        self.is_whole = True
        self._visit, self._pace = visit, pace
        self._seen: set[int] = set()
        self._queue: deque[tuple[Place, Any]] = deque()
        self._tensors = sizes.types_of("torch._C", "TensorBase")
        self._parameter = sizes.types_of("torch.nn.parameter", "Parameter")
        self._buffers = (*BUFFERS, *sizes.types_of("numpy", "ndarray"))

    def run(self, lasting: Collection[tuple[int, CodeType]]) -> None:
        """`lasting` has the functions whose variables count, each with its thread."""
        self._add_frames(lasting, in_library=False)
        for name, module in objects.own_modules(self._pace):
            with Skippable(module):
                self._add_variables(name, objects.attributes(module))
        self._drain()
        self._add_frames(lasting, in_library=True)  # such as a Trainer's, or a loader worker's
        self._drain()

    def _add_frames(self, lasting: Collection[tuple[int, CodeType]], in_library: bool) -> None:
        for ident, code in lasting:
            file = code.co_filename
            if is_own(file) != in_library and not file.startswith(AGENT_FILES):
                found = [p for frame in stacks.frames_of(ident, code) for p in variables.of(frame)]
                self._add_variables(code.co_name, objects.named(found))

    def _add_variables(self, scope: str, found: Iterator[tuple[str, Any]]) -> None:
        for name, value in found:
            if not name.startswith("__"):
                self._add(Place(f"{scope} {name}", name, scope), value)

    def _add(self, place: Place, value: Any) -> None:
        if id(type(value)) not in _SIMPLE:
            self._pace()
            with Skippable(value):
                self._measure_or_queue(place, value)

    def _measure_or_queue(self, place: Place, value: Any) -> None:
        """A tensor is measured at once, so that it is never held."""
        if base_of(value, self._tensors):
            found = list(sizes.storages(value))
            if base_of(value, self._parameter):
                self.parameters.update((each[0], each) for each in found)
            else:
                self._visit(place, value, sum(each[1] for each in found))
            path, name = f"{place.path}.{_HOOKS}", f"{place.name}.{_HOOKS}"
            self._add(place._replace(path=path, name=name), sizes.tensor_field(value, _HOOKS))
        elif base := base_of(value, self._buffers):
            if (size := base.__sizeof__(value)) >= _MIN_BUFFER:
                self._visit(place, value, size)
        elif id(value) not in self._seen and place.depth <= _MAX_DEPTH:
            base = base_of(value, CONTAINERS)
            if len(self._seen) >= _MAX_OBJECTS:
                self.is_whole = False
            elif not base or base.__len__(value):
                self._seen.add(id(value))
                self._queue.append((place, value))

    def _drain(self) -> None:
        while self._queue:
            place, value = self._queue.popleft()
            self._pace()
            with Skippable(value):
                if base := base_of(value, CONTAINERS):
                    self._enter_container(place, value, base)
                if type(value) is CACHE:
                    self._enter_cache(place, value)
                elif base is None or type(value) is not base:
                    self._enter_object(place, value)

    def _enter_container(self, place: Place, container: Any, base: Any) -> None:
        self._visit(place, container, length := base.__len__(container))
        if length > _ENTERED.get(base, 0):
            return
        is_field = place.path.endswith(_MODULE_FIELDS)  # nn.Module shows these as attributes
        name = place.name.rpartition(".")[0] if is_field else place.name
        for key, item in objects.newest(container, base, _ENTERED[base]):
            part = f".{key}" if is_field and type(key) is str else f"[{_key_text(key)}]"
            self._add(Place(place.path + part, name + part, place.owner, place.depth + 1), item)

    def _enter_object(self, place: Place, value: Any) -> None:
        name, owner, found = place.name, place.owner, []
        if type(value) is FunctionType:
            found = _kept_by_function(value)
        elif base_of(value, (type,)):
            found = objects.class_members(value) if objects.is_own_class(value) else []
        elif not base_of(value, (ModuleType,)):
            found = list(objects.attributes(value))
            if not base_of(value, CONTAINERS):
                named = {id(inner) for _, inner in found}
                parts = [each for each in objects.hidden(value) if id(each) not in named]
                self._enter_hidden(place, value, parts)
            if objects.is_own_class(type(value)):
                name, owner = "self", objects.type_name(value)
        for field, inner in found:
            if not field.startswith("__") or field == "__wrapped__":
                self._add(
                    Place(f"{place.path}.{field}", f"{name}.{field}", owner, place.depth + 1), inner
                )

    def _enter_cache(self, place: Place, cache: Any) -> None:
        self._visit(place, cache, length := CACHE.cache_info(cache).currsize)
        if length <= _ENTERED[list]:
            parts = objects.hidden(cache)
            table = [each for each in parts if type(each) is dict][-1]  # it has just been counted
            values = [value for _, value in objects.newest(table, dict, _ENTERED[list])]
            self._enter_hidden(place, cache, [*(p for p in parts if p is not table), *values])

    def _enter_hidden(self, place: Place, value: Any, parts: list[Any]) -> None:
        """The parts of a C object, such as a generator's variables, go by that object's name."""
        place = place._replace(behind=place.behind or objects.type_name(value))
        if _next_block(value, parts) is not None:
            self._count_blocks(place, value, parts)
            return
        counts = Counter[str]()
        for part in parts[: _ENTERED[dict]]:
            if not (type(part) is dict and "__builtins__" in part):  # a module's globals
                counts[kind := objects.type_name(part)] += 1
                path = f"{place.path}<{kind} {counts[kind]}>"
                self._add(place._replace(path=path, depth=place.depth + 1), part)

    def _count_blocks(self, place: Place, block: Any, parts: list[Any]) -> None:
        """A linked list of blocks of items, as `itertools.tee` has, counts as one container."""
        length, newest = 0, parts
        for _ in range(_MAX_OBJECTS):
            if (block := _next_block(block, parts)) is None:
                break
            self._pace()
            newest, parts = parts[:-1], objects.hidden(block)
            length += len(newest) - 1  # one is the iterator that they all come from
        self._visit(place, newest, length + len(parts) - 1)


def _next_block(block: Any, parts: list[Any]) -> Any:
    is_linked = len(parts) >= _MIN_BLOCK and type(parts[-1]) is type(block)
    return parts[-1] if is_linked else None


def _key_text(key: object) -> str:
    if type(key) is str:
        return repr(key[:_MAX_KEY])[:_MAX_KEY]
    return repr(key) if type(key) is int and key.bit_length() <= 128 else f"<{id(key):x}>"


def _kept_by_function(function: FunctionType) -> list[tuple[str, Any]]:
    """Its attributes, its closure and its default arguments."""
    code, found = function.__code__, list(objects.attributes(function))
    if not is_own(code.co_filename):
        return [pair for pair in found if pair[0] == "__wrapped__"]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:
            continue
    arguments = reversed(code.co_varnames[: code.co_argcount])
    defaults = function.__defaults__
    values = [] if defaults is None else list(tuple.__iter__(defaults))
    return [*found, *zip(arguments, reversed(values), strict=False)]
