"""The agent of release 0.1.0 sends no reason codes and no gauges, and the daemon supplies them."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from profd.agent._link import reasons
from profd.model import Busy, State
from tests.daemon.fake_host import from_agent
from tests.support.fake_agent import FakeAgent
from tests.support.site import ROOT

RELEASED_RESULTS = {
    "The window ended after 1 step: it was stopped.": reasons.STOPPED,
    "Nothing was recorded: it was cancelled.": reasons.CANCELLED,
    "Only part of a step is recorded: the timeout of 2 s ran out. The job was taking no steps, "
    "in f (a: the job exited.py:1).": reasons.TIMEOUT,
    "Nothing was recorded: the process called no optimizer, module or agent.step() in 15 s.": (
        reasons.NO_STEPS
    ),
    "The window ended after 9 steps: the memory budget of 1 MB was reached.": reasons.MEMORY_BUDGET,
    "Nothing was recorded: the job is running its own profiler.": reasons.USER_PROFILER,
    "The window ended after 2 steps: the job exited.": reasons.PROCESS_EXITED,
    "Nothing was recorded: the thread that was taking steps ended.": reasons.THREAD_ENDED,
    "No trace: the agent switched itself off after an error (E: it was stopped)": (
        reasons.AGENT_ERROR
    ),
    "The trace was dropped, because finishing it could have crashed the job: a collective": (
        reasons.COLLECTIVE_PENDING
    ),
    "The trace is lost: No space left on device.": reasons.SAVE_FAILED,
    "CUPTI's buffers filled up, so later kernels are missing.": reasons.DEVICE_BUFFERS_FULL,
    "Something else.": reasons.UNKNOWN,
    "": "",
}
RELEASED_REFUSALS = [
    ("busy", "capture 3fa85f64 is still running in it", reasons.CAPTURE_RUNNING),
    ("busy", "it is exiting", reasons.PROCESS_EXITED),
    ("busy", "it is running its own profiler", reasons.USER_PROFILER),
    ("refusal", "its agent switched itself off after an error (E)", reasons.AGENT_ERROR),
    ("refusal", "its agent cannot open a file (Too many open files)", reasons.AGENT_ERROR),
    ("refusal", "it has not imported torch. If it is still starting", reasons.UNSUPPORTED),
    ("refusal", "it was forked in the middle of a capture, and the", reasons.UNSUPPORTED),
    ("refusal", "its torch was built without Kineto, the profiler's", reasons.UNSUPPORTED),
    ("refusal", "something else", reasons.UNKNOWN),
]


@pytest.mark.parametrize(("sentence", "code"), RELEASED_RESULTS.items())
def test_each_released_reason_gets_its_code(sentence, code):
    target = from_agent(result={"target": {"reason": sentence}}).result.target
    assert (target.reason, target.reason_code) == (sentence, code)


@pytest.mark.parametrize(("field", "sentence", "code"), RELEASED_REFUSALS)
def test_each_released_refusal_gets_its_code(field, sentence, code):
    assert from_agent(armed={field: sentence}).armed.reason_code == code


def test_what_a_later_agent_sends_is_kept():
    target = {"reason": "Nothing was recorded: it was stopped.", "reason_code": "later"}
    assert from_agent(result={"target": target}).result.target.reason_code == "later"
    armed = {"busy": "it is exiting", "reason_code": "later"}
    assert from_agent(armed=armed).armed.reason_code == "later"
    status = {"memory_bytes": 1, "gauges": [{"name": "memory_bytes", "value": 2}]}
    assert [gauge.value for gauge in from_agent(status=status).status.gauges] == [2]


@pytest.mark.parametrize("kind", ["hello", "status", "armed", "result", "steps", "progress"])
def test_upgrading_never_changes_the_kind_of_a_message(kind):
    assert from_agent(**{kind: {}}).WhichOneof("body") == kind


def test_the_daemon_upgrades_both_answers_and_results(site):
    site.client.info()
    with FakeAgent(site.settings.agent_socket) as agent, ThreadPoolExecutor() as pool:
        agent.answers["arm"] = {"armed": {"busy": "capture 3fa85f64 is still running in it"}}
        refused = pool.submit(site.trigger, os.getpid())
        agent.serve(until="arm")
        with pytest.raises(Busy, match="profctl stop"):
            refused.result()

        agent.answers["arm"] = {"armed": {}}
        armed = pool.submit(site.trigger, os.getpid())
        capture_id = agent.serve(until="arm")["capture_id"]
        capture = armed.result()
        target = {"state": "STATE_FAILED", "reason": "Nothing was recorded: the job exited."}
        agent.send(result={"capture_id": capture_id, "target": target})
        assert site.result(capture, State.FAILED).targets[0].reason_code == reasons.PROCESS_EXITED


def test_the_manual_lists_every_reason_code():
    section = (ROOT / "docs/troubleshooting.md").read_text().partition("## Reason codes")[2]
    codes = [value for name, value in vars(reasons).items() if name.isupper()]
    assert codes and [code for code in codes if f"`{code}`" not in section] == []
