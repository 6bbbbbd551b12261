"""Past steps of a job whose device is known only from its events."""

from itertools import count

import pytest

from profd.trace import load, summarize
from tests.support.sampled_scenes import LAYER, MAIN, TORCH, job, own
from tests.support.sources import ns

SAVE = ["save", f"{TORCH}/serialization.py", 1]


def uploading(pause_us, reads_loss):
    """The device takes 9 ms for a step."""

    def step(made, _):
        made.passes()
        if reads_loss:
            made.sample(8000, [MAIN, own("report")]).item()
        made.call("upload", pause_us, "python" if reads_loss else "sleep").end_step()

    return job(step, on_device=True)


@pytest.mark.parametrize("has_operators", [True, False])
def test_a_pause_counts_only_as_far_as_it_outlasts_the_queue(tmp_path, has_operators):
    past = uploading(30_000, reads_loss=False).as_past_steps(tmp_path, lambda: has_operators)
    [finding] = summarize(load(past)).findings
    assert (finding.cause, finding.where.split()[0]) == ("blocking-call", "upload")
    assert finding.saves_ms == pytest.approx(21, abs=0.5)


def test_a_pause_that_the_queue_hides_leaves_the_device_as_the_limit(tmp_path):
    summary = summarize(load(uploading(8000, reads_loss=False).as_past_steps(tmp_path)))
    assert not summary.findings and summary.verdict.kind == "compute-bound"
    assert summary.verdict.advice == "To see the device's kernels, capture without --last."


def test_a_wait_before_that_pause_is_the_cause(tmp_path):
    first = summarize(load(uploading(8000, reads_loss=True).as_past_steps(tmp_path))).findings[0]
    assert (first.cause, first.where.split()[0]) == ("synchronisation", "report")


def test_events_that_cover_little_of_the_steps_are_not_used(tmp_path):
    made = uploading(8000, reads_loss=False)
    verdict = summarize(load(made.as_past_steps(tmp_path, known_from=made.now * 2 // 3))).verdict
    assert "a device that the trace does not show" in " ".join(verdict.evidence)
    assert verdict.kind != "compute-bound"


def pausing():
    """In every eighth step the device waits for 600 ms."""

    def step(made, number):
        made.passes().sample(8000, [MAIN, own("report")]).item()
        if number % 8 == 3:
            made.sample(600_000, [MAIN, own("upload"), SAVE]).wait(600_000)
        made.end_step()

    return job(step, 16, on_device=True)


@pytest.mark.parametrize("has_events", [True, False])
def test_a_rare_checkpoint_is_still_found_when_goodput_knows_it_too(tmp_path, has_events):
    where = "upload (/job/train.py:7)"
    seen = {
        "kind": "checkpoint",
        "seconds": 7.2,
        "where": where,
        "stretches": 12,
        "last_end_s": 0.1,
    }
    made = pausing().noting(goodput={"wall_s": 8.3, "activities": [seen]})
    past = made.as_past_steps(tmp_path, known_from=0 if has_events else made.now - 1000)
    first = summarize(load(past)).findings[0]
    assert first.where == where and first.saves_ms > 40


def with_few_samples(made, recorded):
    """Only these steps have operators, and no sample has fallen into them."""
    spans = [(ns(made.boundaries[at]), ns(made.boundaries[at + 1])) for at in recorded]
    made.lines = [x for x in made.lines if not any(a <= x.get("time", 0) < b for a, b in spans)]
    numbers = count()
    return lambda: next(numbers) in recorded


@pytest.mark.parametrize("reads", [True, False])
def test_a_loop_of_short_waits_is_known_from_the_one_step_that_has_operators(tmp_path, reads):
    def step(made, _):
        made.passes().item().sample(30_000, [MAIN, own("penalise")])
        for _ in range(300):
            made.launch(length=4, by="aten::lt", times=4)
            made.item() if reads else made.run("aten::select", 6)
            made.run("aten::select", 14)
        made.end_step()

    made = job(step, 12, on_device=True)
    past = made.as_past_steps(tmp_path, with_few_samples(made, [5]))
    first = summarize(load(past)).findings[0]
    assert (first.cause == "synchronisation") == reads and first.where.startswith("penalise")


def test_a_model_that_keeps_the_device_waiting_is_blamed_with_no_recorded_step(tmp_path):
    def step(made, _):
        made.sample(20_000, [MAIN, LAYER, own("frame_mask")])
        made.launch(length=2, by="aten::fill_", times=1000).passes().end_step()

    made = job(step, on_device=True)
    made.noting(code={"loops": [["frame_mask", "/job/train.py", 6, 8]]})
    first = summarize(load(made.as_past_steps(tmp_path, lambda: False))).findings[0]
    assert first.cause == "python-loop" and first.where.startswith("frame_mask")
