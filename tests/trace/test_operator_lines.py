"""The line of an operator is called sure only if a stack sample proves it."""

import random

import pytest

from profd.trace import Kind, load
from profd.trace._analysis.origins import Origins
from profd.trace._summary import analyse
from tests.support.scenes import Scene
from tests.support.sources import PID, capture, ns, steps


@pytest.mark.parametrize("seed", range(10))
def test_a_sure_line_is_right_and_a_sample_serves_every_step_of_its_kind(tmp_path, seed):
    chance, scene = random.Random(seed), Scene()
    # The programs have as many operators as each other, and each name stands for one line.
    programs = [chance.sample(range(100 * at, 100 * at + 50), 12) for at in (1, 2)]
    sampled = set()
    for _ in range(12):
        for line in chance.choice(programs):
            if chance.random() < 0.15:
                sampled.add(line)
                stack = {"t": "stack", "id": line, "frames": [["train", "/job/train.py", line]]}
                time = ns(scene.now + 20)
                scene.lines += [stack, {"t": "sample", "stack": line, "tid": PID, "time": time}]
            scene.run(f"aten::{line}", chance.randint(50, 500)).wait(chance.randint(1, 50))
        scene.end_step()
    trace = load(capture(tmp_path, [*steps(*scene.boundaries), *scene.lines], scene.events))

    rows = trace.rows(Kind.HOST)
    origins = Origins(trace, analyse(trace)[1], rows)
    labels = list(origins.lines)
    for row, number, away in zip(rows, origins.line, origins.away, strict=True):
        line = int(trace.names[trace.events.name[row]].removeprefix("aten::"))
        assert bool(number and not away) == (line in sampled)
        assert (labels[number] == f"train (/job/train.py:{line})") == (line in sampled)
