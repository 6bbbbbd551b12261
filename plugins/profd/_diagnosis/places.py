"""Chooses the line that a stack belongs to, for findings, incidents, goodput and hangs alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile

from profd._diagnosis import libraries
from profd._diagnosis.frames import Frame, Stack, printable
from profd._diagnosis.libraries import matches, shows
from profd._diagnosis.weights import heaviest
from profd.agent._process.event_loops import callback_start, is_interactive
from profd.agent._shared import paths

Function = tuple[str, str]
"""Its name and its file."""

UNKNOWN_LINE = -1
"""The line of a frame of which only the function is known."""

_COMPREHENSION = re.compile(r"(\.<locals>\.)?<(genexpr|listcomp|dictcomp|setcomp)>.*")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)_at_[0-9]+")
_GO_BETWEEN = re.compile(r"<|(^|\.)(_|on_)\w*$")
"""A library's private functions, hooks and wrappers mostly pass a call on, and say little."""
_SPAWNED_BY = Frame("<module>", paths.NO_FILE, 1)
_TRUNK_SHARE = 0.9


@lru_cache(maxsize=4096)
def is_own(frame: Frame) -> bool:
    """A scope's name stands in for a frame where a trace has no stacks, and has no file."""
    return not (frame.in_library or frame.file == paths.NO_FILE)


def package_of(frame: Frame) -> str:
    return paths.package_of(frame.file)


def in_package(frame: Frame) -> bool:
    """Whether it is of an installed package that may hold a job, its loop or its model."""
    return package_of(frame) not in ("", "torch")


def has_file(stack: Stack, pattern: re.Pattern[str]) -> bool:
    return any(_matches(pattern, frame.file) for frame in stack)


@lru_cache(maxsize=8192)
def _matches(pattern: re.Pattern[str], file: str) -> bool:
    return pattern.search(file) is not None


def is_module_call(frame: Frame) -> bool:
    return matches(frame, libraries.MODULE_CALL)


def calls_module(stack: Stack) -> bool:
    return shows(stack, libraries.MODULE_CALL)


def above_modules(stack: Stack) -> Stack:
    """The frames before the first call of a module."""
    return libraries.above(stack, libraries.MODULE_CALL)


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
    return not stack or matches(stack[-1], libraries.WAITS_FOR_THREAD)


@lru_cache(maxsize=4096)
def is_idle(stack: Stack) -> bool:
    """Whether a thread is waiting to be given work, as in a pool or a server's loop."""
    if shows(stack[-1:], libraries.SELECTOR):
        return shows(stack[-2:], libraries.SERVER)
    if callback_start(stack) == len(stack):  # a loop in C waits with no frame of its own
        return not matches(stack[-1], libraries.DISPATCHER)
    # A connection may stay open between its requests.
    waits = is_waiting(stack) or matches(stack[-1], libraries.SOCKET)
    return waits and not any(is_own(frame) or package_of(frame) for frame in stack)


def runs_callback(stack: Stack) -> bool:
    """Whether an event loop is running the job's code. A notebook's cell blocks it by design."""
    callback = () if (start := callback_start(stack)) is None else stack[start:]
    return any(map(is_own, callback)) and not is_interactive(callback)


def function_of(frame: Frame) -> Function:
    return frame.function, frame.file


def heaviest_line(lines: Sequence[tuple[Frame, float]]) -> Frame | None:
    """The heaviest line of the heaviest function."""
    known = [pair for pair in lines if pair[0].line != UNKNOWN_LINE]
    named = {function_of(line) for line, _ in known}
    function = heaviest((function_of(f), time) for f, time in lines if function_of(f) in named)
    return heaviest(pair for pair in known if function_of(pair[0]) == function)


def most_telling(frames: Sequence[Frame]) -> Frame:
    """Of a stack's frames that usual steps do not run, the one to name for a slow step.

    That is the innermost of the job's own, or else the outermost public one of its framework's.
    """
    own = (frame for frame in reversed(frames) if is_own(frame))
    public = (frame for frame in frames if not _GO_BETWEEN.search(frame.function))
    return next(own, None) or next(public, frames[-1])


def own_frames(stack: Stack) -> list[int]:
    """The indices of the job's frames. Under `python -c` they look like generated code."""
    own = [at for at, frame in enumerate(stack) if is_own(frame)]
    return own or [
        at for at, each in enumerate(stack) if each.file == paths.NO_FILE and each != _SPAWNED_BY
    ]


def outside_model(stack: Stack) -> Stack:
    """The stack without a library's model, so that its line is the job's or the framework's."""
    first = max(own_frames(stack), default=-1) + 1
    return stack[: first + len(above_modules(stack[first:]))] or stack


def site(stack: Stack) -> Frame | None:
    """The innermost frame of the job's own code, or else the innermost of all."""
    return tidy([stack[at] for at in own_frames(stack)] or stack)[-1] if stack else None


class Places:
    """A stack belongs to the innermost line of the job's own code, or of a library's model.

    If the job's line only starts a framework's loop, as `trainer.train()` does, what lies outside
    the model belongs to the framework's innermost function. Any call of a package that nearly all
    of `stacks` are in counts as that. With none to go by, frameworks are known by name.
    """

    def __init__(self, stacks: Sequence[Stack] = ()) -> None:
        calls: Counter[tuple[Frame, Frame]] = Counter()
        for stack, count in Counter(stacks).items():
            for caller, callee in set(pairwise(stack)):
                calls[caller, callee._replace(line=0)] += count
        self._entries = {
            caller: package_of(callee)
            for (caller, callee), count in calls.items()
            if count >= _TRUNK_SHARE * len(stacks) and in_package(callee)
        }
        self._by_name = not stacks
        self._known: dict[Stack, tuple[Stack, int]] = {}

    def chain(self, stack: Stack) -> Stack:
        """The frames that could be named, outermost first."""
        return self._read(stack)[0]

    def line(self, stack: Stack) -> Frame | None:
        return next((f for f in reversed(self.chain(stack)) if f.line != UNKNOWN_LINE), None)

    def own_line(self, stack: Stack) -> Frame | None:
        known = (frame for frame in reversed(self.chain(stack)) if frame.line != UNKNOWN_LINE)
        return next(filter(is_own, known), None)

    def above_model(self, stack: Stack, training: Container[Function]) -> Stack:
        """The stack down to where a function that does not train calls a module."""
        outside = False
        for at in range(len(stack)):
            if outside and is_module_call(stack[at]):
                return stack[:at]
            line = self.line(stack[: at + 1])
            outside = outside or bool(line and function_of(line) not in training)
        return stack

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
            chosen = own_frames(stack)
            first = chosen[-1] + 1 if chosen else 0
            packages = (package_of(frame) for frame in stack if in_package(frame))
            framework = self._entries.get(stack[chosen[-1]]) if chosen else next(packages, "")
            model = first + len(above_modules(stack[first:]))
            # A function that a framework calls back is no longer what started its loop.
            if framework or (self._by_name and not shows(stack[:first], libraries.FRAMEWORK)):
                chosen += [at for at in range(first, model) if _is_of(stack[at], framework)]
            files = {f.file for f in stack[model:] if in_package(f) and "forward" in f.function}
            chosen += [at for at in range(model, len(stack)) if stack[at].file in files]
            chosen = chosen or [len(stack) - 1][: len(stack)]
            known = tidy([stack[at] for at in chosen]), max(chosen, default=-1) + 1
            self._known[stack] = known
        return known


def _is_of(frame: Frame, framework: str | None) -> bool:
    """One framework may build on another, as trl does on transformers."""
    return bool(framework and package_of(frame) == framework) or matches(frame, libraries.FRAMEWORK)


def tidy(frames: Sequence[Frame]) -> Stack:
    """A comprehension, and what torch.compile runs after a graph break, get their owner's name."""
    found: list[Frame] = []
    for frame in frames:
        name = _RESUMED.sub(r"\1", _COMPREHENSION.sub("", frame.function))
        name = name or (found[-1].function if found else "<module>")
        found.append(Frame(printable(name), printable(frame.file), frame.line))
    return tuple(found)
