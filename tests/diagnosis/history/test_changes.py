"""Made-up runs on made-up machines."""

import pytest
from msgspec.structs import replace

from profd._diagnosis.history.changes import in_force
from tests.support.histories import (
    AUDIT,
    MODEL,
    PREPARE,
    PYTHON,
    SLEEP,
    START,
    adding,
    changes_in,
    series,
)

DRIFTING = {"jitter": 0.08, "wander": 0.1, "jumps_s": 300}
BUSY = {"jitter": 0.05, "wander": 0.05, "busy_s": 100}


def scaled(factor, since, until=1e9):
    return lambda t: {k: v * (factor if since <= t < until else 1) for k, v in MODEL.items()}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("line", [(AUDIT, SLEEP), (PREPARE, PYTHON)])
def test_a_tenth_more_is_found_within_two_minutes_with_its_line(seed, line):
    [change] = changes_in(series(seed, 320, lines=adding(line, 0.1, 200), evaluation=(70, 8)))
    assert (change.kind, change.where) == ("slower", line[0])
    assert change.at - START == pytest.approx(200, abs=15)
    assert change.after_ms / change.before_ms == pytest.approx(1.1, abs=0.03)


def test_a_new_line_is_found_while_the_machine_varies_by_more():
    runs = (series(n, 320, lines=adding((AUDIT, PYTHON), 0.1, 200), **DRIFTING) for n in range(10))
    assert sum([each.where for each in changes_in(run)] == [AUDIT] for run in runs) >= 9


def test_a_new_function_is_found_although_each_of_its_lines_is_short():
    audit = {(f"audit (/job/train.py:{line})", PYTHON): 0.0125 for line in range(1, 9)}
    [change] = changes_in(series(1, 150, lines=lambda time: MODEL | (audit if time > 30 else {})))
    assert change.where.startswith("audit (")


def test_a_new_line_is_dated_by_itself_though_the_machine_slowed_down_just_before():
    def lines(time):
        return scaled(1.4, 92, 100)(time) | ({(AUDIT, PYTHON): 0.5} if time >= 100 else {})

    [change] = changes_in(series(1, 200, lines=lines))
    assert change.where == AUDIT and change.at - START == pytest.approx(100, abs=3)


def test_a_recovery_undoes_a_slowdown_and_a_short_one_is_neither():
    up, down = changes_in(series(1, 300, lines=adding((AUDIT, SLEEP), 0.6, 100, 200)))
    assert (up.kind, up.cause, down.kind) == ("slower", "blocking-call", "recovery")
    assert in_force([up]) is up and in_force([up, down]) is None
    assert not changes_in(series(1, 300, lines=adding((AUDIT, SLEEP), 0.6, 100, 112)))


def test_a_drift_is_one_change():
    [change] = changes_in(series(1, 1800, lines=adding((AUDIT, PYTHON), 0.4, 200, ramp_s=1500)))
    assert (change.kind, change.where) == ("drift", AUDIT) and 100 < change.at - START < 500
    assert change.after_ms / change.before_ms > 1.2


def test_a_warm_up_is_no_change_and_hides_none():
    def lines(time):
        return adding((AUDIT, SLEEP), 0.5, 150)(time) | {(PREPARE, PYTHON): 2 if time < 60 else 0.1}

    assert [change.where for change in changes_in(series(1, 250, lines=lines))] == [AUDIT]
    late = series(1, 900, lines=adding((AUDIT, SLEEP), 0.5, 0, 700))
    assert [change.kind for change in changes_in(late)] == ["faster"]


@pytest.mark.parametrize("machine", [{}, DRIFTING, BUSY])
@pytest.mark.parametrize("evaluation", [None, (60, 20), (5, 2)])
def test_a_machine_and_a_regular_evaluation_are_no_change(machine, evaluation):
    assert not changes_in(series(7, 900, evaluation=evaluation, **machine))


def test_more_of_everything_is_a_change_only_after_long_and_has_no_line():
    assert not changes_in(series(1, 600, lines=scaled(1.4, 400)))
    [change] = changes_in(series(1, 1000, lines=scaled(1.4, 400)))
    assert (change.cause, change.where) == ("every-line", "")


def test_a_server_that_gets_fewer_requests_has_not_become_slower():
    assert not changes_in(series(1, 1000, lines=adding((AUDIT, "idle"), 2, 400)))


def test_a_capture_is_no_change():
    made = series(1, 300, lines=adding((AUDIT, PYTHON), 0.5, 200))
    assert not changes_in(replace(b, captured_s=b.seconds * (b.end > START + 200)) for b in made)


def test_slow_steps_are_judged_too():
    [change] = changes_in(series(1, 1500, step_s=30, lines=adding((AUDIT, SLEEP), 0.2, 900)))
    assert change.where == AUDIT and change.until - change.at < 400
