"""One run of torch's profiler, from its start on the training thread to its trace on disk.

    recording thread:  start ─ pause/resume ─ leave
    finisher thread:                            └─ finish

The profiler is thread-local. Its mode for all threads crashes when driven from outside, and so
does a plain stop from a thread other than the one that started it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch._C import _autograd as raw
from torch._C import _profiler as types

from profd.agent._plan.request import Request
from profd.agent._process import last_thread, threads
from profd.agent._process.pytorch import destructors
from profd.agent._recorders.kineto import heap, native
from profd.agent._recorders.kineto.callbacks import SharedCallback
from profd.agent._recorders.kineto.gpu import Gpu, temporary_variable
from profd.agent._recorders.kineto.native import LIBRARY, muted_while_proc_is_unreadable
from profd.agent._recorders.kineto.open_scopes import OpenScopes
from profd.agent._recorders.kineto.scratch import Save

# A torch that lacks one fails its check, and must keep the agent's other features.
_prepare: Any = getattr(raw, "_prepare_profiler", None)
_enable: Any = getattr(raw, "_enable_profiler", None)
_disable: Any = getattr(raw, "_disable_profiler", None)
_SCOPES = {"user": "USER_SCOPE", "function": "FUNCTION", "backward": "BACKWARD_FUNCTION"}
OTHER_THREADS_WAIT_S = 10.0
_INLINE_GRACE_S = 0.05
RECORDED_OPERATOR_BYTES = 240

Destination = Callable[[], "Save | None"]
"""Gives the way to save the trace, or None to discard it."""

kineto_started = False
"""Whether the agent has ever started Kineto, here or in a parent."""


def prepare_over_open_session(prepare: Callable[[], object]) -> None:
    """Prepare a session where another may be open, on a thread that has no profiler.

    Kineto cancels the open session by stopping this thread's profiler. If there is none, newer
    torch warns. Older torch raises and leaves the session open, so it gets an empty one to stop.
    """
    undo = LIBRARY.silence(kineto=False, warnings=True)
    try:
        try:
            prepare()
        except RuntimeError as error:
            if "not running" not in str(error):
                raise
            _close_session()
            prepare()
    finally:
        undo()


def _close_session() -> None:
    """Stop Kineto's session without touching the events of the profiler that opened it."""
    flags = (False,) * 5
    config = types.ProfilerConfig(types.ProfilerState.KINETO, *flags, types._ExperimentalConfig())
    _enable(config, {types.ProfilerActivity.CPU})
    _disable()


def enabled_here() -> bool:
    return bool(raw._profiler_enabled())


class Profiler:
    def __init__(self, request: Request, *, inline: bool, share_callback: bool) -> None:
        self.inline = inline
        self.gpu = Gpu(request)
        self.started = False
        self.abandoned = False
        """Another profiler has taken Kineto over, and stopping ours would crash both."""
        self.held_by_thread = False
        """Another thread may still write to the events, so they could not be finished."""
        self.held_by_scope = False
        """A scope of the recording thread may still write to them, so they are never freed."""
        self.truncated = False
        """CUPTI ran out of buffers."""
        self._memory = request.memory
        self._thread = 0
        self._leaving = False
        self._state: list[Any] = []
        self._arena = heap.Arena(0)
        self._scopes_open = OpenScopes()
        self._callback = SharedCallback() if share_callback and not LIBRARY.unusable else None
        self._restore_logging: Callable[[], None] = lambda: None
        self._base = LIBRARY.operators() or 0
        self._activities = {types.ProfilerActivity.CPU}
        if self.gpu.recorded:
            self._activities.add(types.ProfilerActivity.CUDA)
        self._scopes = {getattr(types.RecordScope, _SCOPES[name]) for name in request.scopes}
        self._config = types.ProfilerConfig(
            types.ProfilerState.KINETO,
            request.shapes,
            request.memory,
            False,  # with_stack: the agent has a tracer of its own
            False,  # with_flops adds nothing to a saved trace
            False,  # with_modules is for TorchScript only
            types._ExperimentalConfig(),
        )

    def operators(self) -> int:
        return (LIBRARY.operators() or 0) - self._base

    def start(self) -> None:
        """Start on this thread. Like `leave`, it can be repeated after an interruption."""
        global kineto_started
        first, kineto_started = not kineto_started, True
        self._thread, self.started = threads.get_ident(), True
        if not enabled_here():
            self._scopes_open.on_start()
            self._prepare(first)
            self._restore_logging()  # only now, because the first prepare resets Kineto's log level
            self._restore_logging = LIBRARY.silence(kineto=True, warnings=self._memory)
            enable = partial(_enable, self._config, self._activities, self._scopes)
            if LIBRARY.unusable:
                enable()
            else:
                LIBRARY.hold_state(self._state, enable)
        destructors.suspend()  # now, as the next step may exit or fork
        if self._callback is not None:
            self._callback.take_over()
        torch.autograd.profiler._run_on_profiler_start()  # Inductor annotates only if this is set
        torch.autograd.profiler._is_profiler_enabled = 1  # only the job's own profiler sets `True`

    def pause(self) -> None:
        raw._enable_record_function(False)
        self._scopes_open.on_pause()
        self.gpu.mark_last_kernels()

    def resume(self) -> None:
        self._scopes_open.on_resume()
        raw._enable_record_function(True)

    def halt(self) -> bool:
        """Record no more operators, on any thread. Returns whether that was possible."""
        return self._callback is not None and self._callback.remove()

    def drained(self) -> bool:
        """Whether all that the recorded steps have begun is over, as far as this thread can see."""
        return not self._scopes_open.may_be_open() and self.gpu.last_kernels_ended()

    def must_stay(self) -> bool:
        """Without the hand-off, there is no way to leave and keep the events for an open scope."""
        return bool(LIBRARY.unusable) and self._scopes_open.may_be_open()

    def leave(self, destination: Destination) -> None:
        """Detach this thread. With an inline finish it also stops and saves, which is slow."""
        self.halt()
        if enabled_here():
            self._leaving = True
            guarded = self._callback is not None and self._callback.guarded
            self.held_by_scope = (
                not (guarded or LIBRARY.unusable) and self._scopes_open.may_be_open()
            )
            self._arena = heap.Arena(self.operators() * RECORDED_OPERATOR_BYTES)
            if LIBRARY.unusable or (self.inline and self._safe_to_stop_inline()):
                self._stop_inline(destination)
            else:
                self.inline = False
                LIBRARY.leave()
        elif not self._leaving:
            self.abandoned = True  # code that the agent cannot see has stopped our profiler
        self._scopes_open.on_leave()
        self.gpu.destroy_events()
        raw._enable_record_function(True)
        if not self.abandoned:
            torch.autograd.profiler._run_on_profiler_stop()

    def finish(self, destination: Destination) -> None:
        """Stop the profiler and save its trace. It runs on the finisher thread, after `leave`."""
        if self._state:
            if self._leaving and not self.inline:
                self._stop_handed_off(destination)
            if not self.held_by_scope:
                LIBRARY.release(self._state[0])
        self._restore_logging()
        self._arena.release()
        heap.trim()

    def leave_forked_child(self) -> None:
        """Stop recording in a child of the recording thread, which would go on for ever."""
        self.gpu.after_fork()
        self.halt()
        self._end_session(in_child=True)
        if self.started and threads.get_ident() == self._thread and enabled_here():
            if LIBRARY.unusable:
                raw._enable_record_function(False)
            else:
                LIBRARY.leave()
                raw._enable_record_function(True)
        if self.started:
            torch.autograd.profiler._run_on_profiler_stop()
            self._restore_logging()

    def _end_session(self, *, in_child: bool = False) -> None:
        if self._callback is not None:
            self._callback.end_session(in_child=in_child)

    def _prepare(self, first: bool) -> None:
        activities = set(self._activities)
        if first and self.gpu.available and not self.gpu.recorded:
            # From torch 2.13 on, Kineto stays blind to kernels for good, in the job's own profiles
            # too, if its first session names no device. Naming one that is absent records nothing.
            activities.add(types.ProfilerActivity.MTIA)
        quiet = first and (self.gpu.available or not LIBRARY.can_silence)
        # Kineto prints an error, and then works, if it first starts on another thread than the one
        # that imported torch. That thread may be blocked, so it cannot start Kineto for us.
        with (
            temporary_variable("KINETO_LOG_LEVEL", "6" if quiet else None),
            native.muted_c_stderr() if first else nullcontext(),
        ):
            prepare_over_open_session(lambda: _prepare(self._config, activities))
        if first:
            last_thread.helpers[os.getpid()] = 1  # it reloads Kineto's settings
        if quiet and "KINETO_LOG_LEVEL" not in os.environ:
            LIBRARY.reset_log_level()  # or the job's own profiles would never show an error

    def _safe_to_stop_inline(self) -> bool:
        """If it is not, the finisher takes over as it does by default."""
        if self.abandoned or self.held_by_scope:
            return False
        deadline = monotonic() + _INLINE_GRACE_S
        while LIBRARY.state_is_shared(self._state[0], known=2):  # this thread's, and ours
            if monotonic() > deadline:
                return False
            threads.sleep(0.001)
        return True

    def _stop_inline(self, destination: Destination) -> None:
        self._end_session()
        if self.abandoned:  # stopping a session that Kineto has dropped would crash
            self._restore_logging()
            self._restore_logging = LIBRARY.silence(kineto=True, warnings=True)
            _prepare(self._config, self._activities)
            if not enabled_here():
                return
        else:
            self.gpu.synchronize()
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and LIBRARY.unusable:
            threads.sleep(_INLINE_GRACE_S)  # for a collective's thread to close its scope
        self._note_truncation()
        save = None if self.abandoned else destination()
        if save is None and not LIBRARY.unusable:  # the finisher drops the events more cheaply
            self.inline = False
            LIBRARY.leave()
            return
        with self.gpu.stopping(on_finisher=False), muted_while_proc_is_unreadable():
            result = _disable()
        if save is not None:
            save(result.save)

    def _stop_handed_off(self, destination: Destination) -> None:
        self.held_by_thread = not (self.held_by_scope or self._wait_for_other_threads())
        self._end_session()
        is_dropped = self.abandoned or self.held_by_thread or self.held_by_scope
        save = None if is_dropped else destination()
        if not self.abandoned:
            self._note_truncation()
            with (
                destructors.none_added(),
                self.gpu.stopping(on_finisher=True),
                muted_while_proc_is_unreadable(),
            ):
                if save is None:
                    _close_session()  # the events are freed when their last holder lets go
                else:
                    LIBRARY.finish(save)

    def _wait_for_other_threads(self) -> bool:
        """Returns whether it is safe to finish, which frees the events.

        A collective or a forked task closes its scopes on another thread, whenever it ends.
        """
        deadline = monotonic() + OTHER_THREADS_WAIT_S
        while LIBRARY.state_is_shared(self._state[0]):
            if monotonic() > deadline or self.abandoned:
                return False
            threads.sleep(0.005)
        return True

    def _note_truncation(self) -> None:
        with suppress(AttributeError):  # older torch cannot tell
            self.truncated = self.gpu.recorded and bool(raw._is_kineto_stopped())
