"""Past steps of a job whose device is known only from its events."""

import pytest

from profd.trace import load, summarize
from tests.support.sampled_scenes import MAIN, job, own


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
