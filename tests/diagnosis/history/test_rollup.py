import random
from itertools import pairwise

import pytest

from profd._diagnosis.goodput.account import Page
from profd._diagnosis.history.buckets import MAX_LINES, join
from profd._diagnosis.history.rollup import Rollup
from profd.agent._shared.samples import Edge, Seen

MS = 10**6


def test_buckets_hold_every_step_and_all_time_however_the_pages_are_cut():
    chance = random.Random(1)
    edges, time = [], 0
    for step in range(1, 300):
        edges.append(Edge(step, time := time + chance.choice((50, 50, 50, 900)) * MS, 0, 50 * MS))
    samples = [
        Seen((("f", "/job/a.py", chance.randrange(99)),), 40 * MS, time=at, hidden=at % 3 == 0)
        for at in range(0, time, 40 * MS)
    ]
    results = []
    for pages in (1, 5, 60):
        rollup, cuts = Rollup(), [-1, *sorted(chance.sample(range(time), pages - 1)), time]
        for since, until in pairwise(cuts):
            parts = ([e for e in each if since < e.time <= until] for each in (samples, edges))
            rollup.add(Page(until, *parts), 1000.0, has_ranks=False)
        rollup.finish()
        results.append(rollup.take())
    assert results[0] == results[1] == results[2]
    whole = join(results[0])
    assert (whole.step, whole.steps, whole.longest_ms) == (1, 298, 900)
    assert sum(line.seconds for line in whole.lines) == pytest.approx(whole.seconds)
    assert whole.end == pytest.approx(1000 + time / 1e9) and len(whole.lines) == MAX_LINES + 1
    assert whole.lines[0].state == "the device's work"
    assert whole.lines[0].seconds == pytest.approx(whole.seconds / 3, rel=0.05)
