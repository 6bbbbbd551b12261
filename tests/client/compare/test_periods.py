import random

import pytest

from profd.client._compare.periods import period_of


def steps(chance, period, count=400):
    """A tenth of them are not timed, and a neighbour triples whole stretches."""
    made, load = {}, 1
    for step in range(count):
        load = chance.choice((1, 1, 1, 3)) if step % 10 == chance.randrange(10) else load
        if chance.random() > 0.1:
            made[step] = (
                load * chance.uniform(1, 1.2) * (20 if period and step % period == 3 else 1)
            )
    return made


@pytest.mark.parametrize("period", [0, 4, 16, 50])
def test_only_a_long_step_that_recurs_makes_a_period(period):
    chance = random.Random(period)
    assert sum(period_of(steps(chance, period)) == (period or 1) for _ in range(30)) >= 29
