"""`profctl goodput` on real jobs, against the times that they take themselves."""

import re
from collections import Counter

import pytest

from tests.support.site import eventually


def goodput(site, job):
    """The seconds of each kind, and the function that has the most of them."""
    [process] = site.json("goodput", "--pid", job.pid)["processes"]
    seconds, functions = Counter(), {}
    for activity in process["activities"]:
        seconds[activity["kind"]] += activity["seconds"]
        functions.setdefault(activity["kind"], activity["where"].partition(" ")[0])
    assert (process["pid"], process["rank"]) == (job.pid, None)
    assert seconds.total() == pytest.approx(process["wall_s"])
    return seconds, functions


def test_a_plain_loop_is_divided_without_help_from_its_names(shared_site):
    """It trains on a thread of its own, whose grad mode is not the main thread's."""
    job = shared_site.job("activities.on_a_thread", "2", "inline", ready=False)
    truth = job.expect("truth")
    seconds, functions = goodput(shared_site, job)
    for kind in ("training", "input", "evaluation", "checkpoint", "logging"):
        assert seconds[kind] == pytest.approx(truth[kind], rel=0.25), (kind, seconds, truth)
    assert (functions["evaluation"], functions["checkpoint"]) == ("plain", "keep")
    table = shared_site.profctl("goodput", "--pid", job.pid).stdout
    assert "has trained for" in table
    assert re.search(r"^other .* phone_home \(", table, re.MULTILINE)
    assert re.search(r"^checkpoint .* stash \(", table, re.MULTILINE)
    job.finish()


def test_a_new_daemon_has_the_whole_run_and_a_capture_has_its_goodput(site):
    job = site.job("ring.light")
    eventually(lambda: site.client.processes(job.pid)[0].step > 10)
    job.ask("slow 0.5")
    site.kill_daemon()

    def stalls(activities):
        return [each["seconds"] for each in activities if each["where"].startswith("checkpoint (")]

    [process] = site.json("goodput", "--pid", job.pid)["processes"]
    assert sum(stalls(process["activities"])) == pytest.approx(0.5, rel=0.25)
    for options in ({"active_iters": 2}, {"last_steps": 2}):
        facts = site.trace(site.capture(job, **options)).ranks[0].metadata["profdFacts"]
        assert stalls(facts["goodput"]["activities"])
    job.finish()


def test_a_job_that_only_does_inference_is_not_evaluating(shared_site):
    job = shared_site.job("activities.serve")
    eventually(
        lambda: any(a.kind == "other" for a in shared_site.client.goodput(job.pid)[0].activities)
    )
    [found] = shared_site.client.goodput(job.pid)
    assert {activity.kind for activity in found.activities} == {"startup", "other"}
    assert "may only do inference" in found.note
    job.finish()


def test_with_the_recorder_off_it_says_what_is_missing(shared_site):
    job = shared_site.job("basic.train", env={"PROFD_RECORDER": "off"})
    done = shared_site.profctl("goodput", "--pid", job.pid)
    assert "startup" in done.stdout
    assert "PROFD_RECORDER=off. So these figures come from its steps alone" in done.stderr
    job.finish()


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("framework", "evaluates"),
    [("hugging_face", "Trainer.evaluate"), ("lightning", "validation_step")],
)
def test_it_agrees_with_a_frameworks_own_callbacks(site, framework, evaluates):
    job = site.job(f"activities.{framework}", ready=False)
    truth = job.expect("truth", 800)
    seconds, functions = goodput(site, job)
    for kind in ("training", "evaluation", "checkpoint"):
        assert seconds[kind] == pytest.approx(truth[kind], abs=0.03 * seconds.total()), kind
    assert functions["evaluation"].endswith(evaluates)
    assert functions["checkpoint"].endswith("_checkpoint")
