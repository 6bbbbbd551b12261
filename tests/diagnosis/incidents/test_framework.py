"""Where the job's only frame is one call of a framework, the place is below that call."""

import pytest

from profd._diagnosis.frames import Frame, line_label
from profd._diagnosis.incidents import blame
from profd.agent._shared.samples import Seen
from profd.client import Rule
from tests.support.site import eventually

MAIN = ("<module>", "train.py", 9)


def place(stack, baseline):
    return line_label(blame.place(tuple(map(Frame._make, stack)), baseline))


def calls(*functions, package="coach"):
    return tuple((function, f"/site-packages/{package}/loop.py", 1) for function in functions)


FIT = (MAIN, *calls("Coach.fit", "Coach._epoch"))
MODEL = calls("Module._call_impl", package="torch")
TRAINING = (*FIT, *calls("Coach.learn"), *MODEL)
VALIDATING = (*FIT, *calls("Coach._after", "Coach.on_end", "Coach.validate", "Coach.batch"), *MODEL)
NORMAL = [Seen(TRAINING, 10, step) for step in range(9)]


def test_the_place_is_the_first_public_function_that_normal_steps_do_not_run():
    with_one_long_step = [*NORMAL, Seen(VALIDATING, 1000, 9)]
    for baseline in (NORMAL, with_one_long_step):
        assert place(VALIDATING, baseline).startswith("Coach.validate (")
    assert place((*FIT, *calls("Coach._save")), NORMAL).startswith("Coach._save (")
    assert place(TRAINING, NORMAL).startswith("Coach.learn (")


def test_the_jobs_own_line_is_named_wherever_it_says_something():
    assert place((*VALIDATING, ("collate", "train.py", 2)), NORMAL) == "collate (train.py:2)"
    upload = (("<module>", "train.py", 12), *calls("upload"))
    assert place(upload, NORMAL) == "<module> (train.py:12)"
    backward = (MAIN, *calls("backward", package="torch"))
    assert place(backward, [Seen(backward, 10)]) == "<module> (train.py:9)"


def test_an_evaluation_is_named_and_not_the_model_that_training_runs_too():
    forward = ("Net.forward", "train.py", 3)
    module = (("Module._call_impl", "/site-packages/torch/nn/modules/module.py", 1), forward)
    normal = [Seen((MAIN, *module), 10, step) for step in range(9)]
    score = (("<module>", "train.py", 12), ("score", "train.py", 20), *module)
    assert place(score, normal) == "score (train.py:20)"
    assert place((MAIN, *module), normal) == "Net.forward (train.py:3)"


def test_generated_code_is_not_the_jobs_unless_the_job_is_a_string():
    kernel = ("call", "/tmp/torchinductor_me/ab/c.py", 40)
    assert place((MAIN, kernel), []) == "<module> (train.py:9)"
    inline = (("<module>", "<string>", 8), ("keep", "<string>", 3), *calls("save", package="torch"))
    assert place(inline, []) == "keep (<string>:3)"


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_trainers_evaluation_is_named(site):
    site.client.add_rule(Rule(slow_factor=3))
    job = site.job("frameworks.evaluating")
    eventually(lambda: any("Trainer.evaluate (" in i.where for i in site.client.incidents(job.pid)))
