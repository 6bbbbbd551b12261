"""However and whenever a job ends, it ends as it would have."""

import signal
import subprocess
import sys

import pytest

from profd.model import State
from tests.support.site import AGENT_FILES

pytestmark = pytest.mark.recorders("kineto")


def in_phase(site, job, phase):
    options = {
        State.WAITING: {"wait": 10**5},
        State.WARMUP: {"warmup": 10**5},
        State.RECORDING: {"until_stopped": True},
        State.FINISHING: {"active_iters": 30},
    }[phase]
    return site.reach(site.trigger(job, **options), phase, steps=phase is State.RECORDING)


@pytest.mark.parametrize(
    ("phase", "result"),
    [
        (State.WAITING, State.FAILED),
        (State.WARMUP, State.FAILED),
        (State.RECORDING, State.PARTIAL),
        (State.FINISHING, State.COMPLETE),
    ],
)
def test_an_exit_keeps_its_status_and_delivers_what_there_is(site, guarded, phase, result):
    job = site.job("hazards.anything", "dense", env=guarded)
    capture = in_phase(site, job, phase)
    job.tell("exit 7")
    job.wait(7)
    [target] = site.result(capture, result).targets
    assert result is State.COMPLETE or "the job exited" in target.reason
    if result.has_result:
        assert site.counts(capture)["aten::mse_loss"] == target.steps


@pytest.mark.parametrize("phase", [State.RECORDING, State.FINISHING])
def test_an_exception_prints_only_its_own_traceback(site, phase):
    job = site.job("hazards.anything", "dense")
    capture = in_phase(site, job, phase)
    job.tell("fail")
    assert job.process.wait() == 1
    assert job.stderr.startswith("Traceback") and job.stderr.endswith("the job's own error\n")
    assert AGENT_FILES not in job.stderr
    assert site.client.wait(capture.id).state.has_result


@pytest.mark.parametrize(
    ("phase", "always_on"), [(State.RECORDING, "off"), (State.FINISHING, "auto")]
)
def test_sigterm_kills_at_once_and_the_capture_says_so(site, phase, always_on):
    env = {"TMPDIR": str(site.root), "PROFD_RECORDER": always_on}
    job = site.job("hazards.anything", "dense", env=env)
    capture = in_phase(site, job, phase)
    job.process.terminate()
    job.wait(-signal.SIGTERM)
    if always_on == "off":
        reason = site.result(capture, State.FAILED).targets[0].reason
        assert "process ended while recording" in reason
    else:
        [target] = site.result(capture, State.PARTIAL).targets
        assert (target.recorder, target.reason_code) == ("ring", "process_exited")


@pytest.mark.recorders("kineto", "ring")
def test_ctrl_c_in_a_window_interrupts_the_job(site):
    job = site.job("hazards.anything")
    capture = in_phase(site, job, State.RECORDING)
    job.process.send_signal(signal.SIGINT)
    assert job.process.wait() == -signal.SIGINT
    site.result(capture, State.PARTIAL)


def test_an_exit_that_cannot_wait_for_the_finisher_keeps_its_status(site, guarded):
    job = site.job("hazards.anything", "dense", env={**guarded, "TMPDIR": str(site.root)})
    job.ask("shorten profd.agent._capture.controller:EXIT_WAIT_S")
    capture = site.trigger(job, until=State.FINISHING, active_iters=60, shapes=True)
    job.tell("exit 7")
    job.wait(7)
    assert site.result(capture, State.PARTIAL).targets[0].recorder == "ring"


def test_a_recording_thread_that_ends_leaves_a_partial_result(site, guarded):
    job = site.job("hazards.short_lived_threads", env=guarded)
    for inline in (False, True):
        capture = site.trigger(job, until_stopped=True, inline_finish=inline)
        site.reach(capture, State.RECORDING, steps=2)
        job.ask("replace")
        assert "thread" in site.result(capture, State.PARTIAL).targets[0].reason
    site.trigger(job, until=State.RECORDING, until_stopped=True)
    job.finish()


def test_short_jobs_do_not_care_whether_there_is_a_daemon(site):
    code = "import profd.agent.auto, sys, time; time.sleep(float(sys.argv[1]))"
    for _ in range(3):
        command = [sys.executable, "-W", "error", "-X", "dev", "-c", code]
        jobs = [
            subprocess.Popen([*command, str(n / 10)], env=site.env, stderr=subprocess.PIPE)
            for n in range(10)
        ]
        site.kill_daemon()
        assert [(job.communicate()[1], job.returncode) for job in jobs] == [(b"", 0)] * 10
