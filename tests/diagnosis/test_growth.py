"""Lasting growth against its look-alikes, with seeded noise."""

import random

import pytest

from profd._diagnosis.memory.growth import evident_growth, growth_of, lasting_growth

MB = 1 << 20
SHAPES = {
    "steady": (lambda t, end: 0, 0),
    "warm-up": (lambda t, end: min(t, end * 0.6) * MB, 0),
    "a sawtooth": (lambda t, end: t % (end * 0.37) * MB, 0),
    "one jump": (lambda t, end: (t > end * 0.8) * 500 * MB, 0),
    "a leak": (lambda t, end: t * MB, MB),
    "a leak after warm-up": (lambda t, end: (t + 50 * min(t, end * 0.1)) * MB, MB),
    "a leak with one jump": (lambda t, end: (t + (t > end * 0.95) * 90) * MB, MB),
    "a leak that began late": (lambda t, end: max(t - end + 16, 0) * MB, MB),
}


@pytest.mark.parametrize("name", SHAPES)
def test_only_a_leak_grows(name):
    shape, rate = SHAPES[name]
    for seed in range(30):
        rng = random.Random(seed)
        end = rng.randint(40, 200)
        points = [(t, 300 * MB + shape(t, end) + rng.uniform(0, MB / 2)) for t in range(end)]
        assert lasting_growth(points).bytes_per_s == pytest.approx(rate, rel=0.2), seed


def test_a_few_readings_tell_nothing():
    assert lasting_growth([(t, t * MB) for t in range(4)]) is None


def curve(sizes, steps_per_s):
    """One reading a second, in MB."""
    count = len(sizes)
    steps = [int(steps_per_s * (at + 1)) for at in range(count)]
    return [count - at for at in range(count)], steps, [(300 + size) * MB for size in sizes]


@pytest.mark.parametrize("rest_s", range(8))
def test_a_model_that_has_just_been_loaded_is_not_growth(rest_s):
    loaded = [50 * at for at in range(8)] + [350 + at / 100 for at in range(rest_s)]
    assert evident_growth(*curve(loaded, steps_per_s=0)) is None


def test_growth_has_ended_once_it_rests_for_longer_than_before():
    loading = [50 * at for at in range(120)]
    assert evident_growth(*curve(loading, 0)).bytes_per_s == 50 * MB
    assert evident_growth(*curve([*loading, loading[-1], loading[-1] + 0.1], 0)) is None
    bursts = [50 * (at // 10) for at in range(120)]
    assert evident_growth(*curve(bursts, 0)).bytes_per_s == pytest.approx(5 * MB, rel=0.1)


def test_it_is_too_early_to_tell_until_growth_has_lasted_for_some_steps():
    sizes = [10 * at for at in range(12)]
    assert growth_of(*curve(sizes, steps_per_s=0.7)) is None
    found = evident_growth(*curve(sizes, steps_per_s=5))
    assert (found.bytes_per_s, found.steps_per_s) == (10 * MB, 5)
