"""Reading torch's recorder of collectives in a live rank."""

import pytest
import torch

from profd.client import diagnose_hang
from profd.model import Selector
from tests.support.site import eventually

ENV = {"PROFD_JOB": "bert", "TORCH_FR_BUFFER_SIZE": "2000"}  # the default only in later versions


def start(site, **env):
    site.client.info()
    jobs = site.ranks("deaths.waiting", env={**ENV, **env})
    return jobs, Selector(jobs=("bert",))


def finish(jobs):
    for job in jobs:
        job.process.stdin.close()
    for job in jobs:
        job.wait()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="gloo has no recorder")
def test_a_reading_imports_nothing_and_the_collective_then_finishes(site):
    jobs, who = start(site)
    [wait] = eventually(lambda: diagnose_hang(site.client, who).waits)
    assert (wait.ranks, wait.waits_for) == ((0,), (1,))
    assert (wait.collective, wait.sequence) == ("all_reduce", 2101)
    assert [job.ask("report")["imported"] for job in jobs] == [[], []]
    finish(jobs)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="gloo has no recorder")
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("thread", "raised ValueError: the batch is corrupt, in exception"),
        ("finaliser", "raised ValueError: the batch is corrupt, in exception"),
        ("clean", "never arrived: its program has ended"),
    ],
)
def test_a_rank_that_is_stuck_in_its_exit_is_not_said_to_hold_the_gil(site, how, words):
    site.client.info()
    site.ranks("deaths.lingering", how, env=ENV)
    who = Selector(jobs=("bert",))
    found = eventually(lambda: (each := diagnose_hang(site.client, who)).waits and each)
    assert found.culprits == (1,) and words in found.finding and "GIL" not in found.finding


def test_a_recorder_that_is_off_leaves_the_stacks(site):
    jobs, who = start(site, TORCH_FR_BUFFER_SIZE="0")
    for stacks in site.client.stacks(who):
        assert stacks.threads and "switched off" in stacks.collectives.problem
    finish(jobs)
