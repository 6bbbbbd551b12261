"""One iteration is one step, whatever the loop does."""

import pytest

from profd.model import State
from tests.support.site import eventually, inside, named


def assert_counts_iterations(site, job):
    before = job.ask("step")
    [process] = [p for p in site.client.processes() if p.pid == job.pid]
    assert before <= process.step <= job.ask("step")


def test_gradient_accumulation_is_part_of_one_step(site):
    job = site.job("steps.accumulation")
    calls = site.counts(site.capture(job, active_iters=2))
    assert (calls["aten::mse_loss"], calls["Optimizer.step#Adam.step"]) == (8, 2)
    job.finish()


@pytest.mark.parametrize(
    ("program", "source"),
    [
        ("two_optimizers", "optimizer"),
        ("wrapped", "optimizer"),
        ("fresh_optimizer_each_time", "optimizer"),
        ("skipped", "optimizer"),
        ("in_backward", "backward"),
        ("manual", "manual"),
    ],
)
def test_one_iteration_is_one_step(site, program, source):
    job = site.job(f"steps.{program}")
    capture = site.capture(job, active_iters=4)
    assert capture.targets[0].step_source == source
    spans = site.spans(capture)
    steps = [span for span in spans if span["name"].startswith("ProfilerStep#")]
    losses = named(spans, "aten::mse_loss")
    assert [inside(loss, step) for loss, step in zip(losses, steps, strict=True)] == [True] * 4
    # A step ends with its iteration: the updates, or what comes before agent.step(), are last.
    last = {"two_optimizers": "Optimizer.step#SGD.step", "manual": "aten::cumsum"}.get(program)
    assert all(span["ts"] > losses[0]["ts"] for span in named(spans, last))
    assert_counts_iterations(site, job)
    job.finish()


@pytest.mark.parametrize("program", ["skipped", "in_backward"])
def test_steps_are_counted_without_torchs_source(site, program):
    site.client.info()
    job = site.job("steps.without_source", program, agent=False)
    assert site.counts(site.capture(job, active_iters=4))["aten::mse_loss"] == 4
    assert_counts_iterations(site, job)
    job.finish()


@pytest.mark.parametrize(("style", "losses"), [("none", 1), ("several", 4), ("data", 1)])
def test_a_loop_that_updates_its_weights_by_hand_has_steps(site, style, losses):
    job = site.job("steps.by_hand", style)
    capture = site.capture(job, active_iters=3)
    assert capture.targets[0].step_source == "backward"
    assert site.counts(capture)["aten::mse_loss"] == 3 * losses
    if style == "none":
        assert site.capture(job, last_steps=3).targets[0].steps == 3
    if style != "data":  # which is counted only after a while
        assert_counts_iterations(site, job)
    job.finish()


def test_a_backward_pass_before_the_optimizer_is_no_step_and_leaves_no_probe(site):
    site.client.info()
    job = site.job("steps.backward_before_the_optimizer")
    eventually(site.client.processes)
    assert_counts_iterations(site, job)
    assert not job.ask("is_probed")
    job.finish()


def test_zero_and_its_inner_optimizer_are_one_step(site):
    first, second = site.ranks("steps.zero")
    capture = site.capture(second, active_iters=3)
    assert site.counts(capture)["aten::mse_loss"] == 3
    assert (capture.targets[0].rank, capture.targets[0].world_size) == (1, 2)
    assert '"rank": 1' in site.export(capture).read_text()
    assert_counts_iterations(site, second)
    first.process.stdin.close()
    assert first.process.wait() == second.process.wait() == 0


def test_microbatches_before_the_first_update_are_not_taken_for_steps(site):
    job = site.job("steps.microbatches")
    capture = site.trigger(job, until=State.WAITING, active_iters=2, timeout_s=100)
    eventually(lambda: "no steps" in str(site.client.capture(capture.id).targets))
    job.tell("go")
    capture = site.result(capture)
    assert capture.targets[0].step_source == "optimizer"
    assert site.counts(capture)["aten::mse_loss"] == 16
    job.finish()


@pytest.mark.parametrize(
    "program", ["inference", "inference_on_a_thread", "inference_by_a_new_model_each_time"]
)
def test_an_inference_loop_steps_with_its_model(site, program):
    job = site.job(f"steps.{program}")
    capture = site.capture(job, active_iters=5)
    assert capture.targets[0].step_source == "forward"
    calls = site.counts(capture)
    assert (calls["aten::addmm"], calls["aten::mse_loss"]) == (10, 5)
    timed = site.capture(job, duration_s=0.2)
    assert site.counts(timed)["aten::mse_loss"] == timed.targets[0].steps
    job.finish()


def test_a_loop_of_bare_operators_gives_a_time_window_but_no_steps(site):
    job = site.job("steps.bare_operators")
    capture = site.capture(job, duration_s=0.2)
    assert capture.targets[0].step_source == "clock"
    assert site.counts(capture)["aten::matmul"] > 0
    refused = site.capture(job, State.FAILED, active_iters=2, timeout_s=2)
    assert "agent.step()" in refused.targets[0].reason
    job.finish()


def test_stacks_beside_sixteen_busy_threads_never_deadlock(site):
    job = site.job("steps.many_threads")
    for _ in range(50):
        capture = site.capture(job, active_iters=1, stacks=True)
    assert site.counts(capture)["aten::mse_loss"] == 1
    job.finish()
