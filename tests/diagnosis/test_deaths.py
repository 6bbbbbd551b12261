"""Which deaths belong together, and which came first."""

import shutil
import signal

import pytest
from msgspec.structs import replace

from profd._diagnosis.deaths.order import belongs, dead_ranks, merged
from profd._diagnosis.hangs.explanation import explain_hang
from profd.cli._render.postmortems import print_diagnosis
from profd.client import diagnose_death
from profd.model import Death, Frame, Gauge, Postmortem, Step
from profd.model._collectives import Collective, Collectives
from profd.model._postmortems import MemoryReading
from tests.support.site import ROOT

LOST = "RuntimeError: [/src/third_party/gloo/gloo/transport/tcp/pair.cc:553] Connection closed"
REDUCE = (Frame(function="all_reduce", file="/torch/distributed/distributed_c10d.py", line=1),)
BARRIER = (replace(REDUCE[0], function="barrier"),)
SAVE = (Frame(function="save", file="train.py", line=9),)


def death(rank, time, exit_after=0.0, **fields):
    cause = "exception" if "exception" in fields else "signal" if "signal" in fields else "status"
    defaults = {"cause": cause, "role": "trainer", "world_size": 3, "job": "bert", "host": "a"}
    defaults |= {"pid": 100 + (rank or 0), "ancestors": (99,), "started": 1.0}
    return Death(rank=rank, time=time, ended=time + exit_after, **defaults | fields)


def launcher(time, exception):
    return death(None, time, exception=exception, role="launcher", pid=99, ancestors=())


def stalled(rank, frames, number):
    steps = (Step(step=1, duration_ms=100),)
    fields = {"frames": frames, "where": frames[0].function, "steps": steps, "since_step_s": 600}
    return death(rank, 10 + rank / 100, signal=number, **fields)


TERM = {"signal": signal.SIGTERM}
CASES = {
    "an exception, whose rank is slower to exit than those that lose it": (
        [
            death(0, 10, exception=LOST),
            death(1, 10.1, 2, exception="ValueError"),
            death(2, 11, **TERM),
        ],
        [1],
    ),
    "a kill, seen just after the errors that it caused": (
        [death(0, 10, 0.3, exception=LOST), death(2, 10.01, signal=9), death(1, 10.5, **TERM)],
        [2],
    ),
    "one error in two ranks": (
        [death(r, 10 + r, exception="KeyError: 3", where="f") for r in (0, 1)]
        + [death(2, 12, **TERM)],
        [0, 1],
    ),
    "a download that fails is no lost peer": (
        [death(0, 10, exception="ConnectionResetError: by peer"), death(1, 11, exception=LOST)],
        [0],
    ),
    "a rank that left cleanly": (
        [death(2, 9, cause="clean", exit_status=0), death(0, 10, exception=LOST)],
        [2],
    ),
    "all stopped by a scheduler": ([death(r, 10 + r / 50, **TERM) for r in range(3)], []),
    "one stopped, and the rest by torchrun": (
        [*(death(r, 10 + r / 50, **TERM) for r in range(3)), launcher(11, "ChildFailedError")],
        [0],
    ),
    "all lost each other": ([death(r, 10 + r / 50, exception=LOST) for r in range(3)], []),
    "a hang that a scheduler ended": (
        [stalled(0, REDUCE, 15), stalled(1, SAVE, 15), stalled(2, REDUCE, 15)],
        [1],
    ),
    "a deadlock that was cancelled": (
        [stalled(0, REDUCE, 15), stalled(1, REDUCE, 15), stalled(2, BARRIER, 15)],
        [2],
    ),
    "a hang with no odd rank, that was cancelled": ([stalled(r, REDUCE, 9) for r in range(3)], []),
    "a hang that NCCL's watchdog ended": (
        [stalled(0, REDUCE, 6), stalled(1, REDUCE, 6), stalled(2, SAVE, 15)],
        [2],
    ),
    "a worker that was killed": (
        [
            death(1, 10, signal=9, role="worker", pid=7, ancestors=(101, 99)),
            death(1, 10.2, exception="RuntimeError: DataLoader worker (pid 7) is killed"),
            death(0, 11, exception=LOST),
        ],
        [1],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rank_that_failed_first_is_told_from_those_that_followed(case):
    deaths, culprits = CASES[case]
    diagnosis = diagnose_death(Postmortem(id="0", processes=tuple(deaths)))
    assert list(diagnosis.culprits) == culprits, diagnosis.finding
    assert diagnosis.processes[0].rank == (culprits or [0])[0]


def test_a_worker_that_was_killed_with_its_trainer_is_not_blamed():
    worker = death(0, 10, signal=9, role="worker", pid=7, ancestors=(100,))
    diagnosis = diagnose_death(Postmortem(id="0", processes=(worker, death(0, 10.01, signal=9))))
    assert diagnosis.processes[0].role == "trainer"


@pytest.mark.parametrize(
    "other",
    [{"started": 11.0}, {"job": "gpt"}, {"world_size": 8}, {"rank": 0}, {"time": 9000.0}],
    ids=["restarted", "another job", "another size", "the same rank", "hours later"],
)
def test_only_the_ranks_of_one_run_belong_together(other):
    first, second = death(0, 10), death(1, 12)
    assert belongs(second, [first]) and not belongs(replace(second, **other), [first])


def test_the_parts_of_two_hosts_are_joined_and_restarts_are_kept_apart():
    parts = [
        Postmortem(
            id=f"{host}{run}",
            processes=(death(rank, 10 + 20 * run + rank, host=host, started=20.0 * run),),
        )
        for rank, host in enumerate("ab")
        for run in range(2)
    ]
    found = [(each.id, [d.host for d in each.processes]) for each in merged(parts)]
    assert found == [("a0", ["a", "b"]), ("a1", ["a", "b"])]


@pytest.mark.parametrize(("rate", "advice"), [(10 << 20, "10 MB a second"), (0, "--memory")])
def test_a_job_that_ran_out_of_memory_is_told_what_to_run_next(rate, advice):
    curve = tuple(MemoryReading(age_s=60 - at, bytes=(1 << 30) + rate * at) for at in range(60))
    for exception, is_told in (("RuntimeError: can't allocate memory", True), ("KeyError", False)):
        ended = death(0, 100, exception=exception, memory=curve, step=900, world_size=1)
        finding = diagnose_death(Postmortem(id="a", processes=(ended,))).finding
        assert (advice in finding) == is_told


@pytest.mark.parametrize(("step_count", "is_growth"), [(30, False), (300, True)])
def test_what_a_killed_job_gained_before_its_first_step_is_not_growth(step_count, is_growth):
    curve = tuple(MemoryReading(age_s=12 - at, bytes=(50 << 20) * at) for at in range(12))
    steps = (Step(step=step_count, duration_ms=50),)
    killed = death(0, 100, signal=9, memory=curve, step=step_count, steps=steps, world_size=1)
    finding = diagnose_death(Postmortem(id="a", processes=(killed,))).finding
    assert ("had grown" in finding) == is_growth


def test_two_ranks_that_were_stopped_in_different_calls_are_both_shown():
    ranks = (stalled(0, REDUCE, signal.SIGTERM), stalled(1, BARRIER, signal.SIGTERM))
    finding = diagnose_death(Postmortem(id="a", processes=ranks)).finding
    assert "Rank 0 was last seen waiting for all_reduce" in finding
    assert "Rank 1 was last seen waiting for barrier" in finding


def test_a_job_that_was_stopped_while_it_took_steps_had_no_hang():
    ranks = [stalled(0, REDUCE, 15), stalled(1, SAVE, 15), stalled(2, REDUCE, 15)]
    stepping = tuple(replace(each, since_step_s=0.05, step=9) for each in ranks)
    diagnosis = diagnose_death(Postmortem(id="a", processes=stepping))
    assert diagnosis.culprits == () and "hung" not in diagnosis.finding


CALL = Collective(group="0", sequence=1, name="all_reduce", backend="nccl2")
ON_GPU = {"gauges": (Gauge(name="device_peak_bytes", value=33 << 30),)}
NCCL_ERROR = "DistBackendError: NCCL error in: NCCLUtils.cpp:94, "
NO_DEVICE_MEMORY = "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def diagnosed(*deaths):
    return diagnose_death(Postmortem(id="0", processes=deaths))


@pytest.mark.parametrize(
    "own",
    [
        "unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.",
        "invalid usage\nncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
        "NCCL version 2.28\nLast error:\nCuda failure 'an illegal memory access was encountered'",
    ],
    ids=["CUDA", "usage", "memory access"],
)
def test_a_ranks_own_error_of_nccls_is_no_lost_peer(own):
    lost = death(0, 10, exception=NCCL_ERROR + "remote process exited or there was a network error")
    diagnosis = diagnosed(lost, death(1, 10.2, exception=NCCL_ERROR + own))
    assert diagnosis.culprits == (1,) and "rank 0 failed in a collective" in diagnosis.finding


@pytest.mark.parametrize(
    ("backend", "named", "unnamed"),
    [(None, "NCCL", "gloo"), ("nccl2", "NCCL", "gloo"), ("gloo", "gloo", "NCCL")],
)
def test_an_aborted_rank_on_a_gpu_gets_the_advice_of_its_back_end(backend, named, unnamed):
    record = backend and Collectives(calls=(replace(CALL, backend=backend, finished=True),))
    aborted = death(1, 10, signal=signal.SIGABRT, collectives=record, **ON_GPU)
    finding = diagnosed(aborted, death(0, 11, **TERM)).finding
    assert "Rank 1 (pid 101) failed first" in finding
    assert named in finding and unnamed not in finding


def test_a_rank_that_is_aborted_after_its_peer_died_is_not_said_to_have_timed_out():
    record = Collectives(calls=(CALL,))
    waiting = death(0, 12, signal=signal.SIGABRT, collectives=record, **ON_GPU)
    finding = diagnosed(death(1, 10, signal=signal.SIGKILL), waiting).finding
    assert finding.endswith("Then rank 0 got SIGABRT from NCCL's watchdog.")


def test_a_timeout_on_an_h100_that_left_no_collectives_is_called_probable(site):
    shutil.copytree(ROOT / "tests/data/h100/timeout_store", site.settings.store)
    finding = site.json("postmortem", "last")["finding"]
    assert "Rank 1 was last seen in read_next_shard" in finding and "gloo" not in finding
    assert "rank 0 probably timed out and got SIGABRT from NCCL's watchdog" in finding


@pytest.mark.parametrize("exception", [NO_DEVICE_MEMORY, "RuntimeError: CUDA error: out of memory"])
@pytest.mark.parametrize(
    ("megabytes_a_second", "words"),
    [(50, "grown by 50 MB a second"), (0, "no step had needed more than 33.0 GB")],
    ids=["a slow leak", "one large step"],
)
def test_a_gpu_that_ran_out_is_judged_by_its_own_curve(exception, megabytes_a_second, words):
    def curve(start_gb, rate):
        sizes = ((start_gb << 30) + (at * rate << 20) for at in range(100))
        return tuple(MemoryReading(age_s=100 - at, bytes=n) for at, n in enumerate(sizes))

    device_memory = (*curve(30, megabytes_a_second), MemoryReading(age_s=0, bytes=38 << 30))
    fields = {"memory": curve(1, 200), "device_memory": device_memory, **ON_GPU}
    steps = {"step": 2000, "steps": (Step(step=1999, duration_ms=100),)}
    finding = diagnosed(death(0, 200, exception=exception, **fields, **steps)).finding
    assert "took 38.0 GB at the end" in finding and words in finding
    assert "200 MB" not in finding and "CUDA_LAUNCH_BLOCKING" not in finding


@pytest.mark.parametrize(
    "evidence",
    [
        {"where_age_s": 601},
        {"where_age_s": 1, "last_call": replace(CALL, finished=True, time=9.5)},
        {"where_age_s": 1, "operators": ("autograd::engine::evaluate_function: AddBackward0",)},
    ],
    ids=["an earlier step", "before its last collective", "before its backward pass"],
)
def test_a_sample_that_a_rank_had_left_behind_is_not_its_place_in_a_hang(evidence):
    ranks = [stalled(0, REDUCE, 15), stalled(1, SAVE, 15), stalled(2, REDUCE, 15)]
    fresh = diagnosed(ranks[0], replace(ranks[1], where_age_s=1), ranks[2])
    stale = diagnosed(ranks[0], replace(ranks[1], **evidence), ranks[2])
    assert "Rank 1 was last seen in save" in fresh.finding and "save" not in stale.finding
    assert stale.culprits == ((1,) if evidence["where_age_s"] > 600 else ())


@pytest.mark.parametrize("outside_loop", [True, False])
@pytest.mark.parametrize("since_step_s", [0.1, 5], ids=["at once", "after a wait"])
def test_only_a_call_outside_the_loop_shows_that_a_rank_left_it(outside_loop, since_step_s):
    backward = (Frame(function="backward", file="/torch/autograd/graph.py", line=1),)
    call = replace(CALL, site=1, outside_loop=outside_loop)
    left = death(1, 10, signal=6, step=9, since_step_s=since_step_s, frames=REDUCE, last_call=call)
    others = (death(rank, 10.1, exception=LOST, step=9, frames=backward) for rank in (0, 2))
    finding = diagnosed(left, *others).finding
    assert ("ank 1 left the loop early" in finding) == outside_loop


def test_a_lone_forward_through_ddp_is_not_taken_for_a_further_step():
    forward = (Frame(function="_sync_buffers", file="/torch/nn/parallel/distributed.py", line=1),)
    call = replace(CALL, site=1, outside_loop=True)
    left = (
        death(rank, 10, exception=LOST, step=9, frames=REDUCE, last_call=call) for rank in (1, 2)
    )
    found = diagnosed(death(0, 10, exception=LOST, step=9, frames=forward), *left)
    assert found.culprits == (0,) and "call `model.module`" in found.finding


def test_a_sample_is_never_shown_as_the_place_of_a_death(capsys):
    sampled = death(1, 10, signal=9, frames=SAVE, where="save (train.py:9)", where_age_s=0.2)
    print_diagnosis(diagnosed(sampled, death(0, 11, exception=LOST, where="sync (train.py:3)")))
    screen = capsys.readouterr().out
    assert "Last seen, 200" in screen and "* save (train.py:9)" in screen and "* sync" not in screen
    hang = explain_hang(dead_ranks([sampled]))
    assert "killed by SIGKILL, last seen in save" in hang.finding
