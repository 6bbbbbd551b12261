"""Finds the line that adds to a holder, in the bytecode of the job's own functions."""

import dis
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from profd.agent._memory import objects
from profd.agent._memory.objects import CACHE, base_of
from profd.agent._memory.skipping import Skippable
from profd.agent._process.identity import worker_id
from profd.agent._process.stacks import function_name
from profd.agent._shared.paths import describe, is_own

_ADDS = r"append|extend|add|insert|setdefault|update|put|push|heappush|write|register_"
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_DATASETS = ("__getitem__", "__iter__")
_WITH = ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
_MAX_CODE_BYTES = 40_000


class _Use(NamedTuple):
    """One line that reads a name."""

    where: str
    is_in_owner: bool
    is_setup: bool
    adds: bool
    carries: bool
    """It assigns the name from its own value, and nothing in the same loop starts it anew."""
    carries_item: bool
    """It assigns an item of it from an item of it."""
    is_managed: bool
    """It begins a `with`."""


class Lines:
    def __init__(self, running: Iterable[CodeType], pace: Callable[[], None]) -> None:
        self._pace = pace
        self._owners: dict[int, tuple[CodeType, set[str]]] = {}
        """Each piece of code, with the modules, classes and functions that it is a part of.

        It is by id, since hashing code hashes its constants, which may be any objects.
        """
        for code in (running := list(running)):
            self._add_code(code, {"__main__"} if code.co_name == "<module>" else set())
        for name, module in objects.own_modules(pace):
            for _, value in objects.attributes(module):
                with Skippable(value):
                    self._add(value, {name})
        if worker_id() is not None:  # it mostly waits, so its dataset is seldom seen to run
            running += [code for code, _ in self._owners.values() if code.co_name in _DATASETS]
        ran = (code for code in running if is_own(code.co_filename) and code.co_name != "<module>")
        self._near = {name for code in ran for name in (code.co_name, *code.co_names)}
        """The functions that were seen to run, and the names that those use."""

    def adding_to(self, holder: str, owner: str) -> str:
        """A library's object is added to by any call, so its only use will do."""
        names = re.findall(r"(?:^|\.)(\w+)", re.sub(r"\[[^]]*\]", "", holder))
        if names and names[-1].endswith("_hooks"):  # torch's, which only these functions add to
            register = f"register{names[-1][:-1]}"
            names += ["register_hook", register] if "backward" in names[-1] else [register]
        uses = [self._uses(name, owner) for name in reversed(names) if name != "self"]
        for found in uses:
            is_itself = found is uses[0]
            if adding := [use for use in found if use.adds or (use.carries and is_itself)]:
                return max(adding, key=lambda use: (use.is_in_owner, not use.is_setup)).where
        running = [[use for use in found if not use.is_setup] for found in uses]
        running += [[use for use in found if use.is_in_owner] for found in running]
        lines = ({use.where.partition(" ")[2]: use.where for use in found} for found in running)
        return next((where for found in lines if len(found) == 1 for where in found.values()), "")

    def carrying(self, holder: str, owner: str) -> str:
        name = re.sub(r"\[[^]]*\]", "", holder).rpartition(".")[2]
        uses = self._uses(name, owner)
        if holder.endswith("]"):
            return next((use.where for use in uses if use.carries_item), "")
        return next((use.where for use in uses if use.carries and use.is_in_owner), "")

    def reading(self, holder: str, owner: str) -> str:
        """Where a loader worker is likeliest to use it."""
        found = [use for use in self._uses(holder.rpartition(".")[2], owner) if not use.is_setup]
        best = max(found, key=lambda u: (u.is_in_owner, "__getitem__" in u.where), default=None)
        return best.where if best else ""

    def using(self, name: str) -> list[tuple[bool, str]]:
        """The lines outside a `with` that use it, and whether each is near code that ran."""
        found = (use.where for use in self._uses(name, "") if not (use.is_managed or use.is_setup))
        return [(each.partition(" ")[0].rpartition(".")[2] in self._near, each) for each in found]

    def _add(self, value: Any, owners: set[str], depth: int = 3) -> None:
        if type(value) is FunctionType:
            self._add_code(value.__code__, owners)
        if not depth:
            return
        if type(value) is FunctionType or type(value) is CACHE:
            self._add(objects.namespace(value).get("__wrapped__"), owners, depth - 1)
        elif type(value) is staticmethod or type(value) is classmethod:
            self._add(value.__func__, owners, depth - 1)
        elif base_of(value, (type,)):
            name = objects.class_name(value)
            for kind in filter(objects.is_own_class, objects.ancestors(value)):
                for _, member in objects.class_members(kind):
                    self._add(member, {*owners, name}, depth - 1)

    def _add_code(self, code: CodeType, owners: set[str]) -> None:
        if not is_own(code.co_filename):
            return
        self._pace()
        owners = {*owners, code.co_name}
        self._owners.setdefault(id(code), (code, set()))[1].update(owners)
        for inner in code.co_consts:
            if type(inner) is CodeType:
                self._add_code(inner, owners)

    def _uses(self, name: str, owner: str) -> list[_Use]:
        found: list[_Use] = []
        for code, owners in self._owners.values():
            known = (code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars)
            if any(name in names for names in known) and len(code.co_code) < _MAX_CODE_BYTES:
                with Skippable(code):
                    found += self._uses_in(code, name, owner in owners)
        return found

    def _uses_in(self, code: CodeType, name: str, is_in_owner: bool) -> Iterator[_Use]:
        lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
        loads: dict[int, int] = {}
        stores: dict[int, int] = {}
        adding, assigning, rereading, managed, loops = set(), set(), set(), set(), []
        # `dis` would call each constant's `__repr__`.
        for each in dis.get_instructions(code.replace(co_consts=(None,) * len(code.co_consts))):
            self._pace()
            line = lines.get(each.offset) or 0
            if each.opcode in (*dis.hasjrel, *dis.hasjabs) and each.argval < each.offset:
                loops.append(range(each.argval, each.offset))
            for verb, used in _names_in(each):
                if used == name:
                    if verb == "LOAD" and line in loads:
                        rereading.add(line)
                    (loads if verb == "LOAD" else stores).setdefault(line, each.offset)
            if each.opname == "STORE_SUBSCR":
                assigning.add(line)
            elif each.opname in _WITH:
                managed.add(line)
            elif each.opname in _ATTRIBUTES and re.match(_ADDS, each.argval):
                adding.add(line)
            elif each.opname.startswith("INPLACE_") or (
                each.opname == "BINARY_OP" and "=" in each.argrepr
            ):
                rereading.add(line)
        for line, offset in loads.items():
            loop = min((each for each in loops if offset in each), key=len, default=None)
            resets = (at for other, at in stores.items() if other not in loads)
            carries = line in stores and not any(at in (loop or range(offset)) for at in resets)
            is_setup = code.co_name == "__init__" or (code.co_name == "<module>" and not loop)
            where = describe(((function_name(code), code.co_filename, line),))
            yield _Use(
                where,
                is_in_owner,
                is_setup,
                line in adding or line in assigning,
                carries,
                line in assigning & rereading,
                line in managed,
            )


def _names_in(instruction: dis.Instruction) -> Iterable[tuple[str, object]]:
    """From Python 3.13 on, one instruction may load or store two variables."""
    if "CONST" in instruction.opname:
        return ()
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return zip(re.findall("LOAD|STORE", instruction.opname), names, strict=False)
