"""Past steps out of shared memory that a test has written."""

import os
import random
import time

import pytest

from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.memory import SharedMemory
from profd.daemon._captures import held_steps, past
from profd.model import Options, Process

STEP_NS = 1_000_000
AHEAD = 10**15
"""Later than the clock, so that the newest mark is the present."""


def memory_with(steps, operator_share, rng):
    data = bytearray(layout.SIZE)
    for number in range(steps):
        at = layout.MARKS_AT + number % layout.MARKS * layout.MARK.size
        operators = rng.random() < operator_share
        layout.MARK.pack_into(data, at, AHEAD + number * STEP_NS, number, 7, operators)
    layout.WORD.pack_into(data, layout.NEXT_MARK_AT, steps)
    layout.WORD.pack_into(data, layout.CLOCK_OFFSET_AT, time.time_ns())
    return SharedMemory(lambda size, at: bytes(data[at : at + size]))


def taken(memory, options, first, folder):
    result = past.take(memory, Process(pid=7), options, first, folder)
    for _, descriptor in result.files:
        os.close(descriptor)
    return result.reason, result.fields


@pytest.mark.parametrize("seed", range(8))
def test_reading_only_the_newest_marks_changes_no_result(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    steps = rng.choice([100, 1000, 3000])
    memory = memory_with(steps, rng.choice([0.002, 0.02, 1]), rng)
    requests = [
        request
        for back in (1, 125, 126, 127, 128, 2046, 2047, rng.randint(1, steps))
        for request in (
            (Options(last_steps=back), None),
            (Options(last_steps=2), max(steps - back, 1)),
            (Options(last_s=back * STEP_NS / 1e9), None),
        )
    ]
    quick = [taken(memory, *request, tmp_path) for request in requests]
    whole = held_steps.HeldSteps(memory, layout.MARKS)
    monkeypatch.setattr(past, "read_back", lambda *_: whole)
    assert quick == [taken(memory, *request, tmp_path) for request in requests]
    assert quick[0][1]["last_step"] == steps - 2


def test_a_few_recent_steps_do_not_need_all_the_marks(tmp_path, monkeypatch):
    memory, decoded = memory_with(40_000, 1, random.Random(0)), []
    marks = memory.marks
    monkeypatch.setattr(memory, "marks", lambda count: decoded.append(count) or marks(count))
    assert taken(memory, Options(last_steps=20), None, tmp_path)[1]["first_step"] == 39_979
    assert sum(decoded) < 200 + past._EARLIER_STEPS
