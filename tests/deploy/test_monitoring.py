"""The alert rules and the dashboard."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from profd._diagnosis import devices
from profd.agent._steps.gauges import GAUGES
from profd.daemon._api.collector import Snapshot
from profd.model import Gauge, Process
from tests.support.cluster import program
from tests.support.site import ROOT

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"
CASES = Path(__file__).with_name("alerts_test.yaml")


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dashboard_queries():
    """As Grafana sends them."""
    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [each["expr"] for each in (*targets, *dashboard["annotations"]["list"])]
    values = {"__rate_interval": "1m"}
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            queries.append(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])
            values[variable["name"]] = variable["allValue"]
    return [re.sub(r"\$(\w+)", lambda found: values[found[1]], query) for query in queries]


@pytest.fixture
def samples():
    """Of a daemon that has seen no event yet, and whose one trainer has every gauge."""
    gauges = tuple(Gauge(name=name, value=1) for name in (*GAUGES, *devices.DESCRIPTIONS))
    trainer = Process(step_ms=1, since_step_s=1, data_wait_share=0, gauges=gauges)
    snapshot = Snapshot(
        version="1",
        agents=1,
        captures_in_progress=0,
        store_bytes=0,
        store_limit_bytes=1,
        event_counts={},
        trainers=(trainer,),
        activity_seconds=({"training": 1},),
    )
    return [sample for family in snapshot.collect() for sample in family.samples]


@pytest.fixture(params=["alerts", "dashboard"])
def text(request):
    return ALERTS.read_text() if request.param == "alerts" else "\n".join(dashboard_queries())


def test_every_metric_is_one_that_the_daemon_exports(text, samples):
    named = set(re.findall(r"\bprofd_\w+", text))
    assert named and named - {sample.name for sample in samples} == set()


def test_every_kind_of_incident_is_exported_before_it_first_happens(text, samples):
    """`increase` misses the event with which a counter appears."""
    choices = re.findall(r'profd_incidents_total\{[^}]*kind(?:=|=~|!=)"(.*?)"', text)
    named = {kind for choice in choices for kind in choice.split("|")}
    exported = {each.labels["kind"] for each in samples if each.name == "profd_incidents_total"}
    assert named and named - exported == set()


def test_each_alert_has_a_case_and_is_in_the_docs():
    alerts = set(re.findall(r"- alert: (\w+)", ALERTS.read_text()))
    assert alerts == set(re.findall(r"- alertname: (\w+)", CASES.read_text()))
    assert alerts == set(re.findall(r"`(Profd\w+)`", (ROOT / "docs/deploying.md").read_text()))


def test_each_alert_fires_and_its_near_miss_does_not():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", CASES)


def test_prometheus_parses_every_query_of_the_dashboard(tmp_path):
    rules = [{"record": f"query{n}", "expr": each} for n, each in enumerate(dashboard_queries())]
    (file := tmp_path / "rules.yaml").write_text(
        json.dumps({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    assert f"{len(rules)} rules found" in promtool("check", "rules", file)
