"""Reading an agent's steps and series a page at a time, from an agent that is not trusted."""

import asyncio
import math
import os
from contextlib import closing

import pytest

from profd.client._channel import Channel
from profd.daemon._agents import queries
from profd.daemon._agents.sanitizing import MAX_GAUGES
from profd.model import ProcessSteps, Series, Step, wire
from profd.v1 import daemon_pb2 as pb
from tests.support.fake_agent import FakeAgent


def page(numbers, series=(), **fields):
    """An answer in which step N lasts N ms."""
    numbers = list(numbers)
    columns = {"step": numbers, "duration_us": [n * 1000 for n in numbers]}
    columns.update(data_wait_us=[500] * len(numbers), gc_us=[250] * len(numbers))
    named = [{"name": name, "first_step": first, "values": v} for name, first, v in series]
    return {"steps": {**columns, "series": named, **fields}}


def paged_history(request):
    """Steps 3 to 9, three to a page. Memory is first read in step 5."""
    first = max(int(request["first_step"]), 3)
    numbers = range(first, min(first + 3, 10))
    read = [n for n in numbers if n >= 5]
    series = [("memory_bytes", read[0], [n * 100 for n in read])] if read else []
    series.append(("fan_ratio", first, [0.5] * len(numbers)))
    return page(numbers, series, **({"next_step": first + 3} if first + 3 < 10 else {}))


@pytest.fixture
def steps_from(fake_host):
    def ask(answer, first_step=0):
        ask.agent = agent = fake_host.agent(1)
        agent.connection.answers["get_steps"] = answer
        return fake_host.run(queries.steps(agent, first_step))

    return ask


@pytest.mark.parametrize("first_step", [0, 7, 10])
def test_steps_come_from_the_cursor_on_with_their_memory(shared_site, first_step):
    shared_site.client.info()
    with (
        FakeAgent(shared_site.settings.agent_socket) as agent,
        closing(Channel(shared_site.settings, None)) as channel,
    ):
        agent.answers["get_steps"] = paged_history
        request = pb.GetStepsRequest(selector={"pids": [os.getpid()]}, first_step=first_step)
        with agent.serving():
            [response] = channel.stub.GetSteps(request, timeout=60)
    found = wire.value(response.steps, ProcessSteps)
    numbers = range(max(first_step, 3), 10)
    assert found.steps == tuple(
        Step(step=n, duration_ms=n, data_wait_ms=0.5, gc_ms=0.25, memory_bytes=n * 100 * (n >= 5))
        for n in numbers
    )
    memory = [(s.first_step, s.values) for s in found.series if s.name == "memory_bytes"]
    read = [n for n in numbers if n >= 5]
    assert memory == ([(read[0], tuple(n * 100 for n in read))] if read else [])


def test_the_cursor_is_followed_and_each_series_is_joined(steps_from):
    found = steps_from(paged_history)
    cursors = [
        request["first_step"] for request in steps_from.agent.connection.received("get_steps")
    ]
    assert cursors == [0, 6, 9]
    assert Series(name="fan_ratio", first_step=3, values=(0.5,) * 7) in found.series


@pytest.mark.parametrize(
    ("answer", "requests"),
    [
        (lambda first: page([], next_step=first + 1), queries.MAX_PAGES),
        (lambda first: page([5], next_step=5), 2),
        (lambda first: page(range(first, first + 4000), next_step=first + 4000), 3),
    ],
    ids=["endless pages", "a cursor that stands still", "endless steps"],
)
def test_an_agent_cannot_keep_the_daemon_asking(steps_from, answer, requests):
    steps_from(lambda request: answer(request["first_step"]))
    assert len(steps_from.agent.connection.sent) == requests


def test_an_agent_that_answers_each_page_slowly_is_given_up_on(fake_host, monkeypatch):
    async def slowly(timeout, **request):
        await asyncio.sleep(min(timeout, 1.5))
        return await ask(timeout, **request) if timeout >= 1.5 else None

    monkeypatch.setattr(queries, "time", fake_host.clock)
    agent = fake_host.agent(1)
    agent.connection.answers["get_steps"] = lambda r: page([9], next_step=r["first_step"] + 1)
    ask, agent.connection.ask = agent.connection.ask, slowly
    found = fake_host.run(queries.steps(agent, 0))
    assert (found.process.stale, found.steps) == (True, ())
    assert fake_host.clock.elapsed == pytest.approx(4, abs=0.01)


def test_bad_series_are_left_out_and_the_steps_can_still_be_sent(steps_from):
    series = [
        ("Bad name_bytes", 1, [1, 1, 1, 1]),
        ("elsewhere_bytes", 2**64 - 1, [1, 1]),
        ("too_long_bytes", 0, [9, 1, 2, 3, 4, 9]),
        ("gap_ratio", 1, [0.1, math.nan, 0.3, 0.4]),
        ("memory_bytes", 1, [-5, 1e300, math.inf, 7]),
    ]
    found = steps_from(page([1, 2, 3, 4], series))
    assert found.series == (
        Series(name="too_long_bytes", first_step=1, values=(1, 2, 3, 4)),
        Series(name="gap_ratio", first_step=3, values=(0.3, 0.4)),
        Series(name="memory_bytes", first_step=4, values=(7,)),
    )
    sent = pb.GetStepsResponse(steps=wire.fields(found))
    assert [step.memory_bytes for step in sent.steps.steps] == [0, 0, 0, 7]


def test_the_number_of_series_is_limited(steps_from):
    found = steps_from(page([1], [(f"g{n}_bytes", 1, [n]) for n in range(100)]))
    assert len(found.series) == MAX_GAUGES
