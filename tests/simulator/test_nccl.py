"""The simulated NCCL behaves as its sources say, under whichever back end this torch has."""

import re
import signal
from pathlib import Path

import pytest

from tests.simulator.site import PROMPT_WATCHDOG

pytestmark = pytest.mark.sim


@pytest.fixture
def ask(sim_site):
    def answers(name, *args, count=2, **env):
        jobs = sim_site.ranks(f"nccl_model.{name}", *args, count=count, env=env, ready=False)
        return [job.expect("answer") for job in jobs]

    return answers


@pytest.mark.parametrize("kind", ["all_reduce", "all_to_all", "send", "batch"])
def test_a_call_returns_at_once_and_its_stream_waits_for_the_peer(ask, kind):
    assert ask("late_peer", kind) == [True, None]


def test_two_ranks_that_both_send_before_they_receive_hang(ask):
    assert ask("both_send_first") == [True, True]


def test_every_collective_ends_and_each_rank_has_only_its_own_context(ask):
    assert ask("every_collective") == [[0], [1]]


def test_a_rank_gathers_its_own_value_from_all(ask):
    assert ask("gathers") == [[5, 5], [6, 6]]


def test_a_sub_group_waits_only_for_its_own_ranks(ask):
    assert ask("pairs", count=4) == [[0, False], [0, True], [1, False], [1, False]]


@pytest.mark.parametrize("how", ["not", "size", "type", "kind"])
def test_collectives_hang_if_they_differ(ask, how):
    assert ask("differ", how) == [how != "not"] * 2


def test_collectives_that_differ_can_be_made_to_pair_up(ask):
    assert ask("differ", "size", SIMCUDA_MISMATCH_HANGS="0") == [False, False]


def test_each_launch_of_a_graph_meets_the_peers_anew(ask):
    assert ask("in_a_graph") == [True, False]


@pytest.mark.parametrize(
    ("network", "timeout_s", "words"),
    [("0", "2", "timed out|timeout"), ("1", "100", "remote process exited")],
    ids=["in one machine, at the timeout", "over a network, at once"],
)
def test_a_lost_peer_ends_the_rank_that_waits(sim_site, network, timeout_s, words):
    env = {"SIMCUDA_NETWORK": network, **PROMPT_WATCHDOG}
    waiting, lost = sim_site.ranks("nccl_model.waits_for_rank_one", timeout_s, env=env)
    lost.kill()
    assert waiting.process.wait(60) == -signal.SIGABRT, waiting.stderr
    assert re.search(words, waiting.stderr), waiting.stderr
    assert ("remote process" in waiting.stderr) == (network == "1")


def test_ranks_meet_in_memory_that_goes_with_them(sim_site):
    job, _ = sim_site.ranks("nccl_model.waits_for_rank_one", "100")
    maps = Path(f"/proc/{job.pid}/maps").read_text()
    assert "/memfd:simulated-nccl" in maps and "/dev/shm" not in maps
