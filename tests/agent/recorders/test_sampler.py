"""Samples are taken when they are due, and say what their thread was doing."""

import os
import signal
from collections import Counter

import pytest

from tests.support.site import eventually


@pytest.fixture(scope="module")
def job(shared_site):
    started = shared_site.job("sampled.phases")
    yield started
    started.finish()


def states_by_function(site, job, mode):
    job.ask(f"do {mode}")
    trace = site.trace(site.capture(job, duration_s=1.5))
    main = next(at for at, track in enumerate(trace.tracks) if track.tid == job.pid)
    pairs = zip(trace.samples, trace.sample_states, strict=True)
    return Counter((s.site.function, state) for s, state in pairs if s.track == main)


def test_python_code_that_never_holds_the_gil_for_long_is_seen(shared_site, job):
    """It runs for 1 ms at a time. A sampler that waited for the GIL would never land in it."""
    seen = states_by_function(shared_site, job, "bursts")
    assert seen["burst", "python"] >= seen.total() / 4, seen
    assert job.ask("intervals") == [0.005]


@pytest.mark.parametrize(("mode", "state"), [("sleep", "sleep"), ("lock", "lock"), ("hog", "gil")])
def test_a_sample_says_what_its_thread_waited_for(shared_site, job, mode, state):
    seen = Counter()
    for (_, each), count in states_by_function(shared_site, job, mode).items():
        seen[each] += count
    assert seen[state] >= seen.total() / 5, seen


def test_without_the_native_library_long_waits_and_long_calls_are_still_seen(site):
    job = site.job("sampled.phases", env={"PROFD_RECORDER": "off"})
    seen = states_by_function(site, job, "long")
    assert seen["nap", "sleep"] >= seen.total() / 4, seen
    assert seen["hold_gil", ""] >= seen.total() / 4, seen
    busy = states_by_function(site, job, "bursts")
    assert sum(count for (_, state), count in busy.items() if state) <= busy.total() / 10, busy


def test_the_survey_is_hidden_from_a_torch_function_mode(shared_site, job):
    job.ask("do watched")
    facts = shared_site.trace(shared_site.capture(job, active_iters=3)).ranks[0].metadata
    [tokens] = facts["profdFacts"]["calls"][0]["tensors"]
    assert (tokens["shape"], tokens["lengths"]) == ([3, 32], [4, 9, 2])
    assert job.ask("watched") == ["embedding"]


def test_past_steps_have_the_states_the_facts_and_enough_samples(shared_site, job):
    job.ask("do sleep")

    def past():
        trace = shared_site.trace(shared_site.capture(job, last_steps=3))
        lent = trace.ranks[0].metadata["profdFacts"]["borrowed"]["samples"]
        return [state for *_, state in lent].count("sleep") >= 50 and trace

    trace = eventually(past)
    facts = trace.ranks[0].metadata["profdFacts"]
    assert facts["threads"] and facts["timed_samples"]
    assert len(trace.samples) < 40, "the timeline has only those that were taken in these steps"
    assert 0 < facts["usage"]["running_s"] < facts["usage"]["seconds"] < 10
    assert facts["cpu_curve"]["ran_us"][0] <= facts["cpu_curve"]["ran_us"][-1]
    assert facts["history"]["last_step"] == trace.steps[0].number - 1
    assert len(facts["history"]["duration_us"]) >= len(facts["history"]["gc_us"]) > 10
    job.ask("do watched")
    facts = eventually(lambda: [f for f in [past_facts(shared_site, job)] if f["calls"]])[0]
    assert facts["calls"][0]["module"] == "Embedding"


def test_a_job_that_cannot_answer_has_its_earlier_facts(shared_site, job):
    job.ask("do sleep")
    past_facts(shared_site, job)
    os.kill(job.pid, signal.SIGSTOP)
    try:
        facts = past_facts(shared_site, job)
    finally:
        os.kill(job.pid, signal.SIGCONT)
    assert facts["threads"] and facts["usage"]["seconds"] and facts["history"]["duration_us"]


def past_facts(site, job):
    return site.trace(site.capture(job, last_steps=3)).ranks[0].metadata["profdFacts"]
