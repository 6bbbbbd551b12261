import random

from profd.client._compare.estimate import Round, estimate


def rounds(chance, change, count=60, launches=2, busy=0.5):
    """A disturbed round has either side up to four times as slow, and each launch its own pace."""
    made = []
    for launch in range(launches):
        paces = [chance.gauss(1, 0.005) * each for each in (1, 1 + change)]
        for _ in range(count // launches):
            is_busy = chance.random() < busy
            a, b = (p * chance.gauss(1, 0.03) * chance.uniform(1, 1 + 3 * is_busy) for p in paces)
            made.append(Round(a, b, 10, is_busy, launch))
    return made


def test_the_interval_holds_the_truth_and_finds_a_small_change_beside_a_neighbour():
    chance = random.Random(1)
    for change in (0, 0.05, -0.3):
        found = [estimate(rounds(chance, change, count=120)) for _ in range(100)]
        assert sum(each.low <= change <= each.high for each in found) >= 98
        called = sum(each.significance == "change" for each in found)
        assert called >= 95 if change else called <= 1


def test_a_long_step_of_the_job_is_no_outlier():
    made = [Round(1, 5 if at % 8 == 0 else 1, 10, False, 0) for at in range(160)]
    found = estimate(made)
    assert round(found.change, 2) == 0.5 and found.significance == "change"


def test_one_launch_never_proves_what_two_launches_differ_by():
    found = estimate([Round(1, 1.015, 10, False, 0)] * 1000)
    assert found.significance == "noise"
    many = estimate([Round(1, 1.015, 10, False, launch) for launch in range(10)] * 10)
    assert many.significance == "change"


def test_too_few_or_too_noisy_rounds_are_unknown():
    assert estimate(rounds(random.Random(2), 0, count=2)) is None
    found = estimate(rounds(random.Random(2), 0, count=10, busy=1))
    assert found.significance == "unknown" and not found.is_sure(None)


def test_a_limit_inside_the_interval_keeps_it_going():
    found = estimate([Round(1, 1.1, 10, False, 0)] * 10)
    assert found.is_sure(None) and found.is_sure(0.05) and found.is_sure(0.2)
    assert not found.is_sure(0.1)


def lucky(chance, change, launches, faults=0.0):
    """Half of all launches lose up to a tenth to page faults, and B's lose `faults` more."""
    made = []
    for launch in range(launches):
        a, b = (chance.choice((0, chance.uniform(0, 0.1))) + more for more in (0, faults))
        for _ in range(20):
            times = (each * chance.gauss(1, 0.02) for each in (1 + a, 1 + change + b))
            made.append(Round(*times, 10, False, launch, b - a))
    return made


def test_a_launch_with_bad_luck_in_page_faults_is_no_change():
    chance = random.Random(3)
    for launches in (1, 2, 4, 8):
        found = [estimate(lucky(chance, 0, launches)) for _ in range(50)]
        assert sum(each.significance == "change" for each in found) <= 1
    found = [estimate(lucky(chance, 0.05, 6)) for _ in range(50)]
    assert sum(each.low > 0 and each.high < 0.1 for each in found) >= 48


def test_page_faults_that_every_launch_has_are_a_change():
    chance = random.Random(4)
    assert estimate(lucky(chance, 0, 1, faults=0.3)).significance == "unknown"
    found = estimate(lucky(chance, 0, 8, faults=0.3))
    assert 0.15 < found.low < 0.3 < found.high
