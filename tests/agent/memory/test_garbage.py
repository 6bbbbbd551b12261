"""Cycles that wait for a collection."""

import gc

import pytest

from profd.agent._memory import garbage, objects

SIZE = 100_000


class Node:
    def __init__(self, before):
        self.value, self.before, self.after = bytearray(SIZE), before, self
        if before:
            before.after = self


@pytest.fixture
def uncollected():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("length", [1, 4, 20])
def test_members_of_one_cycle_weigh_as_much_as_separate_ones(uncollected, length):
    for _ in range(40 // length):
        last = None
        for _ in range(length):
            last = Node(last)
    name, last = objects.type_name(last), None
    [found] = [each for each in garbage.commonest(lambda: None) if each["name"] == name]
    assert found["length"] == 40 and found["bytes"] == pytest.approx(40 * SIZE, rel=0.1)
