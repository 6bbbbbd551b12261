"""How a capture turned out: its state, its reason code, and the words that the user will read."""

from __future__ import annotations

from enum import Enum
from time import perf_counter
from typing import TYPE_CHECKING, Any

from profd.agent._process import guard
from profd.agent._process.pytorch import features
from profd.agent._shared import reasons

if TYPE_CHECKING:
    from profd.agent._capture.budget import Budget
    from profd.agent._plan.request import Request
    from profd.agent._plan.window import Window
    from profd.agent._process.descriptors import Descriptor
    from profd.agent._recorders.recorder import RecorderResult
    from profd.agent._shared.reasons import Reason


class Ending(Enum):
    """Why a window ended before its plan was fulfilled: the code, the cause, and what to try."""

    STOPPED = (reasons.STOPPED, "it was stopped", "")
    CANCELLED = (reasons.CANCELLED, "it was cancelled", "")
    TIMEOUT = (
        reasons.TIMEOUT,
        "the timeout of {timeout:g} s ran out",
        "Raise --timeout, or ask for fewer steps.",
    )
    NO_STEPS = (
        reasons.NO_STEPS,
        "the process called no optimizer, module or agent.step() in {first_step_timeout:g} s",
        "If it is still starting, try again or raise --timeout. Else call agent.step() in its "
        "loop, or use --duration.",
    )
    MEMORY_BUDGET = (
        reasons.MEMORY_BUDGET,
        "the memory budget of {budget:.0f} MB was reached",
        "Raise --max-memory, ask for fewer steps, or record less with --scopes.",
    )
    NO_MEMORY = (
        reasons.MEMORY_BUDGET,
        "the job is too close to its memory limit",
        "Ask for fewer steps, record less with --scopes, or use --sample.",
    )
    TOO_LONG = (
        reasons.TOO_LONG,
        "it holds as many events as can be read back",
        "Ask for fewer steps, or record less with --scopes.",
    )
    STALLED = (
        reasons.NO_STEPS,
        "no operator ran",
        "`profctl stacks` shows all its threads, and compares its ranks.",
    )
    USER_PROFILER = (
        reasons.USER_PROFILER,
        "the job is running its own profiler",
        "Try again once that has finished.",
    )
    PROCESS_EXITED = (reasons.PROCESS_EXITED, "the job exited", "")
    THREAD_ENDED = (reasons.THREAD_ENDED, "the thread that was taking steps ended", "")
    AGENT_ERROR = (
        reasons.AGENT_ERROR,
        "the agent switched itself off after an error ({failure})",
        "The job is unharmed. Please report this.",
    )


_NO_REASON = ("", "")


class Outcome:
    def __init__(self, request: Request) -> None:
        self.ending: Ending | None = None
        """The first reason that was given for ending the window."""
        self.discarded = False
        self.out_of_memory = False
        """The trace was dropped, because there was no room to finish it."""
        self.has_trace = False
        self.slowdown_advice = ""
        self.source = self.recorder = ""
        self.start_ms = self.stop_ms = self.pause_ms = 0.0
        self.normal_step_s: float | None = None
        self.stalled_in = ""
        """Where the job was, if it had stopped taking steps."""
        self.notes: list[str] = []
        self.files: dict[Descriptor, str] = {}
        """The artifacts, and the kind of each."""
        self._request = request
        self._budget_bytes = 0
        self._result: dict[str, Any] | None = None

    def end(self, ending: Ending, stalled_in: str = "") -> None:
        if self.ending is None:
            self.stalled_in = stalled_in or self.stalled_in
        self.ending = self.ending or ending
        self.discarded = self.discarded or ending is Ending.CANCELLED

    def note_pause(self, since: float) -> None:
        """The job has been waiting for the agent since this reading of `perf_counter`."""
        self.pause_ms = max(self.pause_ms, (perf_counter() - since) * 1e3)

    def conclude(self, window: Window, recording: RecorderResult, budget: Budget) -> None:
        self._budget_bytes = budget.limit
        if self.out_of_memory or (self.ending is Ending.MEMORY_BUDGET and budget.set_by_job):
            self.ending = Ending.NO_MEMORY
        state, reason = self._classify(window, recording)
        result = _state_fields(state, reason)
        if has_trace := state in ("COMPLETE", "PARTIAL"):
            steps = window.steps
            result.update(first_step=steps[0].number, last_step=steps[-1].number, steps=len(steps))
            self._add_notes(window, recording)
        self.slowdown_advice = recording.slowdown_advice if has_trace else ""
        self._result, self.has_trace = result, has_trace

    def close_files(self) -> None:
        files, self.files = self.files, {}
        for file in files:
            file.close()

    def message(self) -> dict[str, Any]:
        """The `Result` message for the daemon."""
        code, cause, advice = Ending.AGENT_ERROR.value
        crashed = f"No trace: {cause.format(failure=guard.failure)} {advice}"
        normal = self.normal_step_s
        return {
            "capture_id": self._request.id,
            "artifacts": list(self.files.values()),
            "target": {
                **(self._result or _state_fields("FAILED", (code, crashed))),
                "step_source": self.source,
                "recorder": self.recorder,
                "start_ms": self.start_ms,
                "stop_ms": self.stop_ms,
                "pause_ms": self.pause_ms,
                "normal_step_ms": None if normal is None else normal * 1e3,
                "notes": self.notes,
            },
        }

    def _classify(self, window: Window, recording: RecorderResult) -> tuple[str, Reason]:
        steps = len(window.steps)
        if self.discarded:
            return "CANCELLED", _NO_REASON
        if self.out_of_memory:
            return "FAILED", self._explain("The trace was dropped")
        if self.source == "clock" and self.stalled_in and recording.empty:
            self.ending = Ending.STALLED
            return "FAILED", self._explain("Nothing was recorded")
        if recording.abandoned:
            self.ending = Ending.USER_PROFILER
        if recording.abandoned or not steps or not (recording.files or recording.failure):
            return "FAILED", self._explain("Nothing was recorded")
        if recording.failure is not None:
            return "FAILED", recording.failure
        if window.was_cut:
            return "PARTIAL", self._explain("Only part of a step is recorded")
        open_ended = window.plan.active is None and window.plan.duration_ns is None
        if not (window.fulfilled or (open_ended and self.ending is Ending.STOPPED)):
            count = f"{steps} step{'s' * (steps != 1)}"
            return "PARTIAL", self._explain(f"The window ended after {count}")
        return ("COMPLETE", _NO_REASON) if recording.gap is None else ("PARTIAL", recording.gap)

    def _explain(self, effect: str) -> Reason:
        code, cause, advice = (self.ending or Ending.AGENT_ERROR).value
        cause = cause.format(
            timeout=self._request.timeout_s,
            first_step_timeout=self._request.first_step_timeout_s,
            budget=self._budget_bytes / 2**20,
            failure=guard.failure,
        )
        where = f" The job was taking no steps, in {self.stalled_in}." if self.stalled_in else ""
        if where and self.ending is Ending.TIMEOUT:
            advice = Ending.STALLED.value[2]
        return code, f"{effect}: {cause}.{where} {advice}".rstrip()

    def _add_notes(self, window: Window, recording: RecorderResult) -> None:
        wanted, first = window.plan.start_step, window.steps[0].number
        if wanted is not None and first != wanted:
            self.notes.append(f"Recording began at step {first}: it was too late for {wanted}.")
        if recording.inline_reason:
            self.notes.append(
                f"The profiler was stopped on the training thread, which paused the job for "
                f"{self.stop_ms:.0f} ms: {recording.inline_reason}."
            )
        # Where it mattered, the hand-off has had its note.
        self.notes += [*recording.notes, *features.switched_off(leave_out=[features.HAND_OFF])]
        if self.source == "clock":
            self.notes.append("The process takes no steps, so the whole window counts as one.")


def _state_fields(state: str, reason: Reason) -> dict[str, Any]:
    return {"state": f"STATE_{state}", "reason_code": reason[0], "reason": reason[1]}
