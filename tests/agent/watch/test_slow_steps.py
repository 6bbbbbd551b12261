"""Which steps trigger a rule: no process, and no clock."""

from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from profd.agent._steps.history import Step
from profd.agent._watch.slow_steps import Rule, RuleChecker

MS = 1_000_000
THRICE, HALF_A_SECOND = Rule("r", 3, None, None), Rule("r", None, 0.5, None)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def reported(rule, lengths_ms):
    """The first step and the number of steps of each report."""
    lengths = [int(ms * MS) for ms in lengths_ms]
    pairs = enumerate(zip(accumulate(lengths), lengths, strict=True), 1)
    checker = RuleChecker(rule, [])
    found = filter(None, (checker.check(Step(n, end, ns, 0, 0, {})) for n, (end, ns) in pairs))
    return [(slow.steps[0].number, len(slow.steps)) for slow in found]


@seeded
@given(st.floats(0.1, 1e4), st.lists(st.floats(1, 2.9), max_size=300))
def test_steps_within_the_factor_are_never_reported(pace, spread):
    assert reported(THRICE, [pace * 500] * 4 + [pace * factor for factor in spread]) == []


@seeded
@given(st.floats(0.1, 100), st.sets(st.integers(2, 30), min_size=1))
def test_every_stall_is_reported_with_its_step(pace, tens):
    lengths = [pace + 400 * (step % 10 == 0 and step // 10 in tens) for step in range(1, 301)]
    assert reported(THRICE, lengths) == [(10 * ten, 1) for ten in sorted(tens)]


def test_the_first_steps_trigger_no_rule():
    assert reported(HALF_A_SECOND, [9000] * 9 + [100] * 5 + [600]) == [(15, 1)]


def test_a_factor_ignores_the_jitter_of_short_steps_but_a_length_does_not():
    lengths = [2] * 20 + [40] + [2] * 5
    assert reported(THRICE, lengths) == []
    assert reported(Rule("r", None, 0.03, None), lengths) == [(21, 1)]


def test_a_slowdown_of_short_steps_is_reported_once_and_stalls_within_it_still_are():
    assert reported(THRICE, [2] * 50 + [10] * 500 + [400] + [10] * 9) == [(51, 100), (551, 1)]


def test_a_stall_right_after_some_slow_steps_is_reported():
    assert reported(THRICE, [5] * 20 + [25] * 4 + [405] + [5] * 5) == [(25, 1)]
    assert reported(THRICE, [5] * 20 + [25] * 4 + [2000] + [5] * 5) == [(25, 1)]
    assert reported(HALF_A_SECOND, [100] * 20 + [600] * 9 + [5000, 600])[-1] == (30, 1)


def test_a_duration_that_every_step_exceeds_is_reported_again_only_after_a_shorter_step():
    first, second = [(n, 1) for n in range(21, 25)], [(n, 1) for n in range(72, 76)]
    lengths = [100] * 20 + [600] * 50 + [100] + [600] * 50
    assert reported(HALF_A_SECOND, lengths) == [*first, (21, 5), *second, (72, 5)]


def test_a_job_whose_every_step_is_longer_than_the_rule_does_not_hang():
    earlier = [Step(n, 0, 90_000 * MS, 0, 0, {}) for n in range(9)]
    assert RuleChecker(Rule("r", None, None, 60), earlier).hang_ns() == 180_000 * MS
