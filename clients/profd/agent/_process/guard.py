"""Isolates the job from the agent's errors and threads, and hides the agent from torch.compile."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, ParamSpec, TypeVar

from profd.agent._process import import_hooks, threads

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

failure = ""
"""The first error inside the agent. Once there is one, the agent is off."""

_uncompiled: set[CodeType] = set()


def _no_op(*_: object) -> Any:
    return None


on_failure: Callable[[], object] = _no_op
"""Runs in place of the agent once it is off, so that a capture can leave the job's thread."""

pid = 0
"""The process that the agent's state belongs to, once it has started."""
on_unseen_fork: Callable[[], object] = _no_op
"""Runs on the first call into the agent in a child that C code has forked, which runs no hook."""

_skip_code: Callable[[CodeType], None] = _no_op
_set_eval_frame: Callable[[object], object] = _no_op


def uncompiled(function: F) -> F:
    """Keep torch.compile from compiling this function's frame; its callees are unaffected."""
    uncompiled_code(function.__code__)
    return function


def uncompiled_code(code: CodeType) -> None:
    if code not in _uncompiled:
        _uncompiled.add(code)
        _skip_code(code)


def opaque(function: F) -> F:
    """Like `uncompiled`, and also keeps torch.compile from inlining it into a caller."""
    # What torch._dynamo.disable sets. Importing that module would cost the job 1 s and 75 MB.
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return uncompiled(function)


def shield(function: Callable[P, R]) -> Callable[P, R | None]:
    """Make agent code safe to call from the job. On an error, the call returns None."""

    @opaque
    def shielded(*args: P.args, **kwargs: P.kwargs) -> R | None:
        compiler = _set_eval_frame(None)
        try:
            if os.getpid() != pid:
                on_unseen_fork()
            if not failure:
                return function(*args, **kwargs)
            run_even_if_off(on_failure)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            # These two mean that the job has run out of stack or memory, not that the agent failed.
            if not isinstance(error, (RecursionError, MemoryError)):
                fail(error)
                run_even_if_off(on_failure)
        finally:
            _set_eval_frame(compiler)
        return None

    shielded.__name__, shielded.__doc__ = function.__name__, function.__doc__
    return shielded


@uncompiled
def run_even_if_off(function: Callable[[], object]) -> None:
    """Only what a signal handler raises gets out of it."""
    compiler = _set_eval_frame(None)
    try:
        function()
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        fail(error)
    finally:
        _set_eval_frame(compiler)


def attempt(function: Callable[[], object]) -> bool:
    """For a look at the job's objects, which may fail with the agent still on. False if it did."""
    try:
        function()
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        return False
    return True


def fail(error: BaseException) -> None:
    """Switch the agent off."""
    global failure
    where, entry = "", error.__traceback__
    while entry is not None:
        path = entry.tb_frame.f_code.co_filename
        where, entry = f" at {os.path.basename(path)}:{entry.tb_lineno}", entry.tb_next
    failure = failure or f"{type(error).__name__}: {str(error)[:500]}{where}"


def drop_own_frame(error: BaseException) -> None:
    """Keep a wrapper out of a traceback. Call it in the wrapper's `except`, before a bare `raise`.

    Python 3.10 ignores this. Where the job's own code runs below, use a `Probe` and no wrapper.
    """
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def spawn(function: Callable[[], None]) -> None:
    """Start a thread that the job cannot notice.

    It bypasses `threading`, because jobs join every thread that is listed there. It blocks
    signals, because a signal must interrupt whatever the job's own thread is waiting for.
    """

    running = threads.allocate_lock()

    def run() -> None:
        threads.note_own(True)
        running.release()
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _ASYNCHRONOUS_SIGNALS)
            function()
        except BaseException as error:
            fail(error)
        finally:
            threads.note_own(False)

    running.acquire()
    threads.start(run)
    running.acquire(timeout=1)  # older Pythons crash if they exit while a thread is starting


def run_untraced(function: Callable[[], None]) -> None:
    """Run a function inside a profile hook, where Python reports its calls to no profiler.

    The job's own with_stack profile traces every thread. If a call on ours spans two profiles,
    torch 2.6 raises in the job, and 2.10 prints a warning.
    """
    waiting = [function]

    def hook(*_: object) -> None:
        sys.setprofile(None)
        waiting.pop()()

    with suppress(RuntimeError):  # from an audit hook that forbids it
        sys.setprofile(hook)
        _no_op()
    if waiting:
        waiting.pop()()


_ASYNCHRONOUS_SIGNALS = set(range(1, 32)) - {
    _signal.SIGSEGV,
    _signal.SIGBUS,
    _signal.SIGFPE,
    _signal.SIGILL,
    _signal.SIGABRT,
}


def raised_by_signal_handler(error: Exception) -> bool:
    """A job's signal handler can run inside our code, and what it raises belongs to the job."""
    handlers = set()
    for number in range(1, _signal.NSIG):
        handler: Any = _signal.getsignal(number)
        handler = getattr(handler, "func", handler)  # functools.partial
        handlers.add(getattr(handler, "__code__", None))
        handlers.add(getattr(type(handler).__call__, "__code__", None))
    entry = error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_code in handlers:
            return True
        entry = entry.tb_next
    return False


def _hide_from_compiler() -> None:
    global _skip_code, _set_eval_frame
    try:
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
            _skip_code = lambda code: frames.set_code_exec_strategy(code, skip)  # noqa: E731
        else:
            _skip_code = frames.skip_code  # torch 2.6
        for code in _uncompiled:
            _skip_code(code)
        _set_eval_frame = frames.set_eval_frame
    except Exception as error:
        _skip_code = _no_op
        fail(error)


import_hooks.when_imported("torch", _hide_from_compiler)
