"""Events are never freed while something may still write to them. The guard allocator is on."""

import pytest

from profd.agent._shared import reasons
from profd.model import State
from tests.support.site import eventually

pytestmark = pytest.mark.recorders("kineto")


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture(scope="module")
def solver(site, guarded):
    job = site.job("unsafe.inner_steps", env={**guarded, "PYTHONWARNINGS": "ignore"})
    yield job
    job.finish()


def let_steps_pass(site, job, count):
    goal = site.client.processes(job.pid)[0].step + count
    eventually(lambda: site.client.processes(job.pid)[0].step > goal)


def stop_inside(site, job, kind, **options):
    """End a capture while the job takes steps inside a call that began during it."""
    running = site.trigger(job, until=State.RECORDING, until_stopped=True, **options)
    job.ask(f"enter {kind}")
    let_steps_pass(site, job, 2)
    site.client.stop(running.id)
    return running


def return_during_another_capture(site, job):
    running = site.trigger(job, until=State.RECORDING, until_stopped=True)
    job.tell("return"), job.expect("returned")
    site.result(site.client.stop(running.id))


def test_a_plain_python_call_does_not_delay_the_trace(site, solver):
    site.result(stop_inside(site, solver, "python"))
    return_during_another_capture(site, solver)


def test_the_profiler_waits_for_a_scope_of_torchs_to_close(site, solver):
    running = stop_inside(site, solver, "function")
    site.reach(running, State.FINISHING)
    let_steps_pass(site, solver, 50)
    assert site.client.capture(running.id).state is State.FINISHING
    solver.tell("return"), solver.expect("returned")
    site.result(running)


@pytest.mark.parametrize(
    ("kind", "inline"),
    [
        *((kind, False) for kind in ("function", "operator", "script", "fast", "greenlet")),
        ("function", True),
        ("fast", True),
    ],
)
def test_a_scope_that_stays_open_costs_neither_the_trace_nor_the_job(site, solver, kind, inline):
    solver.ask("shorten profd.agent._capture.capture:DRAIN_LIMIT_S")
    first = site.result(stop_inside(site, solver, kind, inline_finish=inline))
    return_during_another_capture(site, solver)
    assert site.counts(first)["aten::mse_loss"] == first.targets[0].steps


def test_a_fast_scope_may_span_either_edge_of_a_window_and_be_used_again(site, solver):
    solver.ask("enter fast")
    return_during_another_capture(site, solver)
    site.result(stop_inside(site, solver, "fast"))
    solver.tell("return"), solver.expect("returned")
    site.result(stop_inside(site, solver, "fast"))
    return_during_another_capture(site, solver)


def test_without_the_guard_an_open_scope_costs_the_trace_and_not_the_job(site, guarded):
    env = {**guarded, "PYTHONWARNINGS": "ignore", "PROFD_FINISH": "inline"}
    job = site.job("unsafe.inner_steps", env=env)
    job.ask("shorten profd.agent._capture.capture:DRAIN_LIMIT_S")
    dropped = site.client.wait(stop_inside(site, job, "function").id)
    return_during_another_capture(site, job)
    assert dropped.targets[0].reason_code == reasons.SCOPE_OPEN
    job.finish()


def test_another_threads_legacy_profiler_is_left_alone(site):
    site.client.info()
    job = site.job("unsafe.legacy_profiler", agent=False, env={"PYTHONWARNINGS": "ignore"})
    assert site.counts(site.capture(job, active_iters=20))["aten::mse_loss"] == 20
    job.finish()


def test_a_forked_task_keeps_its_events_and_records_no_more(site, guarded):
    job = site.job("unsafe.scripts", env={**guarded, "PYTHONWARNINGS": "ignore"})
    job.ask("shorten profd.agent._recorders.kineto.profiler:OTHER_THREADS_WAIT_S")
    for inline in (False, True):
        running = site.trigger(job, until=State.RECORDING, until_stopped=True, inline_finish=inline)
        job.ask("fork")
        [target] = site.result(site.client.stop(running.id), State.FAILED).targets
        assert target.reason_code == reasons.COLLECTIVE_PENDING
        job.ask("step"), job.ask("growth")
        let_steps_pass(site, job, 100)
        assert job.ask("growth") < 5 << 20
        job.ask("join")
    site.capture(job, active_iters=2)
    job.finish()
