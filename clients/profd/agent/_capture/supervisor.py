"""Watches a capture from the link thread, and ends it at its timeout or its memory budget.

It also finds steps for a job that has no optimizer. None of this needs the daemon, so a window ends
on time even if the daemon has died.
"""

from __future__ import annotations

import sys
from itertools import count, pairwise
from time import monotonic
from typing import Any

from profd.agent._capture.capture import LIGHT_TICK_S, TICK_S, Capture
from profd.agent._capture.outcome import Ending
from profd.agent._plan.window import Phase
from profd.agent._process import guard, stacks, threads
from profd.agent._process.patches import Patches
from profd.agent._recorders import module_calls, module_spans
from profd.agent._shared.stall import stall_threshold_s
from profd.agent._steps.history import History

_PROGRESS_S = 0.2
_HEARTBEAT_S = 1.0
_CLOCK_AFTER_S = 1.5
_SETTLED = 4
"""The steps before this one may be long because the job is starting."""
_STEPS_ARE_OVER_S = 10.0
"""With no step for this long, a time window stops waiting for one."""


class Supervisor:
    def __init__(self, capture: Capture, history: History) -> None:
        self._capture = capture
        self._request = capture.request
        self._history = history
        self._armed_at = monotonic()
        self._forward_steps: module_spans.ForwardSteps | None = None
        self._forward_patches = Patches()
        self._step_numbers = count()
        """For forward and clock steps, which the history does not count."""
        self._last_progress: tuple[str, int, float] = ("", 0, 0.0)
        self._main_thread = threads.main_ident()
        starts = (mark[1] for mark in history.marks(_SETTLED, 0))  # `steps` makes many objects
        longest = max((end - start for start, end in pairwise(starts)), default=0)
        limit = min(_STEPS_ARE_OVER_S, capture.request.timeout_s / 4)
        self._long_step_s = 1.5e-9 * longest if 1.5e-9 * longest <= limit else 0
        """A step that evaluates or saves may be under way. If those are short, it is awaited."""
        capture.observers.spans.patches.on_undo(self._forward_patches.undo)

    def tick(self) -> bool:
        """Returns whether the main thread should be interrupted, to call `on_interrupt`."""
        capture = self._capture
        if capture.left.is_set:
            return False
        capture.observers.poll(capture.tid)
        step_s = capture.last_step_s() or self._history.typical_s()
        capture.budget.measure(step_s, begun=bool(capture.started_at))
        self._enforce_limits()
        self._look_for_forward_steps()
        if not capture.thread_bound:
            self.on_interrupt()
            return False
        clock_step, must_leave = self._clock_step_is_due(), self._must_leave()
        if must_leave and (not clock_step or capture.budget.is_exceeded()):
            capture.halt()  # the recording thread may be in C, where it cannot be interrupted
        return clock_step or (must_leave and capture.thread == self._main_thread)

    def next_tick_s(self) -> float:
        recording = self._capture.phase is Phase.RECORDING and not self._capture.left.is_set
        return LIGHT_TICK_S if recording and self._request.is_light else TICK_S

    def on_interrupt(self) -> None:
        """Runs on the main thread, wherever it happened to be, or on ours if any will do."""
        if not self._capture.can_interrupt(sys._getframe()):
            return
        if self._clock_step_is_due():
            if self._history.count and not self._capture.thread:
                self._capture.outcome.stalled_in = self._stalled_in()
            self._capture.boundary("clock", next(self._step_numbers))
        elif self._must_leave():
            self._capture.leave_now()

    def progress(self) -> dict[str, Any] | None:
        """A `Progress` message, if one is due."""
        capture, now = self._capture, monotonic()
        phase, steps = capture.phase, len(capture.window.steps)
        over = capture.left.is_set or phase in (Phase.DRAINING, Phase.DONE)
        state = "FINISHING" if over else phase.name
        last_state, last_steps, last_time = self._last_progress
        interval = _PROGRESS_S if steps != last_steps else _HEARTBEAT_S
        if state == last_state and now - last_time < interval:
            return None
        self._last_progress = (state, steps, now)
        return {
            "capture_id": self._request.id,
            "state": f"STATE_{state}",
            "steps": steps,
            "first_chunks": capture.recorder.first_chunks(),
            "stalled_in": "" if capture.left.is_set else self._stalled_in(),
        }

    def end(self, ending: Ending) -> None:
        """End the window, and note where the job is if it has stalled."""
        self._capture.end(ending, self._stalled_in())

    def _enforce_limits(self) -> None:
        capture, request = self._capture, self._request
        waited = monotonic() - self._armed_at
        if guard.failure:
            self.end(Ending.AGENT_ERROR)
        elif capture.ending is not None:
            capture.end(capture.ending)  # again, as the first call may have raced with a boundary
        elif not self._has_begun_stepping() and waited > request.first_step_timeout_s:
            self.end(Ending.NO_STEPS)
        elif waited > request.timeout_s:
            self.end(Ending.TIMEOUT)
        elif capture.budget.is_exceeded():
            self.end(Ending.MEMORY_BUDGET)
        elif capture.recorder.is_full():
            self.end(Ending.TOO_LONG)
        elif not capture.thread_bound and self._stalled() and capture.its_only_thread_has_ended():
            self.end(Ending.THREAD_ENDED)

    def _has_begun_stepping(self) -> bool:
        awaits_optimizer = self._forward_steps is not None and self._forward_steps.seen
        return bool(self._capture.thread or self._history.count or awaits_optimizer)

    def _look_for_forward_steps(self) -> None:
        """With no optimizer at work, as in inference or validation, count the model's calls."""
        capture = self._capture
        if capture.thread:
            if capture.source != "forward":
                self._forward_patches.undo()
        elif self._forward_steps is None and self._request.plan.start_step is None:
            idle = self._history.since_s()
            patience = max(self._stall_threshold_s(), self._long_step_s)
            if idle is None or (idle > patience and self._history.typical_s()):
                self._forward_steps = module_spans.ForwardSteps(
                    lambda: capture.boundary("forward", next(self._step_numbers)),
                    any_thread=not capture.thread_bound,
                )
                problem = module_calls.observe(self._forward_patches, self._forward_steps.before)
                if problem and problem not in capture.outcome.notes:
                    capture.outcome.notes.append(problem)
                if capture.left.is_set:  # the finisher may have removed the hooks already
                    self._forward_patches.undo()

    def _clock_step_is_due(self) -> bool:
        """A loop of bare operators or graph replays has no steps, so a time window is one step."""
        capture, plan = self._capture, self._request.plan
        idle = capture.since_boundary_s()
        if capture.thread:
            if capture.source != "clock":
                return False
            if capture.phase is not Phase.RECORDING or capture.ending is not None:
                return True
            return plan.duration_ns is not None and idle * 1e9 >= plan.duration_ns
        forward = self._forward_steps
        patience = min(_STEPS_ARE_OVER_S, self._request.timeout_s / 2)
        since_step = self._history.since_s()
        steps_are_over = since_step is None or since_step > max(patience, self._stall_threshold_s())
        no_steps = forward is not None and not forward.seen and steps_are_over
        return no_steps and plan.active is None and idle > _CLOCK_AFTER_S

    def _must_leave(self) -> bool:
        """Whether recording has to stop on a thread that may not reach a boundary soon."""
        capture = self._capture
        urgent = (Ending.AGENT_ERROR, Ending.USER_PROFILER, Ending.TOO_LONG)
        if capture.ending in urgent or capture.budget.is_exceeded():
            return capture.ending is not None
        return (capture.ending is not None or capture.phase is Phase.DRAINING) and self._stalled()

    def _stall_threshold_s(self) -> float:
        return stall_threshold_s(self._capture.last_step_s() or self._history.typical_s())

    def _stalled(self) -> bool:
        return self._capture.since_boundary_s() > self._stall_threshold_s()

    def _stalled_in(self) -> str:
        if self._capture.source == "clock" or not self._stalled():
            return ""
        thread = self._capture.thread or self._history.thread or self._main_thread
        return stacks.describe(stacks.stack_of(thread))
