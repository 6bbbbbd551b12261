"""Finding the loop that takes the steps."""

import sys

import pytest

from profd.agent._process import step_loop

JOB = """
def epoch():
    for batch in range(2):
        step()
        {padding}
        seen["in the loop"] = is_outside()
    seen["below it"] = is_outside()
for _ in range(2):
    epoch()
    seen["in its caller"] = is_outside()
"""


@pytest.mark.parametrize("lines", [1, 300])
def test_only_the_innermost_loop_around_a_step_counts(monkeypatch, lines):
    monkeypatch.setattr(step_loop, "loop", None)
    seen = {}
    names = {"step": step_loop.find, "is_outside": lambda: step_loop.is_outside(sys._getframe())}
    source = JOB.format(padding="; ".join(["len(seen)"] * lines))
    exec(compile(source, "train.py", "exec"), {**names, "seen": seen})
    assert seen == {"in the loop": False, "below it": True, "in its caller": True}
