"""Reading NCCL's recorder of collectives makes no context, and spoils no graph capture."""

from importlib.metadata import version

import pytest

from profd.client import diagnose_hang
from profd.model import Selector
from tests.support.site import eventually

pytestmark = pytest.mark.sim


def read_during_a_capture(site, backend, precaution="on", **env):
    """The hang must be explained. Returns the waiting rank, and the back end that was read."""
    site.client.info()
    jobs = site.ranks("nccl_waits.in_a_graph_capture", backend, precaution, env=env)
    who = Selector(pids=tuple(job.pid for job in jobs))
    [wait] = eventually(lambda: diagnose_hang(site.client, who).waits)
    assert (wait.ranks, wait.waits_for) == ((0,), (1,))
    assert (wait.collective, wait.sequence) == ("all_reduce", 2)
    assert [job.ask("contexts") for job in jobs] == [[2], [3]]
    [name] = {call.backend for call in site.client.stacks(who)[0].collectives.calls}
    return jobs[0], name


@pytest.mark.skipif(version("torch") < "2.15", reason="this torch records nothing of it")
def test_the_new_back_ends_recorder_is_read_with_no_call_to_cuda(sim_site):
    job, backend = read_during_a_capture(sim_site, "nccl", PROFD_RECORDER="off")  # no events
    assert (backend, job.ask("calls"), job.ask("end")) == ("nccl2", [], True)


@pytest.mark.skipif(version("torch") < "2.15", reason="this torch records nothing of it")
def test_the_agents_own_events_are_only_queried_and_from_outside_the_capture(sim_site):
    job, _ = read_during_a_capture(sim_site, "nccl")
    safe = {"cudaSetDevice", "cudaThreadExchangeStreamCaptureMode"}
    assert set(job.ask("calls")) <= {*safe, "cudaEventQuery", "cudaEventElapsedTime"}
    assert job.ask("end")


@pytest.mark.skipif(version("torch") >= "2.16", reason="this torch has only the new back end")
@pytest.mark.parametrize("precaution", ["on", "off"])
def test_the_first_back_ends_events_are_queried_from_outside_the_capture(sim_site, precaution):
    name = "nccl-legacy" if version("torch") >= "2.15" else "nccl"
    job, backend = read_during_a_capture(sim_site, name, precaution)
    assert backend == "nccl" and "cudaEventQuery" in job.ask("calls")
    assert job.ask("end") is (precaution == "on")
