"""Chooses the line that a stack belongs to, and reads what its other frames say."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile

from profd.trace._analysis.slices import Stack, heaviest
from profd.trace._model import Frame, printable

UNKNOWN_LINE = -1
"""The line of a frame of which only the function is known."""

_COMPREHENSION = re.compile(r"(\.<locals>\.)?<(genexpr|listcomp|dictcomp|setcomp)>.*")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)_at_[0-9]+")
_GENERATED = re.compile(r"^<(eval_with_key|string)|torchinductor_|(^|/)c[a-z2-7]{51}\.py$")
_INSTALLED = re.compile(r"-packages/([^/]+)")
_WAITING_FILES = re.compile(r"/(threading|queue|selectors|futures/(_base|thread))\.py$")
_LISTENERS = re.compile(r"/(asyncio/|socketserver\.py$)")
_SOCKETS = re.compile(r"/(socket|ssl)\.py$")
_LOOP_RUNNERS = re.compile(r"/(asyncio/(events|runners)|uvloop/__init__)\.py$")
_TRUNK_SHARE = 0.9


@lru_cache(maxsize=4096)
def is_own(frame: Frame) -> bool:
    """A scope's name stands in for a frame where a trace has no stacks, and has no file."""
    return not (frame.in_library or _GENERATED.search(frame.file))


def package_of(frame: Frame) -> str:
    """Empty for the standard library, and for the job's own code."""
    found = _INSTALLED.search(frame.file)
    return found[1] if found else ""


def has_file(stack: Stack, pattern: re.Pattern[str]) -> bool:
    return any(_matches(pattern, frame.file) for frame in stack)


@lru_cache(maxsize=8192)
def _matches(pattern: re.Pattern[str], file: str) -> bool:
    return pattern.search(file) is not None


def is_module_call(frame: Frame) -> bool:
    """A module's other methods, such as `to` and `state_dict`, run no layer."""
    return frame.function.endswith("_call_impl") and frame.file.endswith("/nn/modules/module.py")


def calls_module(stack: Stack) -> bool:
    return any(map(is_module_call, stack))


def above_modules(stack: Stack) -> Stack:
    """The frames before the first call of a module."""
    return tuple(takewhile(lambda frame: not is_module_call(frame), stack))


def before(stack: Stack, pattern: re.Pattern[str]) -> Stack:
    """The frames before the first one in a file that has this pattern."""
    return tuple(takewhile(lambda frame: not _matches(pattern, frame.file), stack))


@lru_cache(maxsize=4096)
def is_importing(stack: Stack) -> bool:
    """Whether the job's innermost line runs a library's top level."""
    inner = list(takewhile(lambda frame: not is_own(frame), reversed(stack)))
    return len(inner) < len(stack) and any(frame.function == "<module>" for frame in inner)


def is_waiting(stack: Stack) -> bool:
    """Whether the innermost frame is one of Python's own ways to wait for another thread."""
    return not stack or (stack[-1].in_library and has_file(stack[-1:], _WAITING_FILES))


def is_idle(stack: Stack) -> bool:
    """Whether a thread is waiting to be given work, as in a pool or a server's loop."""
    if stack and stack[-1].file.endswith("/selectors.py"):
        return has_file(stack[-2:], _LISTENERS)
    if stack and stack[-1].function.endswith("run") and has_file(stack[-1:], _LOOP_RUNNERS):
        return not stack[-1].file.endswith("events.py")  # a loop in C adds no frame of its own
    waits = is_waiting(stack) or has_file(stack[-1:], _SOCKETS)  # on a connection that stays open
    return waits and not any(is_own(frame) or package_of(frame) for frame in stack)


def runs_callback(stack: Stack) -> bool:
    """Whether an event loop is running the job's code. A notebook's cell blocks it by design."""
    loops = [at for at in range(len(stack)) if has_file(stack[at : at + 1], _LOOP_RUNNERS)]
    own = [frame for frame in stack[loops[-1] :] if is_own(frame)] if loops else []
    return bool(own) and own[0].function != "<module>"


def function_of(frame: Frame) -> tuple[str, str]:
    return frame.function, frame.file


def heaviest_line(lines: Sequence[tuple[Frame, float]]) -> Frame | None:
    """The heaviest line of the heaviest function."""
    known = [pair for pair in lines if pair[0].line != UNKNOWN_LINE]
    named = {function_of(line) for line, _ in known}
    function = heaviest((function_of(f), time) for f, time in lines if function_of(f) in named)
    return heaviest(pair for pair in known if function_of(pair[0]) == function)


class Places:
    """A stack belongs to the innermost line of the job's own code, or of a library's model.

    If the job's line only starts a framework's loop, as `trainer.train()` does, what lies outside
    the model belongs to the framework's innermost function.
    """

    def __init__(self, stacks: Sequence[Stack] = ()) -> None:
        calls: Counter[tuple[Frame, Frame]] = Counter()
        for stack, count in Counter(stacks).items():
            for caller, callee in set(pairwise(stack)):
                calls[caller, callee._replace(line=0)] += count
        self._entries = {
            caller: package_of(callee)
            for (caller, callee), count in calls.items()
            if count >= _TRUNK_SHARE * len(stacks) and _in_package(callee)
        }
        self._known: dict[Stack, tuple[Stack, int]] = {}

    def chain(self, stack: Stack) -> Stack:
        """The frames that could be named, outermost first."""
        return self._read(stack)[0]

    def line(self, stack: Stack) -> Frame | None:
        return next((f for f in reversed(self.chain(stack)) if f.line != UNKNOWN_LINE), None)

    def own_line(self, stack: Stack) -> Frame | None:
        known = (frame for frame in reversed(self.chain(stack)) if frame.line != UNKNOWN_LINE)
        return next(filter(is_own, known), None)

    def below(self, stack: Stack) -> Stack:
        """The library frames that the stack's line has called."""
        return stack[self._read(stack)[1] :]

    def heaviest(self, stacks: Iterable[tuple[Stack, float]]) -> Frame | None:
        pairs = [(stack, time) for stack, time in stacks if stack]
        return heaviest_line([(self.chain(stack)[-1], time) for stack, time in pairs]) or (
            heaviest_line([(line, time) for stack, time in pairs if (line := self.line(stack))])
        )

    def _read(self, stack: Stack) -> tuple[Stack, int]:
        if (known := self._known.get(stack)) is None:
            chosen = [at for at, frame in enumerate(stack) if is_own(frame)]
            first = chosen[-1] + 1 if chosen else 0
            packages = (package_of(frame) for frame in stack if _in_package(frame))
            framework = self._entries.get(stack[chosen[-1]]) if chosen else next(packages, "")
            model = first + len(above_modules(stack[first:]))
            if framework:
                chosen += [at for at in range(first, model) if package_of(stack[at]) == framework]
            files = {f.file for f in stack[model:] if _in_package(f) and "forward" in f.function}
            chosen += [at for at in range(model, len(stack)) if stack[at].file in files]
            chosen = chosen or [len(stack) - 1][: len(stack)]
            known = _tidy([stack[at] for at in chosen]), max(chosen, default=-1) + 1
            self._known[stack] = known
        return known


def _in_package(frame: Frame) -> bool:
    return package_of(frame) not in ("", "torch")


def _tidy(frames: list[Frame]) -> Stack:
    """A comprehension, and what torch.compile runs after a graph break, get their owner's name."""
    found: list[Frame] = []
    for frame in frames:
        name = _RESUMED.sub(r"\1", _COMPREHENSION.sub("", frame.function))
        name = name or (found[-1].function if found else "<module>")
        found.append(Frame(printable(name), printable(frame.file), frame.line))
    return tuple(found)
