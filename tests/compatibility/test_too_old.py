"""A peer that is too old is told what to restart, and its job is unharmed."""

import shutil
from pathlib import Path

import profd.agent
from profd.model import Rule
from tests.support.site import eventually


def test_a_job_with_a_too_old_agent_is_listed_and_left_alone(site, release):
    site.client.add_rule(Rule(slow_s=1e-3))
    job = site.job("upgraded.train", agent=False, env=release.job_env | {"PROFD_JOB": "bert"})
    [process] = eventually(site.client.processes)
    assert process.pid == job.pid and "Restart the job" in process.refusal
    for command in (("trigger", "--pid", job.pid), ("steps", "--job", "bert")):
        refusal = " ".join(site.profctl(*command, status=1).stderr.split())
        assert "its agent is too old for this daemon. Restart the job" in refusal
    assert site.json("stacks", "--pid", job.pid)["processes"][0]["source"] == "py-spy"

    shutil.rmtree(release.agent)  # an upgrade replaces its files
    shutil.copytree(Path(profd.agent.__file__).parent, release.agent)
    job.ask("decorate")
    assert job.ask("load fork") == job.ask("load spawn") == [0, 1, 2, 3]
    job.finish()
    eventually(lambda: site.client.processes() == [])
    assert site.client.incidents() == site.client.captures() == []


def test_a_too_old_daemon_takes_no_capture_and_can_be_replaced(site, release):
    site.profctl("daemon", "start", env=release.env)
    job = site.job("basic.train")
    for command in (("trigger", "--last", 3), ("goodput",)):
        refusal = " ".join(site.profctl(*command, "--pid", job.pid, status=1).stderr.split())
        assert "daemon is too old for this. Run `profctl daemon stop`" in refusal
    site.profctl("daemon", "stop")
    assert site.json("trigger", "--pid", job.pid, "--last", 3)["state"] == "complete"
    job.finish()
