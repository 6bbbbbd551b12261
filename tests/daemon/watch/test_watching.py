"""Rules and incidents inside the daemon, with a fake clock and fake agents."""

import json
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from profd.daemon._deaths.deaths import Deaths
from profd.daemon._deaths.vitals import Monitor
from profd.daemon._store.incidents import IncidentStore
from profd.daemon._store.postmortems import PostmortemStore
from profd.daemon._watch.auto_capture import AutoCapture
from profd.daemon._watch.incident_capture import IncidentCapture
from profd.daemon._watch.rules import Rules
from profd.daemon._watch.watching import MAX_ALARM_DELAY_S, IncidentRouter
from profd.model import Rule, Selector
from tests.daemon.captures.test_lifecycle import Daemon
from tests.daemon.fake_host import from_agent


class Watch(Daemon):
    """A daemon with one rule, which captures a slowdown."""

    def __init__(self, host, root):
        super().__init__(host, root)
        self.settings = SimpleNamespace(control_dir=root, rules=())
        self.rules = host.call(Rules, self.settings, self.bus)
        capturers = AutoCapture(self.registry, self.lifecycle), IncidentCapture(self.lifecycle)
        deaths = host.call(Deaths, PostmortemStore(root), self.lifecycle, self.bus, Monitor())
        self.router = IncidentRouter(
            self.registry, self.rules, IncidentStore(root), *capturers, deaths, self.bus
        )
        self.rule = self.add(Rule(slow_factor=2, capture_steps=2))

    def add(self, rule):
        return self.host.run(self.rules.add(rule, "detached", "local"))

    def job(self, pid, **status):
        agent = self.join(pid, **status)
        agent.connection.answers["get_status"] = {"status": {"role": "ROLE_TRAINER", **status}}
        self.host.call(self.router.on_join, agent)
        return agent

    def report(self, agent, kind):
        incident = {"kind": kind, "time": 1, "rules": [self.rule.id]}
        message = from_agent(caught={"number": 1, "incident": incident})
        self.host.call(self.router.on_message, agent, message, [])

    def incidents(self, **selector):
        return self.host.run(self.router.incidents(Selector(**selector), 0))


@pytest.fixture
def watch(fake_host, tmp_path):
    made = Watch(fake_host, tmp_path)
    yield made
    for capture_id in made.lifecycle.runs:
        made.store.unlock(capture_id)


def test_a_job_that_is_slow_to_arm_delays_no_other_jobs_alarm(watch, fake_host):
    silent, other = watch.job(1, job="a"), watch.job(2, job="b")
    silent.connection.answering.clear()
    watch.report(silent, "slowdown")
    watch.report(other, "hang")
    assert (watch.bus.counts["incident.hang"], watch.bus.counts["incident.slowdown"]) == (1, 0)
    assert [incident.kind for incident in watch.incidents(jobs=("b",))] == ["hang"]
    assert fake_host.clock.elapsed < 0.1
    assert watch.incidents(jobs=("a",))[0].capture_id in watch.lifecycle.runs


def test_ranks_that_report_a_slowdown_together_share_one_capture(watch, fake_host):
    ranks = [watch.job(pid, job="a", rank=pid) for pid in (1, 2)]
    fake_host.thread_s = 0.1
    for rank in ranks:
        watch.report(rank, "slowdown")
    first, second = watch.incidents()
    assert [first.capture_id] == [second.capture_id] == list(watch.lifecycle.runs)


def test_a_stalled_disk_holds_back_the_acknowledgement_but_not_the_alarm(watch, fake_host):
    agent, fake_host.thread_s = watch.job(1), 100
    watch.report(agent, "hang")
    fake_host.advance(MAX_ALARM_DELAY_S)
    assert (watch.bus.counts["incident.hang"], agent.connection.received("filed")) == (1, [])
    fake_host.advance(200)
    assert watch.bus.counts["incident.hang"] == len(agent.connection.received("filed")) == 1


def test_a_damaged_saved_rule_fails_alone(watch, fake_host, tmp_path):
    kept = [watch.add(Rule(hang_s=seconds)) for seconds in (10, 20)]
    saved = json.loads((file := tmp_path / "rules.json").read_text())
    saved["rules"][0]["rule"]["slow_factor"] = "fast"
    file.write_text(json.dumps(saved))
    with capture_logs() as log:
        assert fake_host.call(Rules, watch.settings, watch.bus).all() == kept
        file.write_text('{"x": ' + "[" * 100_000)
        assert fake_host.call(Rules, watch.settings, watch.bus).all() == []
    assert [(line["file"], line.get("rule")) for line in log] == [(str(file), 1), (str(file), None)]
