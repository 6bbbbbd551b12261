"""Chooses the line that a stack belongs to, and reads what its other frames say."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from profd.trace._model import Frame, printable

Stack = tuple[Frame, ...]

_COMPREHENSION = re.compile(r"(\.<locals>\.)?<(genexpr|listcomp|dictcomp|setcomp)>.*")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)_at_[0-9]+")
_GENERATED = re.compile(r"<(eval_with_key|string)|.*/torchinductor_")
_INSTALLED = re.compile(r"-packages/([^/]+)")
_WAITING_FILES = re.compile(r"/(threading|queue|selectors|futures/(_base|thread))\.py$")
_LISTENERS = re.compile(r"/(asyncio/|socketserver\.py$)")
_SOCKETS = re.compile(r"/(socket|ssl)\.py$")
_TRUNK_SHARE = 0.9


@lru_cache(maxsize=4096)
def is_own(frame: Frame) -> bool:
    return not (frame.in_library or _GENERATED.match(frame.file))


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


def is_waiting(stack: Stack) -> bool:
    """Whether the innermost frame is one of Python's own ways to wait for another thread."""
    return not stack or (stack[-1].in_library and has_file(stack[-1:], _WAITING_FILES))


def is_idle(stack: Stack) -> bool:
    """Whether a thread is waiting to be given work, as in a pool or a server's loop."""
    if stack and stack[-1].file.endswith("/selectors.py"):
        return has_file(stack[-2:], _LISTENERS)
    waits = is_waiting(stack) or has_file(stack[-1:], _SOCKETS)  # on a connection that stays open
    return waits and not any(is_own(frame) or package_of(frame) for frame in stack)


def function_of(frame: Frame) -> tuple[str, str]:
    return frame.function, frame.file


class Places:
    """A stack belongs to the innermost line of the job's own code.

    If that line only starts a framework's loop, as `trainer.train()` does, it belongs to the
    framework's innermost function before the model.
    """

    def __init__(self, stacks: Sequence[Stack] = ()) -> None:
        calls = Counter(pair for stack in stacks for pair in set(pairwise(stack)))
        self._entries = {
            caller: package_of(callee)
            for (caller, callee), count in _by_callee(calls).items()
            if count >= _TRUNK_SHARE * len(stacks) and package_of(callee) not in ("", "torch")
        }
        self._known: dict[Stack, tuple[tuple[Frame, ...], int]] = {}

    def chain(self, stack: Stack) -> tuple[Frame, ...]:
        """The frames that could be named, outermost first. The last is the stack's line."""
        return self._read(stack)[0]

    def line(self, stack: Stack) -> Frame | None:
        return next(reversed(self.chain(stack)), None)

    def below(self, stack: Stack) -> Stack:
        """The library frames that the stack's line has called."""
        return stack[self._read(stack)[1] :]

    def _read(self, stack: Stack) -> tuple[tuple[Frame, ...], int]:
        if stack not in self._known:
            chosen = [at for at, frame in enumerate(stack) if is_own(frame)]
            framework = self._entries.get(stack[chosen[-1]]) if chosen else _first_package(stack)
            for at in range(chosen[-1] + 1 if chosen else 0, len(stack)) if framework else ():
                if is_module_call(stack[at]):
                    break
                if package_of(stack[at]) == framework:
                    chosen.append(at)
            chosen = chosen or [len(stack) - 1][: len(stack)]
            self._known[stack] = _tidy([stack[at] for at in chosen]), max(chosen, default=-1) + 1
        return self._known[stack]


def _by_callee(calls: Counter[tuple[Frame, Frame]]) -> Counter[tuple[Frame, Frame]]:
    merged: Counter[tuple[Frame, Frame]] = Counter()
    for (caller, callee), count in calls.items():
        merged[caller, callee._replace(line=0)] += count
    return merged


def _first_package(stack: Stack) -> str:
    return next((name for name in map(package_of, stack) if name not in ("", "torch")), "")


def _tidy(frames: list[Frame]) -> tuple[Frame, ...]:
    """A comprehension, and what torch.compile runs after a graph break, get their owner's name."""
    found: list[Frame] = []
    for frame in frames:
        name = _RESUMED.sub(r"\1", _COMPREHENSION.sub("", frame.function))
        name = name or (found[-1].function if found else "<module>")
        found.append(Frame(printable(name), printable(frame.file), frame.line))
    return tuple(found)
