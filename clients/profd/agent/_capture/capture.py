"""One capture in one process: it drives a recorder through the window.

Three threads meet here. The recording thread calls `boundary`, and is the only one that drives the
recorder until it has left it. The link thread, or any other, asks for an `end`. Then `finisher`
takes over. With the ring, whichever thread ends a step is the recording thread for that moment.

A signal handler of the job may raise at any point on the recording thread. So each boundary brings
the recorder to the state that the window asks for, from whatever state the last one left it in.
For the same reason that thread takes no lock, which Python 3.14 can leave held.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from time import monotonic, perf_counter, time_ns
from types import FrameType

from profd.agent._capture import finisher
from profd.agent._capture.budget import Budget
from profd.agent._capture.observers import Observers
from profd.agent._capture.outcome import Ending, Outcome
from profd.agent._plan.request import Request
from profd.agent._plan.window import Phase, Window
from profd.agent._process import guard, threads
from profd.agent._process.latch import Latch
from profd.agent._process.pytorch.autograd import in_backward
from profd.agent._recorders.recorder import Backend
from profd.agent._recorders.sampling.window import WindowSamples
from profd.agent._spans.span_log import SpanLog

_COUNTED_SOURCES = ("optimizer", "backward", "manual", "executorch")
"""The sources of steps that share the history's numbering, so that a window can mix them."""
TICK_S = 0.01
# A tick takes the GIL from the training thread. At 100 a second that costs a few percent, which
# is too much for someone who has asked for the cheapest scopes.
LIGHT_TICK_S = 0.1
DRAIN_LIMIT_S = 10.0
"""How long a recorder may stay paused after the window, for open scopes and kernels to end."""
_AFTER_STARTUP = "The job was still starting. The time until its first step ended is left out."


class Capture:
    def __init__(self, request: Request, backend: Backend) -> None:
        self.request = request
        self.thread = 0
        """The `threading` ident of the recording thread, from the first boundary on."""
        self.begun = False
        """The recording thread has begun to start the recorder."""
        self.left = Latch()
        """Set once no thread of the job is recording."""
        self.done = Latch()
        """Set once `outcome` is final."""
        self.is_entered = False
        """A thread of the job is in the middle of a boundary."""
        log = SpanLog()
        self.recorder = backend.new_recorder(request, log)
        self.budget = Budget(request.max_memory, self.recorder, log)
        self.outcome = Outcome(request)
        self.outcome.recorder = self.recorder.name
        self.observers = Observers(request, log, self.recorder, self.outcome.notes)
        interval = request.sample_s or (LIGHT_TICK_S if request.is_light else TICK_S)
        self.samples = WindowSamples(log, interval, self._sampled_thread)
        self.uses_profiler = self.recorder.uses_profiler
        self.thread_bound = self.uses_profiler or request.stacks
        """Only the first thread's steps count, and the job's own profiler would clash with it."""
        self.window = Window(request.plan)
        self.tid, self.link_tid = 0, threads.get_native_id()
        """The native ids of the recording thread and of the link thread."""
        self.started_at = self._halted_at = 0
        self._last_step = -1
        self._thread_changes = 0
        self._last_boundary = monotonic()
        self._claims: dict[str, object] = {}  # races are settled by `setdefault`, which is atomic
        self._applied = Phase.WAITING
        self._drain_deadline = 0.0
        self._thread_local = threads.local()

    def arm(self) -> None:
        """Do in advance, on the link thread, all that the recording thread need not do itself.

        It raises if the job is short of memory, threads or descriptors, and then changes nothing.
        """
        try:
            if self.budget.too_small:
                raise MemoryError
            self.recorder.arm(self.observers.spans.patches)
            self.observers.install()
            if self.uses_profiler:
                finisher.start_thread(self)
        except BaseException:
            self.uninstall()
            self.observers.log.close()
            raise

    def uninstall(self) -> None:
        self._thread_local = threads.local()  # frees the exit hook now, not on a thread of the job
        self.observers.spans.uninstall()

    # What any thread may ask.

    @property
    def phase(self) -> Phase:
        return self.window.phase

    @property
    def source(self) -> str:
        """What marks the window's steps, such as "optimizer"; empty before the first boundary."""
        return self.outcome.source

    @property
    def ending(self) -> Ending | None:
        return self.outcome.ending

    @property
    def has_counted_steps(self) -> bool:
        return self.source in _COUNTED_SOURCES

    def last_step_s(self) -> float | None:
        """The length of the last recorded step."""
        steps = self.window.steps
        return (steps[-1].end - steps[-1].start) / 1e9 if steps else None

    def since_boundary_s(self) -> float:
        """The time since the last boundary, or since the request if there has been none."""
        return monotonic() - self._last_boundary

    def its_only_thread_has_ended(self) -> bool:
        """A server's steps come from many threads, and any of those may end."""
        alone = self._thread_changes == 1 and bool(self.window.steps)
        return alone and self.thread not in threads.idents()

    def halt(self) -> None:
        """After `end`: stop recording now, for a recording thread that cannot be reached."""
        now = time_ns()
        if not (self.left.is_set or self._halted_at) and self.recorder.halt():
            self._halted_at = now
            self.observers.spans.pause()

    def end(self, ending: Ending, stalled_in: str = "") -> None:
        """End the window at the next boundary, or now if it has not begun."""
        self.outcome.end(ending, stalled_in)
        if not self._claims.setdefault("started", False):
            self.left.set()

    def is_worth_keeping(self) -> bool:
        if self._halted_at:
            self.window.truncate(self._halted_at)
        if not self.window.steps or self.outcome.discarded or self.outcome.out_of_memory:
            return False
        self.outcome.out_of_memory = not self.budget.can_finish()
        return not self.outcome.out_of_memory

    def _sampled_thread(self) -> tuple[int, int]:
        return (self.thread, self.tid) if self.observers.spans.active else (0, 0)

    # The recording thread's part.

    def boundary(self, source: str, step: int) -> None:
        """Step number `step` begins now, on this thread."""
        if not (self.left.is_set or in_backward()) and self._accepts(source, step):
            self._without_reentry(partial(self._advance, source, step, time_ns()))

    def can_interrupt(self, frame: FrameType) -> bool:
        """Whether `boundary` or `leave_now` may be called at this frame, in mid-step."""
        return not self.left.is_set and self.recorder.can_interrupt(frame)

    def leave_now(self) -> None:
        """After `end`: if this is the recording thread, leave without waiting for a boundary."""
        if threads.get_ident() == self.thread or (self.thread and not self.thread_bound):
            self._without_reentry(self._cut_and_leave)

    def after_fork(self) -> None:
        """In a new child, undo what it has inherited."""
        self.thread = 0
        self.uninstall()
        self.observers.after_fork()
        self.recorder.after_fork()

    def _accepts(self, source: str, step: int) -> bool:
        """The first boundary chooses the recording thread and the source of steps."""
        outcome, window = self.outcome, self.window
        ident = threads.get_ident()
        if self.thread_bound and self._claims.setdefault("thread", ident) != ident:
            return False
        if not self.thread:
            outcome.source = source
            if not self.request.warmup_chosen:
                window.plan = window.plan._replace(warmup=self.recorder.default_warmup())
            self._note_thread(source)
        if source in _COUNTED_SOURCES and self.has_counted_steps:
            outcome.source = source
        return source == outcome.source or self._ends_startup(source, step)

    def _ends_startup(self, source: str, step: int) -> bool:
        """Whether a window that runs until it is stopped has only waited for the first step."""
        plan, is_first = self.window.plan, source in _COUNTED_SOURCES and step == 1
        is_open = plan.active is None and plan.duration_ns is None and self.ending is None
        return is_first and is_open and self.source == "clock"

    def _note_thread(self, source: str) -> None:
        ident, tid = threads.get_ident(), threads.get_native_id()
        if source == "clock" and not self.thread_bound:  # the link thread takes these steps
            ident, tid = threads.main_ident(), os.getpid()
        self._thread_changes += tid != self.tid
        self.thread, self.tid = ident, tid

    def _without_reentry(self, action: Callable[[], None]) -> None:
        """A finaliser, a signal handler or another thread may come while a thread is here."""
        began = perf_counter()
        if self.is_entered:
            return
        try:
            self.is_entered = True
            if self.left.is_set:
                return
            action()
            self.outcome.note_pause(began)
        finally:
            self.is_entered = False

    def _advance(self, source: str, step: int, now: int) -> None:
        # Of two threads that end steps at once, the earlier may get here second.
        is_first = self._ends_startup(source, step)
        if (step <= self._last_step and not is_first) or not self.recorder.can_switch():
            return
        if is_first:
            self.window, self.outcome.source = Window(self.window.plan), source
            self.outcome.notes.append(_AFTER_STARTUP)
        self._last_step = step
        self._note_thread(source)
        self._last_boundary = monotonic()
        if self._applied is Phase.DRAINING and not self._can_leave():
            return
        is_recording = self.begun and self.window.phase is Phase.RECORDING
        if is_recording and not self.budget.allows_another_step():
            self.outcome.end(Ending.MEMORY_BUDGET)
        if self.outcome.ending is not None:
            self.window.end()
        phase = self.window.boundary(step, now, self.tid)
        if phase is Phase.RECORDING and not self.request.is_light:
            self.observers.survey.model.on_boundary()
        if phase is not self._applied:
            self._apply(phase)
            self._applied = phase

    def _can_leave(self) -> bool:
        self._drain_deadline = self._drain_deadline or monotonic() + DRAIN_LIMIT_S
        return self.recorder.can_leave(overdue=monotonic() > self._drain_deadline)

    def _apply(self, phase: Phase) -> None:
        if phase is Phase.DONE or not (self.started_at or self._start()):
            self._leave()
        elif phase is Phase.RECORDING:
            self.recorder.resume()
            self.observers.resume()
        else:
            self.observers.pause()
            self.recorder.pause()

    def _start(self) -> bool:
        began = perf_counter()
        # Claimed before the recorder looks for the job's profiler, so that a later one waits.
        if not self._claims.setdefault("started", True):
            return False
        self.begun = True
        if self.thread_bound and not hasattr(self._thread_local, "hook"):
            self._thread_local.hook = _ThreadExitHook(guard.shield(self._on_thread_exit))
        if not self.recorder.start():
            self.outcome.end(Ending.USER_PROFILER)
            self.window.phase = Phase.DONE
            return False
        self.outcome.start_ms = (perf_counter() - began) * 1e3
        self.started_at = time_ns()
        return True

    def _cut_and_leave(self) -> None:
        if self.window.phase is Phase.RECORDING and not self.window.steps:
            self.window.cut(time_ns())
        self._leave()

    def _leave(self) -> None:
        began = perf_counter()
        with suppress(Exception) if guard.failure else nullcontext():
            self.observers.pause()
        self.recorder.leave(self.is_worth_keeping)
        self.outcome.stop_ms = (perf_counter() - began) * 1e3
        self.left.set()  # only now: finishing under a thread that still records would crash

    def _on_thread_exit(self) -> None:
        """A thread that ends while it is recording crashes the process."""
        if threads.get_ident() == self.thread and not self.left.is_set:
            self.end(Ending.THREAD_ENDED)
            self.leave_now()


class _ThreadExitHook:
    """Kept in thread-local storage, so that it is destroyed on its thread as that thread ends.

    It must not be destroyed on a main thread that runs on: what a signal handler raises inside a
    finaliser is printed and lost.
    """

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    @guard.uncompiled
    def __del__(self) -> None:
        self._callback()
