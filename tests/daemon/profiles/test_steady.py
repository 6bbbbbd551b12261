"""Which of a run's steps count as steady."""

from itertools import accumulate, pairwise

import pytest

from profd.daemon._captures.held_steps import HeldStep
from profd.daemon._profiles import steady


def steps(milliseconds, first=1):
    edges = pairwise(accumulate((length * 10**6 for length in milliseconds), initial=0))
    return [HeldStep(n, start, end, 0, True) for n, (start, end) in enumerate(edges, first)]


@pytest.mark.parametrize(
    ("lengths", "first"),
    [
        ([20], 1),
        ([20] * 7, 1),
        ([900, 20, 20], 2),
        ([300] * 4 + [20] * 3, 5),
        ([300] * 40 + [20] * 100, 41),
        ([20, 20, 4000] + [20] * 20, 4),  # a second shape is compiled
        ([20, 20, 60] * 10, 1),
        ([20] * 30 + [4000] + [20] * 30, 1),  # an evaluation is no warm-up
        (range(20, 200, 10), 1),
    ],
)
def test_only_slow_steps_at_the_start_are_left_out(lengths, first):
    assert steady.after_warm_up(steps(lengths)) == steps(lengths)[first - 1 :]


@pytest.mark.parametrize(
    ("lengths", "settled"),
    [([], False), ([900, 20, 20], False), ([900, 20, 22, 19], True), ([10, 90] * 10, True)],
)
def test_a_window_waits_for_steps_that_are_alike_but_not_for_ever(lengths, settled):
    assert steady.has_settled(steps(lengths)) is settled


def test_the_last_steps_fill_the_time_but_are_never_too_few():
    assert len(steady.last_of(steps([100] * 50), 2, at_least=5)) == 20
    assert len(steady.last_of(steps([1000] * 50), 2, at_least=5)) == 5
