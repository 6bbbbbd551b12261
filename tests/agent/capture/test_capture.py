"""The main path, on one ordinary job."""

import gzip
from collections import Counter

import pytest

from profd.model import State
from tests.support.perfetto import assert_loads_cleanly, query
from tests.support.site import AGENT_FILES, inside, named, spans_of, step_numbers


@pytest.fixture(scope="module")
def job(shared_site):
    started = shared_site.job("basic.train", fresh=True)
    yield started
    started.finish()


def steps_by_content(spans):
    """The job fills a tensor whose length tells the step."""
    return [int(s["args"]["Concrete Inputs"][0][1:-1]) - 1 for s in named(spans, "aten::full")]


def test_a_trace_holds_exactly_the_steps_that_it_names(shared_site, job):
    capture = shared_site.capture(job, active_iters=5, shapes=True)
    target, spans = capture.targets[0], shared_site.spans(capture)
    numbers = list(range(target.first_step, target.last_step + 1))
    assert len(numbers) == target.steps == 5
    assert step_numbers(spans) == numbers
    assert steps_by_content(spans) == [number % 1000 for number in numbers]
    for number in numbers:
        [step] = named(spans, f"ProfilerStep#{number}")
        held = Counter(span["name"] for span in spans if inside(span, step))
        assert (held["aten::addmm"], held["Optimizer.step#Adam.step"]) == (2, 1)
    assert {span["pid"] for span in spans if span["cat"] == "cpu_op"} == {job.pid}
    assert target.step_source == "optimizer"
    assert target.notes == ()


@pytest.mark.parametrize(
    "flags", [{}, {"stacks": True}, {"memory": True, "shapes": True, "modules": True}]
)
def test_perfetto_drops_nothing(shared_site, job, flags):
    trace = shared_site.export(shared_site.capture(job, active_iters=3, **flags))
    assert_loads_cleanly(trace)
    rows = query(trace, "select name from slice")
    names = Counter(row["name"] for row in rows)
    assert names["Optimizer.step#Adam.step"] == 3
    assert any("train_step" in name for name in names) == ("stacks" in flags)
    assert ("[memory]" in names) == ("memory" in flags)
    assert not [name for name in names if name.startswith(("profd#", AGENT_FILES))]


def test_a_time_window_records_every_step_in_it(shared_site, job):
    capture = shared_site.capture(job, duration_s=0.3)
    target, spans = capture.targets[0], shared_site.spans(capture)
    assert step_numbers(spans) == list(range(target.first_step, target.last_step + 1))
    assert len(named(spans, "aten::mse_loss")) == target.steps
    steps = [span for span in spans if span["name"].startswith("ProfilerStep#")]
    assert steps[-1]["ts"] + steps[-1]["dur"] - steps[0]["ts"] > 0.25e6


def test_a_window_shorter_than_a_step_is_stretched_to_one(shared_site, job):
    assert shared_site.counts(shared_site.capture(job, duration_s=1e-6))["aten::mse_loss"] == 1


def test_waits_and_warm_ups_are_not_in_the_trace(shared_site, job):
    capture = shared_site.capture(job, wait=2, warmup=3, active_iters=2, repeat=3, shapes=True)
    spans, first = shared_site.spans(capture), capture.targets[0].first_step
    expected = [first + offset for offset in (0, 1, 7, 8, 14, 15)]
    assert step_numbers(spans) == expected
    assert steps_by_content(spans) == [number % 1000 for number in expected]


def test_start_step_is_the_first_step_recorded(shared_site, job):
    start = job.ask("step") + 400
    capture = shared_site.capture(job, start_step=start, warmup=2, active_iters=2, shapes=True)
    assert steps_by_content(shared_site.spans(capture)) == [start % 1000, (start + 1) % 1000]


def test_ten_triggers_in_a_row_give_ten_distinct_traces(shared_site, job):
    seen = set()
    for number in range(10):
        path = shared_site.root / f"t{number}.json{'.gz' * (number % 2)}"
        shared_site.profctl("trigger", "--pid", job.pid, "--pa", 2, "-o", path)
        if number % 2:
            assert gzip.decompress(path.read_bytes()).startswith(b"{")
        assert len(named(spans_of(path), "aten::addmm")) == 4
        seen.update(step_numbers(spans_of(path)))
    assert len(seen) == 20


def test_an_inline_finish_gives_the_same_trace_and_reports_its_pause(shared_site, job):
    handed_off = shared_site.capture(job, active_iters=3)
    inline = shared_site.capture(job, active_iters=3, inline_finish=True)
    assert shared_site.counts(inline)["aten::addmm"] == 6
    assert shared_site.counts(handed_off)["aten::addmm"] == 6
    [note] = inline.targets[0].notes
    assert "paused the job" in note
    assert inline.targets[0].pause_ms >= inline.targets[0].stop_ms > 0


@pytest.mark.parametrize(
    ("scopes", "present"),
    [
        (("user",), {"Optimizer.step#Adam.step"}),
        (("function",), {"aten::addmm"}),
        (("backward",), {"AddmmBackward0"}),
        (("user", "backward"), {"Optimizer.step#Adam.step", "AddmmBackward0"}),
    ],
)
def test_scopes_select_what_torch_records(shared_site, job, scopes, present):
    names = set(shared_site.counts(shared_site.capture(job, active_iters=2, scopes=scopes)))
    assert names & {"Optimizer.step#Adam.step", "aten::addmm", "AddmmBackward0"} == present


def test_stopping_keeps_the_steps_so_far(shared_site, job):
    for options, state in (
        ({"until_stopped": True}, State.COMPLETE),
        ({"active_iters": 100_000}, State.PARTIAL),
    ):
        capture = shared_site.reach(shared_site.trigger(job, **options), State.RECORDING, steps=2)
        shared_site.client.stop(capture.id)
        capture = shared_site.result(capture, state)
        assert shared_site.counts(capture)["aten::mse_loss"] == capture.targets[0].steps >= 2


@pytest.mark.parametrize(
    ("options", "phase"),
    [
        ({"wait": 100_000}, State.WAITING),
        ({"warmup": 100_000}, State.WARMUP),
        ({"until_stopped": True}, State.RECORDING),
    ],
)
def test_cancelling_keeps_nothing_and_frees_the_job(shared_site, job, options, phase):
    capture = shared_site.trigger(job, until=phase, **options)
    shared_site.client.cancel(capture.id)
    assert shared_site.result(capture, State.CANCELLED).artifacts == []
    shared_site.capture(job, active_iters=1)


def test_captures_leave_the_weights_bit_identical(site):
    job = site.job("basic.train")
    everything = dict.fromkeys(("shapes", "stacks", "memory", "modules", "workers"), True)
    for options in ({}, everything, {"inline_finish": True}, {"warmup": 2, "repeat": 2}):
        site.capture(job, active_iters=4, **options)
    job.finish()
    steps, weights = job.expect("done")
    reference = site.job("basic.replay", str(steps), agent=False, ready=False)
    assert reference.expect("done") == [steps, weights]
