"""The daemon reads a simulated GPU's health through NVML."""

import pytest

from profd._diagnosis import devices
from tests.support.site import eventually

pytestmark = pytest.mark.sim
GPU, THERMAL_SLOWDOWN = 1, 0x20


@pytest.fixture
def site(sim_site):
    sim_site.profctl("daemon", "start", env=sim_site.nvml_env)
    return sim_site


def health(site, job):
    return devices.readings(site.client.processes(job.pid)[0].gauges)


def test_a_throttled_device_is_named_by_a_window_and_by_past_steps(site):
    job = site.job("device_events.with_stray_tensor")
    site.machine.set(0, clock=300, throttle_reasons=THERMAL_SLOWDOWN)  # it only holds a tensor
    eventually(
        lambda: "device_idle_ratio" in health(site, job) and devices.HEAT in health(site, job)
    )
    assert [health(site, job)[name] for name in (devices.CLOCK, devices.HEAT)] == [1, 0]
    assert "Too hot" not in site.profctl("steps", "--pid", job.pid).stdout

    site.machine.set(GPU, clock=600, throttle_reasons=THERMAL_SLOWDOWN)
    eventually(lambda: health(site, job)[devices.HEAT] == 1)
    assert "Too hot" in site.profctl("steps", "--pid", job.pid).stdout
    for plan in (("--last", "1s"), ("--pa", "3")):
        summary = site.json("summary", site.json("trigger", "--pid", job.pid, *plan)["id"])
        headlines = {each["cause"]: each["headline"] for each in summary["findings"]}
        assert "throttled by heat" in headlines["throttled-device"]


def test_errors_and_neighbours_are_gauges_and_are_in_the_post_mortem(site):
    site.machine.set(GPU, uncorrected_errors=5)  # from before this job
    job, _ = (site.job("device_events.waits", "plainly") for _ in "ab")
    eventually(lambda: health(site, job).get(devices.OTHERS) == 1)
    assert health(site, job)[devices.ECC] == 0

    site.machine.set(GPU, uncorrected_errors=7)
    site.machine.raise_xid(GPU, 48)
    eventually(lambda: health(site, job)[devices.XID] == 48)
    job.kill()
    site.jobs.remove(job)
    finding = site.json("postmortem", "--pid", job.pid)["finding"]
    assert "Xid 48" in finding and "2 uncorrected ECC errors" in finding


def test_without_nvml_there_are_no_such_gauges(sim_site):
    sim_site.client.info()
    job = sim_site.job("device_events.waits", "plainly")
    eventually(lambda: "device_idle_ratio" in health(sim_site, job))
    assert health(sim_site, job).keys().isdisjoint(devices.DESCRIPTIONS)
