"""Past steps, of which the flight recorder has kept the operators of only some."""

from itertools import product

import pytest

from profd.model import Options
from profd.model._records import POSTMORTEM_CALLER
from profd.trace import load, summarize
from tests.support.scenes import Scene
from tests.support.sources import manifest, steps, target


def summary_of(folder, recorded, slow, caller):
    scene = Scene()
    for number, has_operators in enumerate(recorded):
        scene.wait(300_000 * (number == slow), "upload")
        scene.train() if has_operators else scene.wait(10_000).end_step()
    lines = [
        line | {"operators": has_operators}
        for line, has_operators in zip(steps(*scene.boundaries), recorded, strict=True)
    ]
    made = target(folder, [*lines, *scene.lines], scene.events)
    return summarize(load(manifest(folder, made, options=Options(last_steps=5), caller=caller)))


@pytest.mark.parametrize("slow", [None, 1, 3])
def test_the_step_in_which_a_process_died_never_changes_the_verdict(tmp_path, slow):
    for number, recorded in enumerate(product((True, False), repeat=4)):
        dead = summary_of(tmp_path / f"dead{number}", recorded, slow, POSTMORTEM_CALLER)
        alive = summary_of(tmp_path / f"alive{number}", recorded[:-1], slow, "local")
        assert any("died in step 3" in warning for warning in dead.warnings)
        assert dead.verdict == alive.verdict, recorded
