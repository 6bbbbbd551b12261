"""The step history on a fake clock: its pace, its gauges, and its answers to a cursor."""

import pytest

from profd.agent._link.link import encode
from profd.agent._steps import gauges
from profd.agent._steps.history import KEPT_STEPS, History
from profd.daemon._agents.connection import decode


def take_steps(history, clock, durations_s):
    for seconds in durations_s:
        history.read_gauges()
        clock.advance(seconds)
        history.advance()


@pytest.mark.parametrize(
    ("last_ms", "first_uncaptured_step", "pace_ms"),
    [
        ([150] * 5, 0, 150),
        ([10] * 5, 0, 10),
        ([150, 150, 50, 150, 150], 0, 50),
        ([150] * 5, 46, 50),
    ],
)
def test_the_pace_follows_a_change_but_no_stall_and_no_earlier_capture(
    clock, last_ms, first_uncaptured_step, pace_ms
):
    history = History()
    assert history.pace_s(0) is None
    take_steps(history, clock, [ms / 1e3 for ms in [50] * 40 + last_ms])
    assert history.pace_s(first_uncaptured_step) == pace_ms / 1e3


def test_one_row_in_the_table_gives_a_gauge_its_status_and_its_series(clock, monkeypatch):
    readings = iter([None, None, float("nan"), 0.25, "it raises", 0.5])
    monkeypatch.setitem(gauges.GAUGES, "full_ratio", gauges.Gauge("", lambda: next(readings)))
    history = History()
    take_steps(history, clock, [1] * 6)
    assert history.status()["gauges"][1] == {"name": "full_ratio", "value": 0.5}
    memory, full = history.columns(2)["series"]
    assert full == {"name": "full_ratio", "first_step": 3, "values": [0.25, 0.25, 0.5]}
    assert (memory["name"], memory["first_step"], len(memory["values"])) == ("memory_bytes", 2, 4)
    assert history.columns(6) == {**history.columns(2**63), "step": [], "series": []}


def test_a_cursor_gets_every_step_once_in_messages_that_the_daemon_accepts(clock, monkeypatch):
    for number in range(20):
        monkeypatch.setitem(gauges.GAUGES, f"g{number}_ratio", gauges.Gauge("", lambda: 1 / 3))
    history = History()
    take_steps(history, clock, [1] * (KEPT_STEPS + 50))
    pages = [decode(encode({"steps": history.columns(0)})).steps]
    while pages[-1].HasField("next_step"):
        pages.append(decode(encode({"steps": history.columns(pages[-1].next_step)})).steps)
    assert [step for page in pages for step in page.step] == list(range(50, KEPT_STEPS + 50))
    assert all(len(series.values) == len(page.step) for page in pages for series in page.series)
    assert {len(page.series) for page in pages} == {21}
