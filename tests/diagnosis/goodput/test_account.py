"""Dividing the time of made-up jobs, with a fake clock and a sample every 100 ms."""

import random
from collections import Counter

import pytest
from msgspec.structs import asdict

from profd._diagnosis.goodput import evidence
from profd._diagnosis.goodput.account import Account
from profd._diagnosis.goodput.kinds import KINDS, MAX_ACTIVITIES
from profd.agent._link import link
from profd.agent._process import threads
from profd.agent._recorders.sampling.sampler import Round, Sample
from profd.agent._run_log import thinning
from profd.agent._run_log.run_log import RunLog
from profd.agent._steps import input_wait
from profd.agent._steps.history import History
from profd.daemon._agents import connection, run_log
from tests.support.clock import FakeClock

LIBRARIES = "/venv/lib/python3.11/site-packages/"
TICK_NS = 100_000_000


def own(function, line=1):
    return ((function, "/job/train.py", line),)


def library(file, function):
    return ((function, LIBRARIES + file, 1),)


MODEL = library("torch/nn/modules/module.py", "Module._call_impl") + own("Net.forward")
BACKWARD = library("torch/autograd/__init__.py", "backward")
LOADER = library("torch/utils/data/dataloader.py", "__next__") + own("decode")
SAVE = library("torch/serialization.py", "save")
TRAINER = own("<module>") + library("transformers/trainer.py", "Trainer.train")


class Job:
    """Plays a job, its agent, and a daemon that reads the run log every `follow_s`."""

    def __init__(self, clock):
        self.clock, self.sampled, self.follow_s = clock, True, 10
        self.history, self.account = History(), Account()
        self.began = self.due = self.read_at = clock.ns
        self.log = RunLog(self.history)
        self.log.start_sampling(self)

    def expose(self):
        pass

    def is_off(self, ident):
        return self.no_grad

    def sample(self, stack, no_grad=False, held=0, ident=0):
        self.no_grad = no_grad
        self.log.take(Round(0, held, [Sample(ident or threads.get_ident(), 1, "", stack, "")]))

    def read(self):
        self.read_at, has_more = self.clock.ns, True
        while has_more:
            sent = link.encode({"run_log": self.log.page(self.account.until)})
            page = connection.decode(sent).run_log
            self.account.add(run_log.page(page, self.account.until))
            has_more = page.has_more

    def run(self, seconds, stack, no_grad=False):
        end = self.clock.ns + round(seconds * 1e9)
        while self.due < end:
            self.clock.ns, self.due = self.due, self.due + TICK_NS
            if self.sampled:
                self.sample(stack, no_grad)
            self.log.tick()
            if self.clock.ns - self.read_at > self.follow_s * 1e9:
                self.read()
        self.clock.ns = end

    def wait(self, seconds, stack, no_grad=False):
        self.run(seconds, stack + LOADER, no_grad)
        input_wait.total_ns += round(seconds * 1e9)

    def train(self, steps, seconds=0.033, loop=None):
        for _ in range(steps):
            self.run(seconds / 3, (loop or own("main", 10)) + MODEL)
            self.run(seconds * 2 / 3, (loop or own("main", 11)) + BACKWARD, no_grad=True)
            self.history.advance()

    def activities(self):
        self.read()
        now, found = self.clock.ns, list(map(asdict, self.account.activities(self.history.source)))
        assert sum(each["seconds"] for each in found) == pytest.approx((now - self.began) / 1e9)
        assert len(found) <= MAX_ACTIVITIES and {each["kind"] for each in found} <= set(KINDS)
        return found

    def seconds(self, kind):
        return sum(each["seconds"] for each in self.activities() if each["kind"] == kind)

    def longest(self, kind):
        return next(each for each in self.activities() if each["kind"] == kind)


@pytest.fixture
def fresh(monkeypatch):
    for name in ("total_ns", "thread"):
        monkeypatch.setattr(input_wait, name, 0)
    return Job(FakeClock(monkeypatch, "profd.agent"))


@pytest.fixture
def job(fresh):
    fresh.history.source = "optimizer"
    fresh.run(2, own("build"))
    fresh.train(50)
    return fresh


def near(seconds):
    return pytest.approx(seconds, rel=0.1)


def test_one_stall_is_one_stretch_whatever_hiccups_its_function_has_had(job):
    for seconds in 0.6, 0.6, 90:
        job.run(seconds, own("upload"))
        job.train(100)
    assert job.longest("other")["stretches"] == 1
    job.run(30, own("upload"))
    job.train(100)
    assert job.longest("other")["stretches"] == 2


@pytest.mark.parametrize("no_grad", [True, False])
def test_an_evaluation_is_found_whatever_its_name_and_owns_its_waits(job, no_grad):
    for _ in range(4):
        for _ in range(20):
            job.wait(0.06, own("main", 20) + own("score", 30), no_grad)
            job.run(0.07, own("main", 20) + own("score", 31) + MODEL, no_grad)
        job.run(0.4, own("main", 20) + own("score", 35))
        job.train(100)
    found = job.longest("evaluation")
    assert (found["seconds"], found["stretches"]) == (near(12), 4)
    assert found["where"].startswith("score (/job/train.py:3")
    assert found["last_end_s"] == near(3.3)
    assert job.seconds("input") < 0.5 and job.seconds("startup") == near(2)


def test_one_line_may_both_train_and_evaluate(job):
    for _ in range(3):
        for _ in range(20):
            job.wait(0.03, own("main", 9))
            job.run(0.08, own("main", 10) + MODEL, no_grad=True)
        job.train(100)
    assert job.seconds("evaluation") == near(6.6)


def test_an_evaluation_that_mostly_waits_outside_no_grad_is_not_input(job):
    for _ in range(6):
        for _ in range(100):
            job.wait(0.019, own("main", 19))
            job.run(0.002, own("main", 20) + MODEL, no_grad=True)
        job.wait(0.5, own("main", 9))
        job.train(100)
    assert (job.seconds("evaluation"), job.seconds("input")) == (near(12.6), near(3))


def test_a_frozen_teacher_in_every_step_is_training_though_batches_vary(job):
    sizes = random.Random(0)
    for _ in range(600):
        size = sizes.choice((1, 1, 1, 2, 4))
        job.run(0.011 * size, own("main", 9) + MODEL, no_grad=True)
        job.train(1, 0.022 * size)
    assert job.seconds("evaluation") + job.seconds("other") < 0.02 * job.seconds("training")


def test_an_evaluation_that_is_shorter_than_a_step_is_found(job):
    job.train(40, 1)
    for _ in range(10):
        job.run(0.4, own("main", 20) + own("score") + MODEL, no_grad=True)
        job.train(3, 1)
    assert job.seconds("evaluation") == near(4)


def test_checkpoints_that_fall_between_samples_are_counted(job):
    steps = random.Random(0)
    for _ in range(200):
        job.run(0.04, own("main", 20) + own("keep") + SAVE)
        job.train(steps.randint(20, 30), 0.002)
    assert job.seconds("checkpoint") == pytest.approx(8, rel=0.15)


def test_a_stall_in_a_line_of_every_step_is_other_even_while_it_lasts(job):
    job.run(100, own("main", 11) + BACKWARD)
    found = job.longest("other")
    assert (found["seconds"], found["where"]) == (near(100), "main (/job/train.py:11)")
    assert found["stretches"] == 1


def test_a_call_that_holds_the_gil_gets_the_time_by_which_its_sample_is_late(job):
    job.clock.advance(3)
    late, job.due = job.clock.ns - job.due, job.clock.ns + TICK_NS
    job.sample(own("keep") + SAVE, held=late)
    job.train(20)
    assert job.seconds("checkpoint") == near(3)


def test_under_a_framework_the_place_is_its_function(job):
    job.train(50, loop=TRAINER)
    job.run(2, TRAINER + library("transformers/trainer.py", "Trainer.evaluate") + MODEL, True)
    assert job.longest("evaluation")["where"].startswith("Trainer.evaluate (")


def test_a_tracker_that_runs_the_job_logs_only_when_the_job_calls_it(job):
    sweep = own("<module>") + library("wandb/agents/pyagent.py", "Agent._run_job") + own("main")
    job.train(50, loop=sweep)
    job.run(2, sweep + library("wandb/sdk/wandb_run.py", "Run.log"))
    job.train(50, loop=sweep)
    assert job.seconds("logging") == near(2)


def test_importing_the_compiler_is_not_compiling(fresh):
    fresh.run(2, own("build") + library("torch/_dynamo/convert_frame.py", "<module>"))
    fresh.run(3, own("main") + library("torch/_dynamo/convert_frame.py", "_compile"))
    fresh.train(10)
    assert (fresh.seconds("startup"), fresh.seconds("compilation")) == (near(2), near(3))


@pytest.mark.parametrize("no_grad", [True, False])
def test_inference_is_other_until_the_job_trains(fresh, no_grad):
    fresh.run(2, own("build"))
    fresh.run(20, own("answer") + MODEL, no_grad)
    assert (fresh.seconds("startup"), fresh.seconds("other")) == (near(2), near(20))
    fresh.history.source = "optimizer"
    fresh.train(10)
    assert fresh.seconds("evaluation" if no_grad else "training") == near(20)


def test_a_server_that_runs_its_model_on_other_threads_has_started(fresh):
    fresh.sample(own("answer") + MODEL, ident=1)
    fresh.run(20, own("listen"))
    assert fresh.seconds("other") == near(20)


def test_the_steps_alone_give_input_and_long_steps(job):
    job.sampled = False
    for step in range(200):
        job.wait(0.01, own("main"))
        job.run(3 if step == 100 else 0, own("keep") + SAVE)
        job.train(1)
    assert (job.seconds("input"), job.seconds("other")) == (near(2), near(3))


DRAW = library("torch/distributions/categorical.py", "Categorical.sample")


def test_a_rollout_is_not_evaluation_though_an_evaluation_draws_too(job):
    for turn in range(100):
        for _ in range(30):
            job.run(0.004, own("main", 20) + own("policy", 5) + MODEL, no_grad=True)
            job.run(0.0031, own("main", 20) + own("policy", 6) + DRAW, no_grad=True)
        job.train(16, 0.005)
        if turn % 20 == 0:
            job.run(2, own("main", 30) + own("evaluate") + own("policy", 6) + DRAW, no_grad=True)
            job.train(5, 0.005)
    assert (job.seconds("rollout"), job.seconds("evaluation")) == (near(21.3), near(10))
    assert job.longest("rollout")["where"].startswith("policy (")


@pytest.mark.parametrize("line", [5, 6])
def test_a_first_rollout_is_one_though_only_later_ones_are_seen_to_draw(fresh, line):
    fresh.history.source = "optimizer"
    fresh.run(2, own("build"))
    for turn in range(5):
        fresh.run(0.3, own("main", 20) + own("policy", 5) + MODEL, no_grad=True)
        fresh.run(0.2 * bool(turn), own("main", 20) + own("policy", line) + DRAW, no_grad=True)
        fresh.train(16, 0.02)
    assert (fresh.seconds("rollout"), fresh.seconds("evaluation")) == (near(2.3), 0)


def test_generation_in_every_step_is_a_rollout(job):
    generate = library("transformers/generation/utils.py", "GenerationMixin.generate")
    for _ in range(60):
        job.run(0.81, own("main", 20) + generate + MODEL, no_grad=True)
        job.train(1, 0.3)
    assert (job.seconds("rollout"), job.seconds("evaluation")) == (near(48.6), 0)


def test_a_daemon_that_starts_late_still_has_the_whole_run(job):
    """There are more evaluations than the log keeps the edges of, and one brief checkpoint."""
    job.follow_s = float("inf")
    for turn in range(700):
        job.run(0.61, own("main", 20) + own("score") + MODEL, no_grad=True)
        job.train(8, 0.12)
        if turn == 20:
            job.run(1.5, own("main", 21) + own("keep") + SAVE)
            job.train(1)
    assert len(job.log._samples) <= thinning.MAX_SAMPLES < 1100 / 0.1 / 4
    assert len(job.log._edges) <= thinning.MAX_EDGES
    assert (job.seconds("evaluation"), job.seconds("training")) == (near(427), near(672))
    assert (job.seconds("checkpoint"), job.seconds("startup")) == (near(1.5), near(2))


def test_any_job_adds_up_in_bounded_size(job):
    choose = random.Random(0)
    endings = [(), MODEL, BACKWARD, LOADER, SAVE, library("tqdm/std.py", "tqdm.update")]
    for turn in range(600):
        stack = own("main", choose.randint(1, 3)) + own(f"f{choose.randint(0, 200)}")
        seconds = choose.choice((0.001, 0.05, 0.3, 0.3, 1, 7))
        choose.choice((job.run, job.wait))(seconds, stack + choose.choice(endings), turn % 3 == 0)
        job.train(3000 if turn % 200 == 0 else choose.choice((0, 1, 5)), choose.choice((1e-6, 0.1)))
        if turn % 20 == 0:
            job.activities()
    assert Counter(each["kind"] for each in job.activities())["training"] == 1


FIT = own("<module>") + library("lightning/pytorch/trainer/trainer.py", "Trainer.fit")
VALIDATE = FIT + library("lightning/pytorch/loops/evaluation_loop.py", "_EvaluationLoop.run")
TRL = own("<module>") + library("trl/trainer/sft_trainer.py", "SFTTrainer.train") + TRAINER[1:]
LLAMA = MODEL[:1] + library("transformers/models/llama/modeling_llama.py", "LlamaMLP.forward")


@pytest.mark.parametrize(
    ("stack", "function"),
    [
        (VALIDATE + own("validation_step") + MODEL, "validation_step"),
        (VALIDATE + LOADER, "_EvaluationLoop.run"),
        (FIT + own("training_step") + library("lightning/core/module.py", "log"), "training_step"),
        (TRL + library("transformers/trainer.py", "Trainer.evaluate") + LLAMA, "Trainer.evaluate"),
        (
            TRAINER + library("transformers/trainer.py", "_save_checkpoint") + SAVE,
            "_save_checkpoint",
        ),
        (own("keep") + SAVE + own("Remote.write"), "keep"),
        (own("main") + LLAMA, "main"),
        ((*own("main"), ("call", "/tmp/torchinductor_me/ab/c.py", 9)), "main"),
        (library("tuner/cli.py", "main") + library("tuner/run.py", "keep") + SAVE, "keep"),
    ],
)
def test_the_place_of_an_activity_is_the_jobs_line_or_its_frameworks(stack, function):
    assert evidence.read(stack).place.function == function


def test_the_pages_that_are_left_at_exit_complete_the_account(job):
    job.read()
    job.log.delivered, job.follow_s = job.account.until // 2, 1000  # it need not know of the last
    job.train(2000)
    job.run(3, own("keep") + SAVE)
    pages = list(job.log.rest())
    assert len(pages) > 1
    for sent in pages:
        page = connection.decode(link.encode({"run_log": sent})).run_log
        job.account.add(run_log.page(page, job.account.until))
    assert job.account.until == job.clock.ns - job.began
    assert (job.seconds("training"), job.seconds("checkpoint")) == (near(2050 * 0.033), near(3))


def test_the_steps_before_a_kill_count_as_training_without_their_samples(job):
    job.read()
    starts = [(51 + n, job.account.until + (n + 1) * 33_000_000) for n in range(100)]
    job.account.add(job.account.unsampled(starts, starts[-1][1] + 2 * 10**9))
    found = {each.kind: each.seconds for each in job.account.activities("optimizer")}
    assert found == {"startup": near(2), "training": near(150 * 0.033), "other": near(2)}
