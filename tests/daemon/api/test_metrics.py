"""The Prometheus page, and the gauges that agents report."""

import socket
import subprocess
import sys
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from profd.agent._steps.gauges import GAUGES
from profd.daemon._agents.sanitizing import MAX_GAUGES, is_gauge_name
from profd.daemon._api.collector import STEP_METRICS
from tests.support.cluster import simulate
from tests.support.fake_agent import FakeAgent
from tests.support.site import eventually

RELEASED = {
    "profd_agents": ("gauge", ()),
    "profd_captures_in_progress": ("gauge", ()),
    "profd_store_bytes": ("gauge", ()),
    "profd_store_limit_bytes": ("gauge", ()),
    "profd_build_info": ("gauge", ("version",)),
    "profd_captures_total": ("counter", ("state",)),
    "profd_incidents_total": ("counter", ("kind",)),
    "profd_process_steps_total": ("counter", ("job_name", "pid", "rank")),
    **{
        f"profd_process_{name}": ("gauge", ("job_name", "pid", "rank"))
        for name in (
            *("up", "step_seconds", "since_step_seconds", "longest_step_seconds"),
            *("data_wait_ratio", "gc_ratio", "memory_bytes"),
        )
    },
}
"""The type and the labels of every series that release 0.1.0 serves."""
TIMINGS = {
    "step_ms": 20,
    "since_step_s": 0.5,
    "longest_step_ms": 30,
    "data_wait_share": 0.25,
    "gc_share": 0.125,
}


@pytest.fixture
def site(site):
    site.profctl("daemon", "start", env={"PROFD_METRICS": "127.0.0.1:0"})
    return site


def scrape(site):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{site.client.info().metrics}/metrics") as page:
        assert page.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
        families = list(text_string_to_metric_families(page.read().decode()))
    assert len({family.name for family in families}) == len(families)
    return families


def process_values(families, job):
    samples = [s for f in families for s in f.samples if s.labels.get("job_name") == job]
    values = {sample.name.removeprefix("profd_process_"): sample.value for sample in samples}
    assert len(values) == len(samples)
    return values


def observe(site, **status):
    """The page and the listed process, while a fake agent with this status is connected."""
    with FakeAgent(site.settings.agent_socket, job="fake", **status) as agent, agent.serving():
        [process] = eventually(lambda: [p for p in site.client.processes() if p.job == "fake"])
        return scrape(site), process


def gauges(*pairs):
    return [{"name": name, "value": value} for name, value in pairs]


def test_an_agent_with_one_gauge_gives_exactly_the_released_series(site):
    families, process = observe(site, gauges=gauges(("memory_bytes", 2**40 + 1)), **TIMINGS)
    found = {s.name: (f.type, tuple(sorted(s.labels))) for f in families for s in f.samples}
    assert found == {**RELEASED, "profd_deaths_total": ("counter", ("cause",))}
    assert process_values(families, "fake") == {
        "up": 1,
        "steps_total": 5,
        "step_seconds": 0.02,
        "since_step_seconds": 0.5,
        "longest_step_seconds": 0.03,
        "data_wait_ratio": 0.25,
        "gc_ratio": 0.125,
        "memory_bytes": 2**40 + 1,
    }
    assert [(gauge.name, gauge.value) for gauge in process.gauges] == [("memory_bytes", 2**40 + 1)]


def test_a_gauge_that_the_daemon_has_never_heard_of_is_exported(site):
    families, process = observe(site, gauges=gauges(("memory_bytes", 7), ("fan_ratio", 0.5)))
    expected = {"up": 1, "steps_total": 5, "memory_bytes": 7, "fan_ratio": 0.5}
    assert process_values(families, "fake") == expected
    assert process.memory_bytes == 7


def test_bad_gauges_break_neither_the_page_nor_another_jobs_series(site):
    simulate(site, "other")
    bad = gauges(
        *((name, 1) for name in ("", "up", "steps_total", "a b_bytes", "a_bytes\n", "é_bytes")),
        *(("x" * 500 + "_bytes", 1), ("nan_bytes", "NaN"), ("inf_bytes", "-Infinity")),
        *(("memory_bytes", 1e30), ("step_seconds", 99), ("twice_bytes", 1), ("twice_bytes", 2)),
    )
    families, process = observe(site, step_ms=20, gauges=bad)
    expected = {"up": 1, "steps_total": 5, "step_seconds": 0.02, "twice_bytes": 1}
    assert process_values(families, "fake") == expected
    assert process_values(families, "other")["step_seconds"] == 0.05
    assert process.memory_bytes is None


def test_a_process_has_a_limited_number_of_gauges(site):
    many = gauges(("memory_bytes", -1), *((f"g{n}_bytes", n) for n in range(500)))
    families, process = observe(site, gauges=many)
    assert len(process.gauges) == len(process_values(families, "fake")) - 2 == MAX_GAUGES
    assert process.memory_bytes == 0


def test_an_agent_that_does_not_answer_is_down_and_has_no_other_series(site):
    with FakeAgent(site.settings.agent_socket, job="fake", memory_bytes=7, **TIMINGS):
        eventually(lambda: site.client.info().agents)
        assert process_values(scrape(site), "fake") == {"up": 0}


def test_an_activitys_seconds_are_a_counter_that_never_falls(site):
    def seconds(until, *starts):
        """The agent's steps, which usually take a second, have begun at these seconds."""
        edges = {"step": range(1, len(starts) + 1), "time": [start * 10**9 for start in starts]}
        edges.update(total_wait=[0] * len(starts), typical=[10**9] * len(starts))
        log = {"until": until * 10**9, "edges": {name: list(each) for name, each in edges.items()}}
        agent.answers["get_run_log"] = {"run_log": log}
        name = "profd_process_activity_seconds_total"
        samples = [s for family in scrape(site) for s in family.samples if s.name == name]
        return {sample.labels["kind"]: sample.value for sample in samples if sample.value}

    status = {"job": "fake", "gauges": gauges(("activity_seconds", 1))}
    with FakeAgent(site.settings.agent_socket, **status) as agent, agent.serving():
        first = {"startup": 3, "training": 3}
        eventually(lambda: seconds(6, 3) == first)
        # The running step turns out to be a stall, and only one second of it was training.
        eventually(lambda: seconds(13, 3) == {**first, "other": 9})


def test_a_client_that_sends_nothing_does_not_block_a_scrape(site):
    host, _, port = site.client.info().metrics.partition(":")
    with socket.create_connection((host, int(port))):
        assert "profd_agents" in {family.name for family in scrape(site)}


def test_the_daemon_exports_every_gauge_of_this_versions_agent():
    assert 0 < len(GAUGES) <= MAX_GAUGES
    assert [name for name in GAUGES if name in STEP_METRICS or not is_gauge_name(name)] == []


def test_the_daemon_loads_neither_prometheus_client_nor_numpy_by_default():
    code = "import sys, profd.daemon.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "grpc" in loaded and {"prometheus_client", "numpy"}.isdisjoint(loaded)
