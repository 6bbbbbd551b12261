"""Observes the calls of a torch function, with no frame of ours between the job's frames.

A wrapper would show in the job's tracebacks. It would also shift the place that a warning names,
and Python shows a warning once for each place. So the function is compiled again from its source,
with our calls around its body, and with its own file, lines and columns. Those calls have returned
before the job's code runs.
"""

from __future__ import annotations

import ast  # torch has imported these two
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from itertools import count
from time import time_ns
from types import CodeType, FunctionType
from typing import Any
from weakref import getweakrefcount

from torch.compiler import is_dynamo_compiling

from profd.agent._process import guard
from profd.agent._process.patches import Patches
from profd.agent._process.stacks import function_name

Before = Callable[..., "Callable[[bool], object] | None"]
"""Takes the call's first arguments. What it returns runs after the call: did that succeed?"""
Timer = Callable[[Any, int], object]
"""Takes the call's first argument, and the `time_ns` at which an expression in the call began."""

_numbers = count()


class Probe:
    """The one owner of a function's code. Make one for each function, on one thread."""

    def __init__(
        self, function: Any, before: Before, arguments: int = 1, timers: Mapping[str, Timer] = {}
    ) -> None:
        """`before` gets that many `arguments`. `timers` go by how an expression's source begins."""
        self._function = function = inspect.unwrap(function)
        self._plain = getattr(function, "__code__", None)
        self._probed = _try_rewrite(function, before, arguments, timers) or self._plain
        self.works = self._probed is not self._plain
        """False if the function's source is missing, or has changed since it was imported."""

    @property
    def guarded(self) -> bool:
        """Whether compiled code would recompile if the probe went in: its guards hold weakrefs."""
        return getweakrefcount(self._plain) > 0

    def switch(self, wanted: Callable[[], bool]) -> None:
        """Put the probe in or take it out. Threads may race here: the last one asks again."""
        while self.works:
            now = self._function.__code__
            code = self._probed if wanted() else self._plain
            if now is code or not (now is self._plain or now is self._probed):
                return
            self._function.__code__ = code


def probe_for_good(owner: Any, name: str, before: Before, arguments: int) -> None:
    """For calls that steps are counted by. Without the source, a wrapper is the lesser harm."""
    probe = Probe(getattr(owner, name), before, arguments)
    if probe.works:
        probe.switch(lambda: True)
        return
    enter: Any = _entry(before)

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                with enter(*args[:arguments]):
                    return original(*args, **kwargs)
            except BaseException as error:
                guard.drop_own_frame(error)
                raise

        return wrapper

    Patches().wrap(owner, name, wrap)


def probe_decorated(decorator: Any, candidates: Iterable[object], before: Before) -> None:
    """For good, in each candidate that has this decorator. `before` gets the function below it."""
    functions = [each for each in candidates if type(each) is FunctionType]
    wrappers = [code for code in decorator.__code__.co_consts if isinstance(code, CodeType)]
    found = [each for each in functions if any(each.__code__ is code for code in wrappers[:1])]
    if found and (probed := _try_rewrite(found[0], before, 1, {})):
        for function in found:
            function.__code__ = probed


def _try_rewrite(
    function: Any, before: Before, arguments: int, timers: Mapping[str, Timer]
) -> CodeType | None:
    try:
        return _rewrite(function, before, arguments, timers)
    except Exception as error:
        if guard.raised_by_signal_handler(error):
            raise
        return None


def _rewrite(
    function: Any, before: Before, arguments: int, timers: Mapping[str, Timer]
) -> CodeType:
    plain = function.__code__
    tree = _parse(function)
    if _outline(_compile(tree, plain)) != _outline(plain):
        raise ValueError("the source has changed")
    names = (_enclosed(plain) or plain.co_varnames)[:arguments]
    prefix = f"_profd_{next(_numbers)}"
    # The names stay for good, since a call may still be running when the probe is taken out.
    hooks: dict[str, object] = {prefix: _entry(before), f"{prefix}_now": _now}

    class TimeExpressions(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            text = (
                ast.unparse(node) if timers and isinstance(node, (ast.Call, ast.Subscript)) else ""
            )
            for number, (start, timer) in enumerate(timers.items()):
                if text.startswith(start):
                    hooks[f"{prefix}_{number}"] = _timing(timer)
                    call = _placed(f"{prefix}_{number}({names[0]}, {prefix}_now())", node).value
                    call.args.append(node)
                    return call  # type: ignore[no-any-return]
            return self.generic_visit(node)

    definition = TimeExpressions().visit(tree.body[0].body[0])
    assert isinstance(definition, ast.FunctionDef)
    block = _placed(f"with {prefix}({', '.join(names)}): pass", definition.body[0])
    block.body, definition.body = definition.body, [block]
    probed = _compile(tree, plain)
    function.__globals__.update(hooks)
    guard.uncompiled_code(probed)
    return probed


def _enclosed(code: CodeType) -> tuple[str, ...]:
    """The variables that a decorator's wrapper takes from the decorator."""
    return code.co_freevars if code.co_flags & inspect.CO_NESTED else ()


def _parse(function: Any) -> Any:
    """The function's definition at its own line, in a class or a function of the right name."""
    module, first = function.__globals__, function.__code__.co_firstlineno
    # Not through linecache, which would keep the file and change what later tracebacks show.
    lines = module["__loader__"].get_source(module["__name__"]).split("\n")
    block = "".join(inspect.getblock([line + "\n" for line in lines[first - 1 :]]))
    if enclosed := ", ".join(_enclosed(function.__code__)):
        decorator = function_name(function.__code__).rpartition(".<locals>")[0] or "_"
        return ast.parse("\n" * (first - 2) + f"def {decorator}({enclosed}):\n{block}")
    owner = function.__qualname__.rpartition(".")[0]
    if owner:
        return ast.parse("\n" * (first - 2) + f"class {owner}:\n{block}")
    tree = ast.parse("\n" * (first - 1) + block)
    outer = _placed("if True: pass", tree.body[0])
    outer.body, tree.body = tree.body, [outer]
    return tree


def _placed(source: str, at: ast.AST) -> Any:
    """A new statement, which claims the position of another node."""
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


def _compile(tree: Any, plain: CodeType) -> CodeType:
    flags = plain.co_flags & annotations.compiler_flag
    code: CodeType = compile(tree, plain.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != plain.co_name:
        code = [inner for inner in code.co_consts if isinstance(inner, CodeType)][-1]
    return code


def _outline(code: CodeType) -> object:
    """What two compilations of one source share. Their bytecode depends on the file's imports."""
    constants = [_outline(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    lines = {line for _, _, line in code.co_lines()}
    return code.co_names, code.co_varnames, code.co_freevars, constants, lines


class _Call:
    """The context manager around one call of a probed function."""

    __slots__ = ("after",)
    after: Callable[[bool], object] | None
    __enter__ = "".format  # written in C, and does nothing

    @guard.uncompiled
    def __exit__(self, error: object, *_: object) -> None:
        if self.after is not None:
            _run_after(self.after, error is None)


@guard.shield
def _run_after(after: Callable[[bool], object], succeeded: bool) -> None:
    after(succeeded)


def _entry(before: Before) -> Callable[..., object]:
    shielded = guard.shield(before)

    @guard.uncompiled
    def enter(*arguments: Any) -> object:
        if is_dynamo_compiling():
            return nullcontext()
        call = _Call()
        call.after = shielded(*arguments)
        return call

    return enter


@guard.uncompiled
def _now() -> int:
    return 0 if is_dynamo_compiling() else time_ns()


def _timing(timer: Timer) -> Callable[[Any, int, Any], Any]:
    shielded = guard.shield(timer)

    @guard.uncompiled
    def timed(first: Any, start: int, value: Any) -> Any:
        if start:
            shielded(first, start)
        return value

    return timed
