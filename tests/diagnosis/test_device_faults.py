"""The hangs and deaths of real jobs on a simulated device."""

import re
import signal

import pytest

from profd.client import diagnose_hang
from profd.model import Selector
from tests.simulator.site import PROMPT_WATCHDOG
from tests.support.site import eventually

pytestmark = pytest.mark.sim


@pytest.fixture
def site(sim_site):
    sim_site.client.info()
    return sim_site


def followed(site, jobs):
    """Selects the jobs, once profd times their devices."""
    who = Selector(pids=tuple(job.pid for job in jobs))

    def is_timed(process):
        return any(gauge.name == "device_idle_ratio" for gauge in process.gauges)

    eventually(lambda: sum(map(is_timed, site.client.processes(who))) == len(jobs))
    return who


def hang_after(site, who, seconds):
    eventually(lambda: all((p.since_step_s or 0) > seconds for p in site.client.processes(who)))
    return diagnose_hang(site.client, who)


def post_mortem(site, job):
    return " ".join(site.profctl("postmortem", "--pid", job.pid).stdout.split())


def test_a_timeout_names_the_collective_and_the_rank_and_line_that_it_waited_for(site):
    env = {"PROFD_JOB": "bert", **PROMPT_WATCHDOG}
    jobs = waiting, late = site.ranks("device_faults.trains", "6", env=env)
    followed(site, jobs)
    late.ask("fault read_next_shard")
    assert waiting.process.wait(60) == -signal.SIGABRT
    late.process.terminate()  # as torchrun would
    late.process.wait(60)
    answer = site.json("postmortem", "--pid", waiting.pid)
    assert (answer["kind"], answer["culprits"]) == ("absent", [1])
    finding = answer["finding"]
    assert "rank 1 never arrived: it was last seen in read_next_shard" in finding
    [seconds] = re.findall(r"Rank 0 has waited (\d+) s for rank 1 in all_reduce #\d+", finding)
    assert int(seconds) >= 6 and "gloo" not in finding
    assert "rank 0 timed out and got SIGABRT from NCCL's watchdog" in finding


def test_a_rank_whose_device_stops_just_ahead_of_a_collective_is_named(site):
    who = followed(site, jobs := site.ranks("device_faults.trains"))
    jobs[1].ask("fault endless_kernel")
    hang = hang_after(site, who, 1.5)
    assert (hang.kind, hang.culprits) == ("device_stopped", (1,))
    assert re.search(r"the device of rank 1 has not got through .* and nccl:all_red", hang.finding)
    assert "TIMING" not in hang.finding


@pytest.mark.parametrize("fault", ["endless_kernel", "long_queue"])
def test_a_lone_device_that_has_stopped_is_told_from_one_that_is_far_behind(site, fault):
    who = followed(site, [job := site.job("device_faults.trains", "0", "0.2")])
    job.ask(f"fault {fault}")
    for seconds in (1.5, 2, 2.5):
        finding = hang_after(site, who, seconds).finding
        assert ("has not got through" in finding) == (fault == "endless_kernel"), finding


def test_a_device_that_ran_out_of_memory_has_its_curve_to_the_end(site):
    followed(site, [job := site.job("device_faults.trains")])
    job.ask("fault keep_activations")
    assert job.process.wait(60) == 1
    [death] = site.json("postmortem", "--pid", job.pid)["processes"]
    sizes = [reading["bytes"] for reading in death["device_memory"]]
    assert sizes == sorted(sizes) and sizes[0] < 1 << 30 < sizes[-2] and sizes[-1] >> 30 == 37
    screen = post_mortem(site, job)
    assert "is free. That was in step" in screen and "in keep_activations" in screen
    assert "device took 37.0 GB at the end. That had grown from 4 MB" in screen
    assert "Device: ▁" in screen and "Its memory" not in screen


def test_a_device_assert_says_that_its_line_may_be_an_earlier_one(site):
    followed(site, [job := site.job("device_faults.trains")])
    job.ask("fault failing_kernel")
    assert job.process.wait(60)
    screen = post_mortem(site, job)
    assert "device-side assert triggered. That was in step" in screen
    assert "CUDA_LAUNCH_BLOCKING=1 gives the exact one" in screen


def test_a_process_that_only_repeats_a_gpus_error_is_kept_away_from_cuda(site):
    job = site.job("device_faults.repeats_a_childs_error")
    eventually(lambda: any(process.step for process in site.client.processes()))
    job.process.stdin.close()
    assert job.remaining_lines() == [] and job.process.wait(60) == 1
    assert "CUDA out of memory" in post_mortem(site, job)
