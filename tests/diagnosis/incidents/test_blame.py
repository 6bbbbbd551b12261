"""Which code is blamed for a slow step."""

from profd._diagnosis.incidents.blame import culprit

MAIN, BACKWARD, SAVE = ("main", "a.py", 1), ("backward", "b.py", 1), ("save", "a.py", 9)


def test_what_every_step_does_is_not_blamed():
    baseline = [((MAIN, BACKWARD), 50)] * 30
    slow = [((MAIN, BACKWARD), 1000), ((MAIN, SAVE), 400)]
    assert culprit(slow, baseline, normal=1000, excess=400) == (MAIN, SAVE)


def test_time_spread_over_many_callees_is_blamed_on_their_caller():
    slow = [((MAIN, SAVE, (f"part{n}", "a.py", n)), 100) for n in range(4)]
    assert culprit(slow, [], normal=5, excess=400) == (MAIN, SAVE)


def test_nothing_is_blamed_for_time_that_no_sample_saw():
    assert culprit([((MAIN, SAVE), 50)], [], normal=5, excess=400) == ()
