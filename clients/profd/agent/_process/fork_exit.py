"""Hooks fork, spawn and exit. No other module does."""

from __future__ import annotations

import atexit
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, repeat
from typing import Any

from profd.agent._process import guard, import_hooks, stacks, threads
from profd.agent._shared.paths import AGENT_FILES, BOOT_FOLDER

_BOOT = os.path.join(BOOT_FOLDER, "sitecustomize.py")
_FORK_WRAPPERS = 4

raising: Callable[[BaseException], Callable[[], object]] | None = None
"""`main_thread.raising`, once the job has loaded ctypes."""
_forks_under_way: list[None] = []
"""An item for each fork that Python is making. Only C changes it, so no signal handler can."""
_held: dict[str, Callable[[], object]] = {}
"""Raises again what a signal handler has raised in our hook of this fork."""


def install(
    *,
    after_fork: Callable[[], None],
    connect: Callable[[], None],
    on_exit: Sequence[Callable[[], None]],
    child_options: Callable[[], dict[str, Any]],
) -> None:
    """Register the hooks.

    Args:
        after_fork: Runs in a new child, and again if it was interrupted. It starts no thread.
        connect: Runs after that, in a child that is to have an agent.
        on_exit: These run in turn at a normal exit. A signal handler may cut any of them short.
        child_options: The options for the agent of a spawned child.
    """

    def leave_parent() -> None:
        try:
            guard.pid = os.getpid()
            threads.forget_own()
            stacks.in_forked_child()
            after_fork()
        except BaseException as error:
            if not isinstance(error, Exception) or guard.raised_by_signal_handler(error):
                guard.pid = 0  # so the next call into the agent does the rest
            raise

    def after_fork_in_c() -> None:
        """Python has not been told of this fork, so a new thread might find its locks held."""
        if not _forks_under_way:  # or else `in_child` is still to come
            leave_parent()
            guard.failure = guard.failure or "it was forked in C"

    def in_child() -> None:
        _held.clear()
        try:
            leave_parent()
        finally:
            _forks_under_way.clear()  # only now: under --stacks, any call enters the agent
        if not _about_to_exec():
            connect()

    guard.pid, guard.on_unseen_fork = os.getpid(), after_fork_in_c
    os.register_at_fork(
        before=partial(_forks_under_way.append, None),
        after_in_parent=partial(_forks_under_way.__delitem__, slice(1)),
    )
    os.register_at_fork(before=_fork_hook(_before_fork), after_in_child=_fork_hook(in_child))
    for step in reversed(on_exit):
        next(hook := _exit_hook(step))
        atexit.register(next, hook, None)
    import_hooks.when_imported(
        "multiprocessing.spawn", guard.shield(lambda: _hook_spawn(child_options))
    )


@guard.uncompiled
def _exit_hook(step: Callable[[], None]) -> Iterator[None]:
    """Drops what a signal handler raises: without us, the job would have been past this point.

    A function could be interrupted before it reaches its `try`. A generator waits inside it.
    """
    try:
        yield
        if os.getpid() != guard.pid:
            guard.run_even_if_off(guard.on_unseen_fork)
        guard.run_even_if_off(step)
    except BaseException:
        pass


def _fork_hook(step: Callable[[], None]) -> Callable[[], None]:
    """Python would print and drop what a signal handler raises here. Let the fork raise it."""

    @guard.uncompiled
    def hook() -> None:
        try:
            guard.run_even_if_off(step)  # an agent that is off must still not hang the child
        except BaseException as error:
            if raising is None:
                raise
            _held["error"] = raising(error)

    return hook


@guard.shield
def _before_fork() -> None:
    _raise_held_error_last()
    _suppress_fork_warning()
    stacks.before_fork()


@cache
def _raise_held_error_last() -> None:
    """At the first fork, and all in C, because a later hook in Python would drop the error too."""
    hook = partial(next, map(threads.call, map(_held.pop, repeat("error"), repeat(int))))
    os.register_at_fork(after_in_parent=hook, after_in_child=hook)


def _about_to_exec() -> bool:
    """Whether `subprocess` made this child. gevent's forks through a few functions of its own."""
    codes = (frame.f_code for frame in stacks.walk_frames(sys._getframe()))
    callers = (code.co_name for code in codes if not code.co_filename.startswith(AGENT_FILES))
    return "_execute_child" in islice(callers, _FORK_WRAPPERS)


def _suppress_fork_warning() -> None:
    """Python 3.12 warns of a fork in a process with threads. Our thread must not cause that."""
    if sys.version_info >= (3, 12) and len(threads.listed()) <= 1:
        message = re.compile(r"This process \(pid=\d+\) is multi-threaded, use of fork")
        rule = ("ignore", message, DeprecationWarning, None, 0)
        filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
        # Not `filterwarnings`, after which Python shows again each warning that it shows only once.
        if filters[:1] != [rule]:  # the job may have put a filter of its own ahead of it
            filters[:] = [rule, *(other for other in filters if other != rule)]


class _StartAgent:
    """Starts an agent in the process that unpickles it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        import runpy  # multiprocessing has imported it by now

        return runpy.run_path, (_BOOT, {"options": self._options})


def _hook_spawn(child_options: Callable[[], dict[str, Any]]) -> None:
    """Give spawned children an agent too: they never run the parent's call of `start`.

    A child unpickles its preparation data first, and ignores keys that it does not know.
    """
    spawn: Any = sys.modules["multiprocessing.spawn"]
    prepare = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        try:
            data: dict[str, Any] = prepare(name)
        except BaseException as error:
            guard.drop_own_frame(error)
            raise
        if os.access(_BOOT, os.R_OK):
            data["profd"] = _StartAgent(child_options())
        return data

    spawn.get_preparation_data = get_preparation_data
