"""One ending for each thing that keeps the agent out of them. `make exits` runs all the rest."""

import subprocess
import sys

import pytest

from profd.model import State
from tests.exits.bench import Bench
from tests.exits.kinds import Kind, Moment


@pytest.fixture(scope="module")
def bench(shared_site):
    return Bench(shared_site)


@pytest.mark.parametrize(
    ("kind", "recorder", "status"),
    [
        (Kind("exit"), "kineto", 4),
        (Kind("signal at exit"), "kineto", 0),
        (Kind("exit", process="c_fork"), "kineto", 0),
        (Kind("sys.exit", process="fork"), "kineto", 0),
        (Kind("sys.exit", process="c_fork"), "ring", 0),
    ],
    ids=lambda value: f"{value.way} in {value.process}" if isinstance(value, Kind) else None,
)
def test_a_job_that_is_being_recorded_ends_as_it_does_with_no_agent(bench, kind, recorder, status):
    ending, phase = bench.trial(kind, Moment(recorder, "recording"))
    assert (ending, phase) == (bench.reference(kind), "recording")
    assert ending.status == status and "C's exit handler" in ending.stdout


def test_a_child_ends_with_the_last_thread_of_its_own(bench):
    kind = Kind("return", process="captured thread's_fork")
    ending, _ = bench.trial(kind, Moment("kineto", "recording"))
    assert (ending.status, ending.stdout[-2:]) == (0, ["C++'s destructor", "child 0"])


def test_the_tracer_of_calls_stays_out_of_the_jobs_exit_handlers(shared_site, bench):
    job = shared_site.job("endings.traced_at_exit", env=bench.env)
    shared_site.trigger(job, until=State.RECORDING, until_stopped=True, stacks=True)
    assert job.ask("is_traced")
    job.process.stdin.close()
    assert job.expect("traced") is False
    job.wait()


def test_children_that_are_forked_in_c_do_not_wait_for_the_agents_threads(bench):
    assert bench.c_forks(12, seed=1) == {"0": 12}


@pytest.mark.parametrize(("way", "printed"), [("return", ["destroyed"]), ("exit", [])])
def test_only_an_orderly_exit_destroys_torchs_static_objects(bench, way, printed):
    assert bench.start("torchs_destructor", way).remaining_lines() == printed


def test_a_first_finish_makes_no_static_that_an_exit_could_destroy_under_it(bench, shared_site):
    job = bench.start("destructors_of_a_finish")
    job.expect("ready")
    shared_site.trigger(job, active_iters=2, recorder="kineto")
    assert job.expect("added") == 0
    job.kill()


def test_what_a_signal_handler_raises_in_the_agents_fork_hook_reaches_the_child(bench):
    job = bench.start("signal_in_fork_hook")
    assert job.expect("child") == 8
    job.wait()


def test_a_fork_of_pythons_is_not_taken_for_one_in_c(bench):
    assert bench.start("hook_before_the_agents").expect("failure") == ""


def test_the_agents_threads_have_full_stacks_and_the_jobs_size_stays(bench, shared_site):
    job = bench.start("small_stacks")
    job.expect("ready")
    shared_site.capture(job, active_iters=2, shapes=True)
    assert job.ask("size_is_kept")
    job.finish()


STARTS_AFTER_A_FORK = """
import os
from profd import agent
from profd.agent._process import guard

if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
agent.start()
agent.step()
assert not guard.failure
"""

RECURSES = """
import gc, profd.agent.auto
from profd.agent._process import gc_timing

def recurse():
    return [[], recurse()]

gc.set_threshold(1)
for _ in range(3):
    try:
        recurse()
    except RecursionError:
        pass
gc.disable()
before = gc_timing.total_ns[0]
__import__("time").sleep(0.3)
gc.collect(0)
assert 0 < gc_timing.total_ns[0] - before < 0.3e9
"""


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(STARTS_AFTER_A_FORK, id="an agent that starts in a child stays on"),
        pytest.param(RECURSES, id="a collection at the recursion limit is silent"),
    ],
)
def test_with_no_torch(shared_site, code):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=shared_site.env, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
