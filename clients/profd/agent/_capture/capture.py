"""One capture in one process: it drives a recorder through the window, and finishes the trace.

Three threads meet here. The recording thread calls `boundary`, and is the only one that drives the
recorder until it has left it. The link thread, or any other, asks for an `end`. The finisher thread
sleeps until the recording thread has left, and then does all the slow work without the GIL.

The ring needs less. Whichever thread ends a step is the recording thread for that moment, and the
link thread does the finisher's part.

A signal handler of the job may raise at any point on the recording thread. So each boundary brings
the recorder to the state that the window asks for, from whatever state the last one left it in.
For the same reason that thread takes no lock, which Python 3.14 can leave held.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from time import monotonic, perf_counter, time_ns
from types import FrameType

from profd.agent._capture.budget import Budget
from profd.agent._capture.outcome import Ending, Outcome
from profd.agent._plan.request import Request
from profd.agent._plan.window import Phase, Window
from profd.agent._process import guard, threads
from profd.agent._process.latch import Latch
from profd.agent._process.pytorch.autograd import in_backward
from profd.agent._recorders import module_calls, module_spans
from profd.agent._recorders.facts.survey import Survey
from profd.agent._recorders.python_calls import CallTracer
from profd.agent._recorders.recorder import Backend
from profd.agent._recorders.sampling.window import WindowSamples
from profd.agent._recorders.span_recorder import SpanRecorder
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
_NO_STACKS = "There are no Python stacks: the job is running a Python profiler of its own."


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
        self._log = SpanLog()
        self._recorder = backend.new_recorder(request, self._log)
        self._spans = SpanRecorder(request, self._log, self._recorder)
        self.survey = Survey()
        interval = LIGHT_TICK_S if request.is_light else TICK_S
        self.samples = WindowSamples(self._log, interval, self._sampled_thread)
        self.uses_profiler = self._recorder.uses_profiler
        self.thread_bound = self.uses_profiler or request.stacks
        """Only the first thread's steps count, and the job's own profiler would clash with it."""
        new_threads = 2 if self.uses_profiler else 0  # the finisher, and one of the profiler's
        self._budget = Budget(request.max_memory, self._recorder.growth_factor, new_threads)
        self.outcome = Outcome(request, self._budget)
        self.outcome.recorder = self._recorder.name
        self._window = Window(request.plan)
        self._tid, self._link_tid = 0, threads.get_native_id()
        self._last_step = -1
        self._thread_changes = 0
        self._last_boundary = monotonic()
        self._claims: dict[str, object] = {}  # races are settled by `setdefault`, which is atomic
        self._entered = False
        self._applied = Phase.WAITING
        self._started_at = self._halted_at = 0
        self._drain_deadline = 0.0
        self._tracer: CallTracer | None = None
        self._thread_local = threads.local()

    def arm(self) -> None:
        """Do in advance, on the link thread, all that the recording thread need not do itself.

        It raises if the job is short of memory, threads or descriptors, and then changes nothing.
        """
        try:
            if self._budget.too_small:
                raise MemoryError
            self._install()
            if self.uses_profiler:
                self._start_finisher()
        except BaseException:
            self._uninstall()
            self._log.close()
            raise

    def _start_finisher(self) -> None:
        """It starts now, because Python 3.12 starts no thread during exit."""
        try:
            guard.spawn(self._run_finisher)
        except RuntimeError:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None

    def _install(self) -> None:
        self._recorder.arm(self._spans.patches)
        if self.request.modules:
            observer = module_spans.ModuleSpans(self._log, self._spans)
            if problem := module_calls.observe(self._spans.patches, observer.before):
                self.outcome.notes.append(problem)
        if not self.request.is_light:
            self.survey.install(self._spans.patches)
        self._spans.install()
        self.outcome.notes += self._spans.notes

    # What any thread may ask.

    @property
    def phase(self) -> Phase:
        return self._window.phase

    @property
    def source(self) -> str:
        """What marks the window's steps, such as "optimizer"; empty before the first boundary."""
        return self.outcome.source

    @property
    def ending(self) -> Ending | None:
        return self.outcome.ending

    @property
    def recorded_steps(self) -> int:
        return len(self._window.steps)

    def last_step_s(self) -> float | None:
        """The length of the last recorded step."""
        steps = self._window.steps
        return (steps[-1].end - steps[-1].start) / 1e9 if steps else None

    def since_boundary_s(self) -> float:
        """The time since the last boundary, or since the request if there has been none."""
        return monotonic() - self._last_boundary

    def its_only_thread_has_ended(self) -> bool:
        """A server's steps come from many threads, and any of those may end."""
        alone = self._thread_changes == 1 and bool(self._window.steps)
        return alone and self.thread not in threads.idents()

    def is_full(self) -> bool:
        return self._recorder.is_full()

    def first_chunks(self) -> list[int]:
        return self._recorder.first_chunks()

    def over_budget(self, bytes_to_come: int = 0) -> bool:
        to_finish = self._recorder.memory()[1] + bytes_to_come
        return self._budget.exceeded(self._peak_bytes() + bytes_to_come, to_finish)

    def halt(self) -> None:
        """After `end`: stop recording now, for a recording thread that cannot be reached."""
        now = time_ns()
        if not (self.left.is_set or self._halted_at) and self._recorder.halt():
            self._halted_at = now
            self._spans.pause()

    def end(self, ending: Ending, stalled_in: str = "") -> None:
        """End the window at the next boundary, or now if it has not begun."""
        self.outcome.end(ending, stalled_in)
        if not self._claims.setdefault("started", False):
            self.left.set()

    def on_end(self, undo: Callable[[], None]) -> None:
        """Have `undo` called when the capture removes its own hooks."""
        self._spans.patches.on_undo(undo)

    def abandon(self) -> None:
        """Give the trace up, because the job's profiler cannot wait any longer."""
        self._recorder.abandon()

    def remove_files(self) -> None:
        self._recorder.remove_files()

    def _peak_bytes(self) -> int:
        return self._budget.peak_bytes(*self._recorder.memory(), self._log.lines_written)

    # The link thread's part.

    def poll(self, typical_step_s: float | None) -> None:
        """Flush the span log, and measure memory."""
        if self._spans.active and not self.request.is_light:
            self.survey.measure(self._tid)
            self.survey.poll()
        self._spans.log_collections()
        self._log.flush_if_full()
        if self.uses_profiler:  # otherwise any growth is the job's own
            self._budget.measure(self.last_step_s() or typical_step_s, bool(self._started_at))

    def _sampled_thread(self) -> tuple[int, int]:
        return (self.thread, self._tid) if self._spans.active else (0, 0)

    def finish_if_due(self) -> None:
        if not self.uses_profiler and self.left.is_set and not (self._entered or self.done.is_set):
            self._finish()

    # The recording thread's part.

    def boundary(self, source: str, step: int) -> None:
        """Step number `step` begins now, on this thread."""
        if not (self.left.is_set or in_backward()) and self._accepts(source, step):
            self._without_reentry(partial(self._advance, source, step, time_ns()))

    def can_interrupt(self, frame: FrameType) -> bool:
        """Whether `boundary` or `leave_now` may be called at this frame, in mid-step."""
        return not self.left.is_set and self._recorder.can_interrupt(frame)

    def leave_now(self) -> None:
        """After `end`: if this is the recording thread, leave without waiting for a boundary."""
        if threads.get_ident() == self.thread or (self.thread and not self.thread_bound):
            self._without_reentry(self._cut_and_leave)

    def after_fork(self) -> None:
        """In a new child, undo what it has inherited."""
        self.thread = 0
        self._uninstall()
        self._log.file.close()
        if self._tracer is not None:
            self._tracer.uninstall()
        self._recorder.after_fork()

    def _accepts(self, source: str, step: int) -> bool:
        """The first boundary chooses the recording thread and the source of steps."""
        outcome, window = self.outcome, self._window
        ident = threads.get_ident()
        if self.thread_bound and self._claims.setdefault("thread", ident) != ident:
            return False
        if not self.thread:
            outcome.source = source
            if not self.request.warmup_chosen:
                window.plan = window.plan._replace(warmup=self._recorder.default_warmup())
            self._note_thread(source)
        if source in _COUNTED_SOURCES and outcome.source in _COUNTED_SOURCES:
            outcome.source = source
        return source == outcome.source or self._ends_startup(source, step)

    def _ends_startup(self, source: str, step: int) -> bool:
        """Whether a window that runs until it is stopped has only waited for the first step."""
        plan, is_first = self._window.plan, source in _COUNTED_SOURCES and step == 1
        is_open = plan.active is None and plan.duration_ns is None and self.ending is None
        return is_first and is_open and self.source == "clock"

    def _note_thread(self, source: str) -> None:
        ident, tid = threads.get_ident(), threads.get_native_id()
        if source == "clock" and not self.thread_bound:  # the link thread takes these steps
            ident, tid = threads.main_ident(), os.getpid()
        self._thread_changes += tid != self._tid
        self.thread, self._tid = ident, tid

    def _without_reentry(self, action: Callable[[], None]) -> None:
        """A finaliser, a signal handler or another thread may come while a thread is here."""
        began = perf_counter()
        if self._entered:
            return
        try:
            self._entered = True
            if self.left.is_set:
                return
            action()
            self.outcome.note_pause(began)
        finally:
            self._entered = False

    def _advance(self, source: str, step: int, now: int) -> None:
        # Of two threads that end steps at once, the earlier may get here second.
        is_first = self._ends_startup(source, step)
        if (step <= self._last_step and not is_first) or not self._recorder.can_switch():
            return
        if is_first:
            self._window, self.outcome.source = Window(self._window.plan), source
            self.outcome.notes.append(_AFTER_STARTUP)
        self._last_step = step
        self._note_thread(source)
        self._last_boundary = monotonic()
        if self._applied is Phase.DRAINING and not self._can_leave():
            return
        if self.begun and self._window.phase is Phase.RECORDING:
            if self.uses_profiler:
                self._budget.measure_at_boundary()
            to_come = self._budget.next_step_bytes(self._peak_bytes())
            if self.over_budget(to_come):
                self.outcome.end(Ending.MEMORY_BUDGET)
        if self.outcome.ending is not None:
            self._window.end()
        phase = self._window.boundary(step, now, self._tid)
        if phase is Phase.RECORDING and not self.request.is_light:
            self.survey.model.on_boundary()
        if phase is not self._applied:
            self._apply(phase)
            self._applied = phase

    def _can_leave(self) -> bool:
        self._drain_deadline = self._drain_deadline or monotonic() + DRAIN_LIMIT_S
        return self._recorder.can_leave(overdue=monotonic() > self._drain_deadline)

    def _apply(self, phase: Phase) -> None:
        if phase is Phase.DONE or not (self._started_at or self._start()):
            self._leave()
        elif phase is Phase.RECORDING:
            self._recorder.resume()
            self._resume_spans()
        else:
            self._pause_spans()
            self._recorder.pause()

    def _start(self) -> bool:
        began = perf_counter()
        # Claimed before the recorder looks for the job's profiler, so that a later one waits.
        if not self._claims.setdefault("started", True):
            return False
        self.begun = True
        if self.thread_bound and not hasattr(self._thread_local, "hook"):
            self._thread_local.hook = _ThreadExitHook(guard.shield(self._on_thread_exit))
        if not self._recorder.start():
            self.outcome.end(Ending.USER_PROFILER)
            self._window.phase = Phase.DONE
            return False
        self.outcome.start_ms = (perf_counter() - began) * 1e3
        self._started_at = time_ns()
        return True

    def _resume_spans(self) -> None:
        self._spans.resume()
        if self.request.stacks and CallTracer.available():
            self._tracer = self._tracer or CallTracer(self._log)
            self._tracer.start()
        elif self.request.stacks and _NO_STACKS not in self.outcome.notes:
            self.outcome.notes.append(_NO_STACKS)

    def _pause_spans(self) -> None:
        self._spans.pause()
        if self._tracer is not None:
            self._tracer.stop()

    def _cut_and_leave(self) -> None:
        if self._window.phase is Phase.RECORDING and not self._window.steps:
            self._window.cut(time_ns())
        self._leave()

    def _leave(self) -> None:
        began = perf_counter()
        with suppress(Exception) if guard.failure else nullcontext():
            self._pause_spans()
        self._recorder.leave(self._worth_keeping)
        self.outcome.stop_ms = (perf_counter() - began) * 1e3
        self.left.set()  # only now: finishing under a thread that still records would crash

    def _on_thread_exit(self) -> None:
        """A thread that ends while it is recording crashes the process."""
        if threads.get_ident() == self.thread and not self.left.is_set:
            self.end(Ending.THREAD_ENDED)
            self.leave_now()

    def _worth_keeping(self) -> bool:
        if self._halted_at:
            self._window.truncate(self._halted_at)
        if not self._window.steps or self.outcome.discarded or self.outcome.out_of_memory:
            return False
        self.outcome.out_of_memory = not self._budget.can_finish(self._recorder.memory()[1])
        return not self.outcome.out_of_memory

    # The finisher thread's part.

    def _run_finisher(self) -> None:
        with suppress(OSError):  # on a busy machine, the job's threads come first
            tid = threads.get_native_id()
            os.setpriority(os.PRIO_PROCESS, tid, os.getpriority(os.PRIO_PROCESS, tid) + 5)
        self.left.sleep_until_set()
        for _ in range(100):  # let the recording thread get out of the agent, and note its pause
            if self._entered:
                threads.sleep(0.001)
        self._finish()

    def _finish(self) -> None:
        try:
            try:
                self._uninstall()
            finally:
                recording = self._recorder.finish(self._worth_keeping)
                self.outcome.files.update(recording.files)
            self._write_spans()
            self.outcome.conclude(self._window, recording)
        except Exception as error:
            guard.fail(error)
        finally:
            if not self.outcome.has_trace:
                self._log.close()
                self.outcome.close_files()
            self.done.set()

    def _uninstall(self) -> None:
        self._thread_local = threads.local()  # frees the exit hook now, not on a thread of the job
        self._spans.uninstall()

    def _write_spans(self) -> None:
        log = self._log
        self.outcome.files[log.file] = "spans"
        steps = self._window.steps
        tid = (steps[0].tid if steps else 0) or self._tid
        log.describe_process(tid)
        for dump, write in log.dumps:
            self.outcome.files[dump] = "etdump"
            write()
        self._spans.log_collections()
        on_link_thread_ms = self._spans.longest_collections.get(self._link_tid, 0) / 1e6
        self.outcome.pause_ms = max(self.outcome.pause_ms, on_link_thread_ms)
        log.line("facts", facts=self.survey.finish(self.source in _COUNTED_SOURCES))
        for step in steps:
            start, other = max(step.start, self._started_at), step.tid not in (0, tid)
            log.line(
                "step",
                n=step.number,
                start=start,
                end=step.end,
                **({"tid": step.tid} if other else {}),
            )
        log.flush()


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
