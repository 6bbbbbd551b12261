"""Runs this process's captures, one at a time, from the request to the delivery."""

from __future__ import annotations

from time import monotonic, perf_counter

from profd.agent._capture import finisher
from profd.agent._capture.capture import Capture
from profd.agent._capture.gc_room import GcRoom
from profd.agent._capture.outcome import Ending, Outcome
from profd.agent._capture.pace_check import PaceCheck
from profd.agent._capture.supervisor import Supervisor
from profd.agent._link.link import Link
from profd.agent._plan.request import Request
from profd.agent._process import guard, threads
from profd.agent._process.main_thread import MainThreadCall
from profd.agent._process.pytorch.autograd import in_backward
from profd.agent._recorders import input_pipeline
from profd.agent._recorders.recorder import Backend
from profd.agent._shared import reasons
from profd.agent._steps.history import History

MAX_UNDELIVERED = 4
KEEP_UNDELIVERED_S = 3600.0
EXIT_WAIT_S = 10.0
OTHER_THREAD_WAIT_S = 2.0
_REST_S = 0.008


class CaptureController:
    def __init__(self, link: Link, history: History, backend: Backend) -> None:
        self.backend = backend
        self.current: Capture | None = None
        self._supervisor: Supervisor | None = None
        self._pace_check: PaceCheck | None = None
        self._gc_room = GcRoom(history)
        self._link = link
        self._history = history
        self._undelivered: dict[str, tuple[Outcome, float]] = {}
        """Results that no daemon has stored yet, with the time at which each was ready."""
        self._interrupt = MainThreadCall(guard.shield(self._on_interrupt))
        self._exiting = False
        self._first_uncaptured_step = 0
        self._yielding = threads.allocate_lock()

    def pending_ids(self) -> list[str]:
        """The captures whose result the daemon may still get."""
        return [*self._undelivered, *([self.current.request.id] if self.current else [])]

    def busy(self, request: Request | None = None) -> reasons.Reason | None:
        """Why this capture, or one with no options, cannot start just now."""
        if self._exiting:
            return reasons.PROCESS_EXITED, "it is exiting"
        if (capture := self.current) is not None:
            return reasons.CAPTURE_RUNNING, f"capture {capture.request.id} is still running in it"
        if self.backend.user_profiler_clashes(request):
            return reasons.USER_PROFILER, "it is running its own profiler"
        return None

    def arm(self, request: Request) -> None:
        self._gc_room = room = GcRoom(self._history)
        room.make()
        input_pipeline.prepare(self._rest)
        capture = Capture(request, self.backend)
        capture.outcome.normal_step_s = self._history.pace_s(self._first_uncaptured_step)
        capture.observers.survey.note_history(self._history)
        supervisor = Supervisor(capture, self._history)
        room.make()
        capture.arm()
        self.current, self._supervisor, self._pace_check = capture, supervisor, None
        if self._exiting:  # since `busy` was asked
            capture.end(Ending.PROCESS_EXITED)

    def stop(self, capture_id: str, discard: bool) -> None:
        if self._supervisor and self.current and self.current.request.id == capture_id:
            self._supervisor.end(Ending.CANCELLED if discard else Ending.STOPPED)

    def tick(self) -> None:
        for capture_id, (_, since) in list(self._undelivered.items()):
            if monotonic() - since > KEEP_UNDELIVERED_S:
                self.forget(capture_id)
        capture, supervisor = self.current, self._supervisor
        if capture is None or supervisor is None:
            return
        self._gc_room.make()
        finisher.finish_if_due(capture)
        if capture.done.is_set and not self._yielding.locked() and self._pace_is_checked(capture):
            self._undelivered[capture.request.id] = (capture.outcome, monotonic())
            if len(self._undelivered) > MAX_UNDELIVERED:
                self.forget(next(iter(self._undelivered)))
            self._deliver(capture.outcome)
            self._first_uncaptured_step = self._history.count + 1
            self.current = self._supervisor = None
            return
        if guard.failure:
            capture.end(Ending.AGENT_ERROR)
            capture.halt()
            if capture.thread_bound:
                self._interrupt.request()
            else:
                capture.leave_now()
        elif supervisor.tick():
            self._interrupt.request()
        if (progress := supervisor.progress()) is not None:
            self._link.send({"progress": progress})

    def next_tick_s(self) -> float:
        return float("inf") if self._supervisor is None else self._supervisor.next_tick_s()

    def redeliver(self) -> None:
        for outcome, _ in self._undelivered.values():
            self._deliver(outcome)

    def forget(self, capture_id: str) -> None:
        if capture_id in self._undelivered:
            self._undelivered.pop(capture_id)[0].close_files()

    def yield_to_user_profiler(self) -> bool:
        """Block a thread that is starting the job's own profiler, until our capture is over.

        Returns whether the capture had to be abandoned, with its session still open.
        """
        capture, began = self.current, perf_counter()
        if capture is None or capture.done.is_set or not capture.thread_bound:
            return False
        with self._yielding:
            try:
                if self._stop_recording(capture, Ending.USER_PROFILER):
                    capture.done.wait()
            finally:
                if not capture.done.is_set:
                    capture.recorder.abandon()
            capture.outcome.note_pause(began)
            capture.outcome.notes.append(
                f"The job's own profiler waited {(perf_counter() - began) * 1e3:.0f} ms "
                "for this capture to finish."
            )
        return not capture.done.is_set

    def on_failure(self) -> None:
        """The agent has switched itself off: stop recording, if this is the recording thread."""
        capture = self.current
        if capture is not None:
            capture.end(Ending.AGENT_ERROR)
            if not in_backward():
                capture.leave_now()

    def on_exit(self) -> None:
        """Deliver what has been recorded."""
        self._exiting = True
        capture = self.current
        if capture is not None:
            if not self._link.up:
                capture.end(Ending.CANCELLED)  # nobody to deliver it to
            if self._stop_recording(capture, Ending.PROCESS_EXITED):
                capture.done.wait(EXIT_WAIT_S)
            if capture.done.is_set:
                self._link.wait_until(lambda: self.current is None)

    def shut_down(self) -> bool:
        """Give up what is left, with no wait. Returns whether the profiler is out of use."""
        self._exiting = True
        capture = self.current
        if capture is None or capture.done.is_set:
            return True
        capture.end(Ending.PROCESS_EXITED)
        capture.halt()
        capture.leave_now()
        capture.recorder.remove_files()
        return not (capture.uses_profiler and capture.begun)

    def after_fork(self) -> bool:
        """In a new child. Returns whether it has inherited a running profiler."""
        self.backend.after_fork()
        for capture_id in list(self._undelivered):
            self.forget(capture_id)
        if (capture := self.current) is None:
            return False
        capture.after_fork()
        return capture.uses_profiler and capture.begun and not capture.done.is_set

    def _rest(self) -> None:
        threads.sleep(_REST_S)
        self._gc_room.make()

    def _stop_recording(self, capture: Capture, ending: Ending) -> bool:
        """Returns whether the recording thread has left the recorder in time."""
        capture.end(ending)
        capture.leave_now()
        steps_s = 3 * (self._history.typical_s() or 0) if ending is Ending.USER_PROFILER else 0
        return capture.left.wait(OTHER_THREAD_WAIT_S + min(steps_s, 10))

    def _pace_is_checked(self, capture: Capture) -> bool:
        self._pace_check = self._pace_check or PaceCheck(capture.outcome, self._history)
        return self._exiting or self._pace_check.is_over()

    def _on_interrupt(self) -> None:
        if self._supervisor is not None:
            self._supervisor.on_interrupt()

    def _deliver(self, outcome: Outcome) -> None:
        outcome.files = {file: kind for file, kind in outcome.files.items() if file.intact}
        self._link.send({"result": outcome.message()}, list(outcome.files))
