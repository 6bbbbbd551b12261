"""A diff judges a periodic job by whole periods."""

from itertools import count

import numpy as np
import pytest

from profd.cli._render.diff import print_diff
from profd.trace import diff, load
from profd.trace._diff import periods
from tests.support.loaded_scenes import OnMachine


def rollouts(length, first=0, every=16):
    def step(job, number):
        if (number + first) % every == 0:
            job.python(length, "rollout")
        job.small_calls().multiply(1000)

    return step


def test_a_tenth_less_in_every_sixteenth_step_is_seen_wherever_the_windows_begin(traced):
    a = traced(OnMachine(1).steps(rollouts(50_000), 100))
    fixed = diff(a, traced(OnMachine(2).steps(rollouts(43_200, first=5), 90)))
    assert (fixed.a.period, fixed.b.period, fixed.step.significance) == (16, 16, "change")
    assert fixed.change == pytest.approx(-0.1, abs=0.01)
    same = diff(a, traced(OnMachine(3).steps(rollouts(50_000, first=5), 90)))
    assert same.change == pytest.approx(0, abs=0.01) and same.step.significance == "noise"
    assert len(same.b.lengths_ms) == 90 and same.b.lengths_ms[11] > 50 > same.b.lengths_ms[10]


def history(length, steps=96):
    return [1120 + length * (number % 16 == 0) + number % 5 for number in range(steps)]


def test_the_steps_before_a_window_of_one_period_show_the_period_and_its_spread(traced):
    a, b = (
        traced(OnMachine().steps(rollouts(length), 20), history=history(length))
        for length in (50_000, 30_000)
    )
    result = diff(a, b)
    assert (result.a.period, result.step.significance) == (16, "change")
    assert result.change == pytest.approx(-0.29, abs=0.02)


def test_a_window_that_misses_the_long_step_is_no_faster(traced, capsys):
    a, b = (
        traced(
            OnMachine().steps(rollouts(50_000, first), steps), history=history(50_000, 96 + first)
        )
        for first, steps in ((0, 48), (2, 10))
    )
    result = diff(a, b)
    assert result.step.significance != "change"
    print_diff(result, "ab", 3)
    assert "every 16 steps, and B has only 10. Capture 80 or more" in capsys.readouterr().out


def test_of_past_steps_the_few_that_have_operators_do_not_stand_for_a_period(tmp_path, capsys):
    def past(name, recorded):
        numbers = count()
        job = OnMachine().steps(rollouts(50_000), 80)
        return load(job.as_past_steps(tmp_path / name, lambda: next(numbers) % 8 == recorded))

    result = diff(past("a", 0), past("b", 1))
    assert {each.significance for each in (*result.phases, *result.changes)} == {"unknown"}
    assert result.step.significance == "noise"
    print_diff(result, "ab", 3)
    assert "Too few past steps" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("period", [2, 3, 16, 22, 100])
def test_the_shortest_period_is_found_among_noise_a_stall_and_a_change_of_pace(period):
    lengths = np.random.default_rng(period).lognormal(2, 0.1, 600)
    lengths[::period] *= 6
    lengths[400:] *= 1.5
    lengths[77] *= 10
    assert periods.find(lengths) == period


def test_steps_that_vary_by_chance_have_no_period():
    random = np.random.default_rng(0)
    assert {periods.find(random.lognormal(2, 0.7, size)) for size in range(0, 200, 5)} == {1}
