"""Lasting growth against its look-alikes, with seeded noise."""

import random

import pytest

from profd.model._growth import lasting_growth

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
