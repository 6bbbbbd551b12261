"""A capture and its supervisor on a fake clock, with a recorder that is not Kineto.

The test's thread plays both the training thread and the link thread.
"""

import re

import pytest
import torch

from profd.agent._capture import budget
from profd.agent._capture.capture import Capture
from profd.agent._capture.outcome import Ending
from profd.agent._capture.supervisor import Supervisor
from profd.agent._plan.request import parse_request
from profd.agent._process import guard, limits, threads
from profd.agent._process.descriptors import Descriptor
from profd.agent._recorders.recorder import RecorderResult
from profd.agent._shared import reasons
from profd.agent._steps.history import History

MB = 1 << 20
MODULE_CALL = torch.nn.Module.__call__.__code__


class FakeRecorder:
    """Its own backend too. It notes the calls that change its state."""

    name = "fake"
    uses_profiler = True
    growth_factor = 0

    def __init__(self):
        self.calls = []
        self.bytes = self.warmup = 0
        self.can_start = self.interruptible = self.drained = True
        self.halted = False
        self.recording = RecorderResult()
        for name in ("resume", "pause", "leave"):
            setattr(self, name, lambda *_, name=name: self.calls.append(name))

    def new_recorder(self, request, log):
        return self

    def arm(self, patches):
        pass

    def default_warmup(self):
        return self.warmup

    def start(self):
        self.calls.append("start")
        return self.can_start

    def memory(self):
        return 0, self.bytes

    def is_full(self):
        return False

    def first_chunks(self):
        return []

    def halt(self):
        self.halted = True
        return True

    def can_switch(self):
        return True

    def can_leave(self, overdue):
        return self.drained or overdue

    def can_interrupt(self, frame):
        return self.interruptible

    def finish(self, keep):
        if keep():
            self.recording.files[Descriptor.in_memory("fake")] = "fake"
        return self.recording


class Run:
    def __init__(self, clock):
        self.clock, self.recorder, self.history = clock, FakeRecorder(), History()
        self.resident = 100 * MB

    def arm(self, timeout_s=60, first_step_timeout_s=30, **options):
        timeouts = {"timeout_s": timeout_s, "first_step_timeout_s": first_step_timeout_s}
        request = parse_request({"capture_id": "a", "options": options, **timeouts})
        self.capture = Capture(request, self.recorder)
        self.supervisor = Supervisor(self.capture, self.history)
        self.capture.arm()

    def steps(self, count, seconds=0.1, grow=0):
        for _ in range(count):
            self.clock.advance(seconds)
            self.recorder.bytes += grow
            self.history.advance()
            if hasattr(self, "capture"):
                self.capture.boundary("optimizer", self.history.count)
                self.tick()

    def tick(self, after=0):
        """Returns whether the supervisor interrupted the training thread."""
        self.clock.advance(after)
        if interrupt := self.supervisor.tick():
            self.supervisor.on_interrupt()
        return interrupt

    def result(self):
        assert self.capture.left.is_set and self.capture.done.wait()
        message = self.capture.outcome.message()
        self.artifacts = message["artifacts"]
        return message["target"]

    def ends(self):
        target = self.result()
        return target["state"][6:].lower(), target["reason_code"], target.get("steps", 0)


@pytest.fixture
def run(clock, monkeypatch):
    made = Run(clock)
    monkeypatch.setattr(budget, "resident_bytes", lambda: made.resident)
    monkeypatch.setattr(limits, "peak_resident_bytes", lambda: 300 * MB)
    # Under xdist, tests may run on another thread than the main one.
    monkeypatch.setattr(threads, "main_ident", threads.get_ident)
    monkeypatch.setattr(guard, "failure", "")
    yield made
    made.capture.end(Ending.CANCELLED)
    made.capture.leave_now()
    made.capture.done.wait()
    made.capture.outcome.close_files()
    assert torch.nn.Module.__call__.__code__ is MODULE_CALL, "a patch has outlived the capture"


def test_any_recorder_is_driven_through_the_window_and_its_files_are_delivered(run):
    run.recorder.warmup = 1
    run.arm(active_iters=2, repeat=2)
    run.steps(8)
    assert run.recorder.calls == ["start", "pause", "resume", "pause", "resume", "pause", "leave"]
    assert run.ends() == ("complete", "", 4)
    assert run.artifacts == ["fake", "spans"]


@pytest.mark.parametrize(
    ("field", "state", "artifacts"), [("failure", "FAILED", 0), ("gap", "PARTIAL", 2)]
)
def test_a_recorders_problem_becomes_the_reason(run, field, state, artifacts):
    setattr(run.recorder.recording, field, ("its_code", "Its sentence."))
    run.arm(active_iters=1)
    run.steps(3)
    target = run.result()
    assert (target["state"], target["reason_code"]) == (f"STATE_{state}", "its_code")
    assert (target["reason"], len(run.artifacts)) == ("Its sentence.", artifacts)


def test_a_recorder_that_cannot_start_blames_the_jobs_profiler(run):
    run.recorder.can_start = False
    run.arm(active_iters=1)
    run.steps(1)
    assert run.ends() == ("failed", reasons.USER_PROFILER, 0)


def test_a_process_with_no_steps_fails_at_the_first_step_timeout(run):
    run.arm(active_iters=1, first_step_timeout_s=5)
    run.tick(after=4.9)
    assert run.capture.ending is None
    run.tick(after=0.2)
    assert run.ends() == ("failed", reasons.NO_STEPS, 0)
    assert run.recorder.calls == []


def test_a_job_that_has_taken_steps_gets_the_whole_timeout(run):
    run.steps(5)
    run.arm(active_iters=1, first_step_timeout_s=5, timeout_s=20)
    run.tick(after=19.9)
    assert run.capture.ending is None
    run.tick(after=0.2)
    assert run.ends() == ("failed", reasons.TIMEOUT, 0)
    assert re.search(r"taking no steps, in \S*tick \(", run.result()["reason"])


def test_the_timeout_keeps_the_steps_so_far_and_interrupts_no_running_job(run):
    run.arm(active_iters=100, timeout_s=1.05)
    run.steps(11)
    assert run.capture.ending is Ending.TIMEOUT and "leave" not in run.recorder.calls
    run.steps(2)
    assert run.ends() == ("partial", reasons.TIMEOUT, 11)
    assert "taking no steps" not in run.result()["reason"]


@pytest.mark.parametrize(("step_s", "threshold_s"), [(0.1, 1), (2, 6)])
def test_a_job_is_interrupted_to_stop_only_once_it_has_stalled(run, step_s, threshold_s):
    run.arm(active_iters=100)
    run.steps(3, step_s)
    run.supervisor.end(Ending.STOPPED)
    assert not run.tick(after=threshold_s - 0.01)
    assert run.tick(after=0.02)
    assert run.ends() == ("partial", reasons.STOPPED, 2)


def test_a_thread_is_not_stopped_where_the_recorder_forbids_it(run):
    run.recorder.interruptible = False
    run.arm(active_iters=1)
    run.steps(2)
    assert run.tick(after=5) and not run.capture.left.is_set
    run.recorder.interruptible = True
    run.tick()
    assert run.ends() == ("complete", "", 1)


def test_the_window_ends_before_the_step_that_would_exceed_the_budget(run):
    run.arm(active_iters=100, max_memory_bytes=10 * MB)
    run.steps(1)
    run.steps(3, grow=3 * MB)
    run.steps(1)
    assert run.ends() == ("partial", reasons.MEMORY_BUDGET, 3)


def test_one_step_that_exceeds_the_budget_is_cut_at_once(run):
    run.arm(active_iters=100, max_memory_bytes=10 * MB)
    run.steps(1)
    run.recorder.bytes = 9 * MB
    assert not run.tick()
    run.recorder.bytes = 11 * MB
    assert run.tick()
    assert run.ends() == ("partial", reasons.MEMORY_BUDGET, 1)
    assert run.result()["reason"].startswith("Only part of a step")


def test_a_steps_activations_are_no_growth_but_a_rising_low_point_is(run):
    run.steps(5)
    run.arm(active_iters=100, max_memory_bytes=50 * MB)
    for low_mb in (100, 100, 100, 120, 140, 160, 160):
        run.resident = 300 * MB
        run.tick(after=0.05)
        run.resident = low_mb * MB
        run.steps(1, 0.05)
        assert run.capture.ending is None or low_mb > 120
    assert run.capture.ending is Ending.MEMORY_BUDGET


def test_steps_that_each_end_larger_are_growth_even_below_the_earlier_peak(run):
    run.steps(5)
    run.arm(active_iters=100, max_memory_bytes=100 * MB)
    for size_mb in (100, 140, 180, 220):
        run.resident = size_mb * MB
        run.steps(1, 0.05)
    assert run.ends() == ("partial", reasons.MEMORY_BUDGET, 2)


def test_a_thread_that_cannot_be_interrupted_is_halted_and_its_last_step_left_out(run):
    run.recorder.interruptible = False
    run.arm(active_iters=3, max_memory_bytes=50 * MB)
    run.steps(3)
    run.resident = 360 * MB
    run.tick(after=0.01)
    assert run.recorder.halted and not run.capture.left.is_set
    run.steps(2)
    assert run.ends() == ("partial", reasons.MEMORY_BUDGET, 2)


def test_a_recorder_that_has_not_drained_stays_paused_for_a_limited_time(run):
    run.recorder.drained = False
    run.arm(active_iters=1)
    run.steps(100)
    assert run.recorder.calls == ["start", "resume", "pause"]
    run.steps(5)
    assert run.ends() == ("complete", "", 1)


def test_a_time_window_waits_out_a_short_stall_before_it_uses_the_clock(run):
    run.recorder.recording.empty = True
    run.steps(5)
    run.arm(duration_s=1)
    assert not (run.tick(after=2) or run.tick(after=7.9))
    assert run.tick(after=0.2) and run.tick(after=1) and run.tick()
    assert run.ends() == ("failed", reasons.NO_STEPS, 0)
    assert "no operator ran. The job was taking no steps, in " in run.result()["reason"]


def test_a_cancelled_capture_delivers_no_file(run):
    run.arm(until_stopped=True)
    run.steps(3)
    run.supervisor.end(Ending.CANCELLED)
    run.steps(2)
    assert (run.ends(), run.artifacts) == (("cancelled", "", 0), [])


def test_a_time_window_on_a_loop_with_no_steps_is_one_step_of_that_length(run):
    run.arm(duration_s=4)
    assert not run.tick(after=1.4)
    assert run.tick(after=0.2) and run.capture.source == "clock"
    assert not run.tick(after=3.9)
    assert run.tick(after=0.2) and run.tick()
    assert run.ends() == ("complete", "", 1)
    assert run.capture.last_step_s() == pytest.approx(4.1)


def test_model_calls_become_steps_only_when_the_optimizer_has_stalled(run):
    model = torch.nn.Linear(1, 1)

    def evaluate():
        for _ in range(10):
            model(torch.zeros(1))

    run.steps(5)
    run.arm(active_iters=2)
    run.tick(after=0.9)
    evaluate()
    assert run.capture.source == ""
    run.tick(after=0.2)
    evaluate()
    assert run.ends() == ("complete", "", 2) and run.capture.source == "forward"


def test_progress_is_sent_on_a_change_of_state_and_otherwise_rarely(run):
    def progress(after=0):
        run.clock.advance(after)
        message = run.supervisor.progress()
        return message and (message["state"][6:], message["steps"], bool(message["stalled_in"]))

    run.arm(active_iters=100)
    assert (progress(), progress(0.9)) == (("WAITING", 0, False), None)
    run.steps(1, 0.01)
    assert progress() == ("RECORDING", 0, False)
    run.steps(2, 0.05)
    assert (progress(), progress(0.11)) == (None, ("RECORDING", 2, False))
    assert (progress(0.9), progress(0.11)) == (None, ("RECORDING", 2, True))


def test_an_error_in_the_agent_stops_the_recording_at_once(run):
    run.arm(active_iters=100)
    run.steps(3)
    guard.failure = "ValueError: planted"
    assert run.tick()
    assert run.ends() == ("partial", reasons.AGENT_ERROR, 2)
    assert "planted" in run.result()["reason"]


@pytest.mark.parametrize("warmup", [0, 1])
def test_an_open_window_that_began_during_start_up_has_the_steps_that_follow(run, warmup):
    run.recorder.warmup = warmup
    run.arm(until_stopped=True)
    for _ in range(4):
        run.tick(after=1)
    assert (run.capture.source, run.recorder.calls[-1]) == ("clock", "resume")
    run.steps(30)
    run.supervisor.end(Ending.STOPPED)
    run.steps(2)
    target = run.result()
    assert (target["step_source"], target["steps"]) == ("optimizer", 30 - warmup)
    assert "still starting" in str(target["notes"]) and "no steps" not in str(target["notes"])
