"""How long a capture may take, and which targets the daemon gives up on. The clock is fake."""

import pytest

from profd.agent._shared import reasons
from profd.daemon._bus import Bus
from profd.daemon._captures.run import Reason, Run
from profd.daemon._captures.timeouts import first_step_timeout, overdue, window_timeout
from profd.model import Capture, Options, Process, State, Target

TIMEOUT_S = 60


@pytest.fixture
def start(fake_host):
    def make_run(*states):
        targets = tuple(Target(pid=pid, state=state) for pid, state in enumerate(states, 1))
        options = Options(timeout_s=TIMEOUT_S)
        capture = Capture(id="a", created=fake_host.clock.time(), options=options, targets=targets)
        return fake_host.call(Run, capture, {}, Bus(), fake_host.clock)

    return make_run


@pytest.fixture
def overdue_at(fake_host):
    def check(run, seconds, silent_s=0):
        """The reasons by pid, `seconds` after the start, if agents were heard `silent_s` ago."""
        clock = fake_host.clock
        clock.elapsed = seconds
        for slot in run.slots.values():
            slot.last_heard = clock.elapsed - silent_s
        return {slot.target.pid: reason for slot, reason in overdue(run, clock)}

    return check


@pytest.mark.parametrize(
    ("options", "step_ms", "expected"),
    [
        (Options(timeout_s=7, active_iters=1000), [1000], 7),
        (Options(active_iters=9), [2000], 60 + 3 * 20),
        (Options(active_iters=9), [100, 2000], 60 + 3 * 20),
        (Options(active_iters=9), [None], 60 + 3 * 10),
        (Options(active_iters=2, wait=3, warmup=4, repeat=10), [1000], 60 + 3 * 91),
        (Options(duration_s=100), [1000], 60 + 3 * 102),
        (Options(active_iters=1, start_step=105), [1000], 60 + 3 * 102),
        (Options(until_stopped=True), [1000], 3600 + 3 * 2),
    ],
)
def test_the_default_timeout_grows_with_the_window_and_the_slowest_rank(options, step_ms, expected):
    assert window_timeout(options, [Process(step=5, step_ms=ms) for ms in step_ms]) == expected


def test_a_process_gets_the_users_timeout_for_its_first_step():
    assert (first_step_timeout(Options()), first_step_timeout(Options(timeout_s=90))) == (15, 90)


def test_a_target_that_never_began_fails_two_seconds_after_the_deadline(start, overdue_at):
    run = start(State.WAITING)
    assert overdue_at(run, TIMEOUT_S + 1.9) == {}
    [(code, text)] = overdue_at(run, TIMEOUT_S + 2).values()
    assert code == reasons.TIMEOUT
    assert text.startswith("Timed out after 60 s, while waiting. Raise --timeout.")


@pytest.mark.parametrize("state", [State.RECORDING, State.FINISHING])
def test_a_target_that_is_making_progress_gets_ten_more_minutes(start, overdue_at, state):
    run = start(state)
    assert overdue_at(run, TIMEOUT_S + 599, silent_s=2.9) == {}
    assert overdue_at(run, TIMEOUT_S + 600)[1].code == reasons.TIMEOUT


def test_a_silent_target_gets_no_more_time_and_the_likely_cause(start, overdue_at, fake_host):
    run = start(State.FINISHING)
    assert overdue_at(run, TIMEOUT_S, silent_s=50) == {}
    assert "holding the GIL" in overdue_at(run, TIMEOUT_S + 2, silent_s=3.1)[1].text
    fake_host.stopped.add(1)
    assert "kill -CONT 1" in overdue_at(run, TIMEOUT_S + 2, silent_s=3.1)[1].text


def test_only_the_code_says_that_a_target_is_stalled(start, overdue_at):
    run = start(State.RECORDING, State.RECORDING)
    run.update(run.slots[1], Reason(reasons.STALLED, "Any words."))
    run.update(run.slots[2], Reason("another_code", "The job is taking no steps, in f."))
    found = overdue_at(run, TIMEOUT_S + 2)
    assert list(found) == [1] and "while recording. Any words." in found[1].text


def test_a_cancelled_capture_waits_for_no_target(start, overdue_at):
    run = start(State.FINISHING, State.FAILED)
    run.cancelled = True
    assert list(overdue_at(run, 1)) == [1]


def test_a_silent_rank_is_left_behind_once_another_has_delivered(start, overdue_at, fake_host):
    run = start(State.STORING, State.WAITING)
    fake_host.call(run.slots[1].delivery.set_result, [])
    assert overdue_at(run, 30, silent_s=30) == {}
    run.slots[1].stored = True
    assert overdue_at(run, 30, silent_s=4.9) == {}
    assert overdue_at(run, 30, silent_s=5.1)[2].code == reasons.NOT_ANSWERING


def test_no_rank_is_left_behind_while_another_is_still_recording(start, overdue_at):
    run = start(State.RECORDING, State.WAITING)
    run.spans_hosts = True
    assert overdue_at(run, 30, silent_s=30) == {}
    run.update(run.slots[1], state=State.WAITING)
    assert list(overdue_at(run, 30, silent_s=30)) == [1, 2]


def test_setting_the_wall_clock_does_not_make_an_agent_look_silent(start, fake_host):
    run = start(State.FINISHING)
    fake_host.clock.wall_offset += TIMEOUT_S + 10
    assert overdue(run, fake_host.clock) == []
