"""A capture stays within its budget and the job's limits, whatever makes the job grow."""

import pytest

from profd.agent._shared import reasons
from profd.model import NoAgent, State
from tests.support.site import eventually

MB = 1 << 20

pytestmark = pytest.mark.recorders("kineto")


@pytest.mark.parametrize("work", ["plain", "jvp", "vmap"])
def test_the_budget_follows_tensors_that_the_profiler_keeps_and_a_fragmented_heap(site, work):
    job = site.job("unsafe.large_tensors", work)  # a new one, as a capture raises its earlier peak
    job.ask("growth")
    running = site.trigger(job, active_iters=60, shapes=True, max_memory_bytes=100 * MB)
    [target] = site.client.wait(running.id).targets
    assert target.state.has_result and target.reason_code in ("", reasons.MEMORY_BUDGET)
    assert job.ask("growth") < 150 * MB
    job.finish()


@pytest.fixture(scope="module")
def limited(shared_site):
    job = shared_site.job("unsafe.limited")
    yield job
    job.finish()


@pytest.mark.parametrize(("kind", "spare_mb"), [("AS", 400), ("DATA", 200)])
def test_a_resource_limit_bounds_even_a_larger_budget(shared_site, limited, kind, spare_mb):
    limited.ask(f"limit {kind} {spare_mb}")
    options = {"active_iters": 100, "shapes": True, "max_memory_bytes": 8000 * MB}
    [target] = shared_site.capture(limited, State.PARTIAL, **options).targets
    assert "close to its memory limit" in target.reason and "--max-memory" not in target.reason
    limited.ask(f"limit {kind} none")


def test_a_job_with_no_room_refuses(shared_site, limited):
    limited.ask("limit AS 60")
    with pytest.raises(NoAgent, match="close to its memory limit"):
        shared_site.trigger(limited)
    limited.ask("limit AS none")


def test_a_trace_is_dropped_if_the_room_to_finish_it_has_gone(shared_site, limited):
    running = shared_site.trigger(limited, until_stopped=True, shapes=True)
    shared_site.reach(running, State.RECORDING, steps=15)
    limited.ask("limit AS 120")
    [target] = shared_site.result(running, State.FAILED).targets
    assert (target.reason_code, "dropped" in target.reason) == (reasons.MEMORY_BUDGET, True)
    limited.ask("limit AS none")
    shared_site.capture(limited, active_iters=1)


def test_growth_stops_at_the_budget_while_the_thread_is_in_cpp(site):
    job = site.job("unsafe.scripts")
    running = site.trigger(job, until_stopped=True, max_memory_bytes=50 * MB, timeout_s=2)
    site.reach(running, State.RECORDING, steps=1)
    job.ask("growth"), job.tell("call"), job.expect("calling")
    site.result(running, State.FAILED)  # the daemon has stopped waiting, after two more seconds
    job.tell("stop")
    assert job.expect("call") < 50 * MB
    eventually(lambda: site.client.capture(running.id).state is State.PARTIAL)
    job.finish()


@pytest.mark.recorders("kineto", "ring")
def test_a_job_that_runs_out_of_descriptors_loses_only_that_trace(site, recorder):
    job = site.job("unsafe.descriptors")
    running = site.trigger(job, wait=100, active_iters=2, memory=recorder == "kineto")
    job.ask("exhaust")
    [target] = site.result(running, State.FAILED).targets
    assert "run out of file descriptors" in target.reason
    with pytest.raises(NoAgent, match="Too many open files"):
        site.trigger(job)
    job.ask("release")
    site.capture(job, active_iters=2)
    job.finish()
