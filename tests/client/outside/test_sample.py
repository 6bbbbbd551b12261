"""`trigger --sample`, and all that can be done with its result."""

import json
import signal
import sys

import pytest

from profd import client
from profd.agent._shared import reasons
from profd.model import Invalid, Options, Selector, State
from tests.support.site import PROFCTL, eventually, spans_of

PROGRAM = """
import os, sys
from select import select
def wörk(): select([0], [], [])
def rest(): select([0], [], [])
def child(): select([0], [], [])
if not os.fork():
    child()
    os._exit(0)
print("ready", flush=True)
globals()[sys.argv[1]]()
"""


def start(site, function):
    path = site.root / 'a "b" ü.py'
    path.write_text(PROGRAM)
    job = site.start([sys.executable, "-IS", path, function], agent=False)
    job.expect("ready")
    return job


def sample(site, job):
    return site.json("trigger", "--pid", job.pid, "--sample", "--duration", "1s")


def test_a_process_and_its_fork_go_into_the_store_and_every_exporter(shared_site):
    site, job = shared_site, start(shared_site, "wörk")
    result = sample(site, job)
    assert result["state"] == "complete" and not site.client.processes()
    parent, child = sorted(result["targets"], key=lambda target: target["pid"] != job.pid)
    assert (parent["pid"], parent["steps"], parent["first_step"]) == (job.pid, 0, None)

    summary = site.json("summary", result["id"])
    assert not summary["ops"] and summary["verdict"]["kind"] == "host-code"
    lines = {(spot["function"], spot["line"]) for spot in summary["hotspots"]}
    assert {("wörk", 4), ("child", 6)} <= lines
    shown = site.profctl("show", result["id"]).stdout
    assert "stack samples from py-spy" in shown and 'wörk (a "b" ü.py:4)' in shown

    site.profctl("export", result["id"], "-o", site.root / "trace.json")
    owners = {s["name"].split()[0]: s["pid"] for s in spans_of(site.root / "trace.json")}
    assert (owners["wörk"], owners["child"]) == (job.pid, child["pid"])
    for name in ("html", "parquet", "perfetto", "speedscope"):
        [file, *_] = site.json("export", result["id"], "--format", name)["files"]
    frames = json.loads((site.root / file).read_text())["shared"]["frames"]
    assert {"name": "wörk", "file": str(site.root / 'a "b" ü.py'), "line": 4} in frames

    other = sample(site, start(site, "rest"))
    diff = site.json("diff", f"{result['id']}@{job.pid}", other["id"])
    changes = {change["name"].split()[0]: change for change in diff["changes"]}
    assert diff["sampled"] and changes["wörk"]["significance"] == "change"
    assert changes["wörk"]["delta_ms"] == pytest.approx(-1000, abs=100)
    assert "Each second" in site.profctl("diff", result["id"], other["id"]).stdout
    job.finish()


def test_ctrl_c_or_the_end_of_the_job_keeps_what_was_sampled(shared_site):
    site, job = shared_site, start(shared_site, "rest")
    command = [*PROFCTL, "trigger", "--pid", str(job.pid), "--sample", "--until-stopped"]
    for status in (0, 3):
        profctl = site.start([*command, "--timeout", "60s"], agent=False)
        eventually(lambda profctl=profctl: "Sampling" in profctl.stderr)
        sample(site, job)  # lasts long enough for the other profctl to get samples too
        if status:
            job.finish()
        else:
            profctl.process.send_signal(signal.SIGINT)
        assert profctl.process.wait(120) == status, profctl.stderr
    assert "It ended after" in profctl.stderr


def test_a_slow_worker_is_named(site):
    job = site.job("unprepared.loading", agent=False)
    advice = site.profctl("doctor", "--pid", job.pid, status=1).stdout
    assert "--attach" in advice and "--sample" in advice
    result = site.json("trigger", "--pid", job.pid, "--sample", "--duration", "1s")
    assert [target["pid"] for target in result["targets"]] == [job.pid]
    assert result["verdict"]["kind"] == "input-bound"
    assert result["verdict"]["where"].startswith("decode (")
    recorded = site.json("trigger", "--pid", job.pid, "--attach", "--pa", 3)
    assert "do not compare" in site.profctl("diff", result["id"], recorded["id"], status=2).stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--pid 9 --sample --pa 3", "--active-iters does not go with --sample"),
        ("--pid 9 --sample --detach", "cannot --detach"),
        ("--pid 9 --sample --attach", "Give one of them"),
        ("--job x --attach", "by --pid alone"),
        ("--pid 9 --hosts 127.0.0.1:1 --sample", "by --pid alone"),
    ],
)
def test_flags_that_make_no_sense_are_refused(shared_site, flags, words):
    assert words in shared_site.profctl("trigger", *flags.split(), status=2).stderr


def test_a_program_gets_the_capture_and_a_code_for_a_job_that_ended(shared_site, capfd):
    job, messages = start(shared_site, "rest"), []

    def end_the_job(message):
        messages.append(message)
        sample(shared_site, job)
        job.finish()

    options = Options(until_stopped=True, timeout_s=60)
    capture = client.sample(shared_site.client, job.pid, options, end_the_job)
    [target] = [target for target in capture.targets if target.pid == job.pid]
    assert (target.state, target.reason_code) == (State.PARTIAL, reasons.PROCESS_EXITED)
    assert shared_site.client.capture(capture.id) == capture
    assert "Sampling" in messages[0] and capfd.readouterr() == ("", "")


def test_a_program_cannot_pass_what_sampling_would_ignore(shared_site):
    job = start(shared_site, "rest")
    with pytest.raises(Invalid, match="active_iters does not apply"):
        client.sample(shared_site.client, job.pid, Options(active_iters=3))
    with pytest.raises(Invalid, match="by --pid alone"):
        client.sample(shared_site.client, Selector(jobs=("x",)))
    job.finish()


def test_the_verdict_names_what_blocks_an_event_loop(shared_site):
    job = shared_site.job("serving.asyncio", agent=False)
    job.ask("repeating")

    def verdict():
        found = shared_site.json("summary", sample(shared_site, job)["id"])["verdict"]
        return found if "event loop" in found["headline"] else None

    assert eventually(verdict)["where"].startswith("write_report (")
    job.finish()
