"""A diff tells the job from its machine."""

from random import Random

import pytest

from profd.cli._render.diff import print_diff
from profd.trace import diff
from tests.support.loaded_scenes import OnMachine


def training(work=10_000):
    return lambda job, _: job.small_calls().python(work // 2).multiply(work // 2)


def bursts(seed, most=4):
    """A load that changes every few steps."""
    return lambda number: Random(seed * 1000 + number // 5).uniform(0, most)


def printed(capsys, result):
    print_diff(result, "ab", 5)
    return " ".join(capsys.readouterr().out.split())


def changed(result):
    parts = (*result.phases, *result.changes, result.tail)
    return [each.name for each in parts if each.significance == "change"] + list(result.lines)


@pytest.mark.parametrize("curve", [True, False])
def test_a_busy_machine_is_named_and_is_no_change_in_the_job(traced, capsys, curve):
    quiet, busy = (OnMachine(waits=waits).steps(training()) for waits in (0, 1.76))
    result = diff(traced(quiet, curve=curve), traced(busy, curve=curve))
    assert result.step.significance == "noise" and not changed(result)
    assert result.change == pytest.approx(0, abs=0.01) and result.low < 0 < result.high < 0.1
    assert (result.a.core_wait_ms, result.b.core_wait_ms) == pytest.approx((0, 17.8), abs=0.2)
    assert result.step.b_ms + result.b.machine_ms == pytest.approx(sum(result.b.lengths_ms) / 36)
    text = printed(capsys, result)
    assert "No clear change in the job" in text and "The machine was busy" in text


@pytest.mark.parametrize("before", [0, bursts(1)])
def test_a_fix_is_seen_under_a_load_that_comes_and_goes(traced, capsys, before):
    a = traced(OnMachine(1, before).steps(training()))
    b = traced(OnMachine(2, bursts(2)).steps(training(6900)))
    result = diff(a, b)
    assert result.step.significance == "change" and result.step.delta_ms < 0
    assert result.low < -0.31 < result.high < -0.2
    assert "B is faster" in printed(capsys, result)
    assert diff(b, a).low > 0.25


@pytest.mark.parametrize("owner", [{"children_s": 1.5}, {"user_s": 2}])
def test_a_wait_for_cores_that_the_job_itself_has_taken_is_the_jobs(traced, owner):
    crowded, alone = (OnMachine(waits=waits).steps(training()) for waits in (1, 0))
    result = diff(traced(crowded, **owner), traced(alone))
    assert (result.step.significance, result.a.core_wait_ms) == ("change", pytest.approx(0))
    assert result.change == pytest.approx(-0.5, abs=0.01)


def test_a_quota_that_the_job_uses_up_is_the_jobs(traced):
    throttled, free = (OnMachine(waits=waits).steps(training()) for waits in (1, 0))
    assert diff(traced(throttled, throttled_s=1), traced(free)).high < -0.4


def test_threads_that_spin_for_a_sibling_with_no_core_settle_nothing(traced, capsys):
    def run(length, **usage):
        job = OnMachine().steps(lambda job, _: job.small_calls().multiply(length))
        return traced(job, threads=2, idle_s=0, **usage)

    quiet = run(10_000, user_s=2)
    result = diff(quiet, run(25_000, user_s=1.3))
    assert result.step.significance == "unknown" and not changed(result)
    text = printed(capsys, result)
    assert all(each in text for each in ("Cannot tell", "profctl compare", "machine was busy"))
    assert diff(quiet, run(25_000, user_s=2)).low > 1


def test_threads_that_the_job_does_not_use_cast_no_doubt(traced):
    a, b = (traced(OnMachine(waits=2).steps(training(n)), threads=8) for n in (10_000, 6900))
    assert diff(a, b).high < -0.2


def test_a_wait_for_a_worker_that_has_no_core_is_no_change(traced):
    def run(wait, **usage):
        job = OnMachine().steps(lambda job, _: job.small_calls().python(2000).sleep(wait, "lock"))
        return traced(job, **usage)

    quiet = run(8000, children_s=1, idle_s=0.8)
    assert diff(quiet, run(18_000, children_s=0.5, idle_s=0)).step.significance == "unknown"
    assert diff(quiet, run(18_000, children_s=1, idle_s=0.9)).step.significance == "change"


def test_a_wait_that_only_uses_up_spare_time_does_not_make_the_job_faster(traced):
    def paced(job, number):
        job.small_calls().python(5000).sleep(20_000 * (number + 1) - job.now)

    a, b = (traced(OnMachine(waits=waits).steps(paced)) for waits in (0, 2))
    result = diff(a, b)
    assert result.step.significance != "change" and not changed(result)


def test_a_job_that_mostly_sleeps_is_judged_finely(traced):
    def run(sleep):
        return traced(OnMachine().steps(lambda job, _: job.python(1000).sleep(sleep)))

    a = run(20_000)
    assert diff(a, run(19_000)).high < 0 < diff(a, a).high < 0.02


def test_cores_that_run_slower_are_no_change_and_do_not_hide_a_large_one(traced, capsys):
    a = traced(OnMachine().steps(training()))
    result = diff(a, traced(OnMachine(speed=1.4).steps(training())))
    assert result.step.significance == "noise" and not changed(result)
    assert result.machine_slowdown == pytest.approx(1.4, abs=0.02)
    assert result.high > 0.4, "a job can make all of its calls dearer too"
    assert "40% longer in B" in printed(capsys, result)
    worse = diff(a, traced(OnMachine(speed=1.4).steps(training(20_000))))
    assert worse.step.significance == "change" and worse.low < 0.99 < worse.high


def test_a_speed_that_drifts_within_the_windows_is_no_noise(traced):
    def run(calls):
        job = OnMachine(speed=lambda number: 1.5 if 8 < number < 24 else 1)
        return traced(job.steps(lambda job, _: job.small_calls(calls)))

    assert diff(run(10), run(9)).high < 0


def test_a_hosts_wait_counts_only_while_its_device_waits(traced):
    def run(kernel, waits):
        def step(job, _):
            job.launch(length=kernel).python(4000).item()

        return traced(OnMachine(waits=waits, on_device=True).steps(step, 12))

    quiet = run(20_000, 0)
    hidden, starved, longer = (
        diff(quiet, run(*side)) for side in ((20_000, 2), (20_000, 9), (22_000, 2))
    )
    assert hidden.b.core_wait_ms < 0.1 and -0.02 < hidden.low < 0 < hidden.high < 0.02
    assert starved.b.core_wait_ms == pytest.approx(20, abs=1) and starved.low < 0
    assert longer.low > 0.05


def test_stalls_that_the_machine_made_are_no_new_spikes(traced):
    stalls = OnMachine(waits=lambda number: 30 * (number in (3, 11, 30)))
    result = diff(traced(OnMachine().steps(training())), traced(stalls.steps(training())))
    assert result.b.tail.spikes == 3
    assert result.step.significance == "noise" and not changed(result)


def test_waits_are_not_taken_out_of_the_only_side_that_has_noted_them(traced):
    a, b = (traced(OnMachine(waits=2).steps(training())) for _ in range(2))
    b.ranks[0].metadata["profdFacts"].pop("usage")
    result = diff(a, b)
    assert result.step.significance != "change" and result.a.machine_ms is None
    assert result.step.a_ms == pytest.approx(result.step.b_ms)


@pytest.mark.parametrize(
    "facts",
    [
        {"cpu_curve": {"at_us": [3, 2, 1], "ran_us": [1, 2, 3]}},
        {"cpu_curve": {"at_us": [0, 2**62], "ran_us": [0, 2**62]}},
        {"cpu_curve": {"at_us": [1, 2], "ran_us": [1]}},
        {"usage": {"seconds": 1, "cores": 1, "running_s": 1e-15, "runnable_s": 1e15}},
        {"usage": {"seconds": 1e15, "cores": 2**62, "running_s": 1e15, "idle_s": -1}},
        {"usage": {"seconds": 1, "cores": 2, "running_s": 1, "stolen_s": 9, "children_s": -5}},
    ],
)
def test_facts_that_cannot_be_true_still_give_an_interval(traced, facts):
    a, b = (traced(OnMachine(waits=1).steps(training(), 6)) for _ in range(2))
    b.ranks[0].metadata["profdFacts"].update(facts)
    result = diff(a, b)
    assert -1 < result.low <= result.change <= result.high < float("inf")


@pytest.mark.parametrize("seed", range(20))
def test_equal_jobs_under_any_load_are_never_a_change(traced, seed):
    random = Random(seed)
    python, multiply, sleep = (random.choice((0, 2000, 9000)) for _ in range(3))
    period, spread = random.choice((1, 2, 7)), random.choice((0, 0.3))

    def step(job, number):
        size = job.random.uniform(1 - spread, 1 + spread)
        job.small_calls().python(500 + python * (1 + 5 * (number % period == 1)))
        job.multiply(500 + multiply * size).sleep(sleep)

    def run(own_seed):
        waits = random.choice((0, random.uniform(0, 5), bursts(own_seed, random.uniform(0, 8))))
        job = OnMachine(own_seed, waits, random.choice((1, random.uniform(1, 1.6))))
        return traced(job.steps(step, random.randrange(8, 30)), curve=random.random() < 0.7)

    result = diff(run(2 * seed), run(2 * seed + 1))
    assert result.step.significance != "change" and not changed(result)
