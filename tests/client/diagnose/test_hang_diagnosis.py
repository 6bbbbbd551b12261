"""Finding the rank that holds a job up."""

import sys

import msgspec
import pytest

from profd.client import ProcessSnapshot, diagnose_hang
from profd.client._diagnose.hang_diagnosis import diagnose
from profd.model import Frame, Invalid, Process, ProcessStacks, Thread


def snapshot(rank, *frames, step=7):
    stack = tuple(Frame(function=name, file=file, line=1) for name, file in frames)
    threads = (Thread(training=True, frames=stack),)
    return ProcessSnapshot(
        pid=100 + rank, rank=rank, host="", step=step, since_step_s=9, threads=threads
    )


def compare(processes):
    """Their agents have no record of collectives."""
    found = [ProcessStacks(process=Process(pid=each.pid, rank=each.rank)) for each in processes]
    return diagnose(processes, found)


REDUCE = ("all_reduce", "/site-packages/torch/distributed/distributed_c10d.py")
BACKWARD = ("_engine_run_backward", "/site-packages/torch/autograd/graph.py")
TRAIN, SAVE = ("train", "train.py"), ("save", "train.py")


@pytest.mark.parametrize(
    ("processes", "differs", "words"),
    [
        ([snapshot(0, TRAIN, BACKWARD), snapshot(1, SAVE)], [1], "in backward"),
        (
            [snapshot(0, SAVE, REDUCE), snapshot(1, TRAIN, REDUCE), snapshot(2, TRAIN, REDUCE)],
            [0],
            "not match",
        ),
        ([snapshot(0, TRAIN, REDUCE), snapshot(1, SAVE, REDUCE, step=6)], [1], "not match"),
        ([snapshot(0, TRAIN, REDUCE), snapshot(1, SAVE, REDUCE)], [], "not match"),
        ([snapshot(0, TRAIN, REDUCE), snapshot(1, TRAIN, REDUCE)], [], "No rank differs"),
        (
            [snapshot(0, TRAIN, REDUCE), snapshot(1, SAVE), snapshot(2, SAVE)],
            [0],
            "Ranks 1-2 are in save",
        ),
    ],
)
def test_the_rank_that_differs_is_named_only_when_something_sets_it_apart(
    processes, differs, words
):
    diagnosis = compare(processes)
    assert [process.rank for process in diagnosis.differs] == differs
    assert words in diagnosis.finding


def test_processes_that_are_no_ranks_are_compared_by_their_pids():
    ranks = [snapshot(0, TRAIN, REDUCE), snapshot(1, SAVE), snapshot(2, TRAIN, REDUCE)]
    diagnosis = compare([msgspec.structs.replace(each, rank=None) for each in ranks])
    assert ([each.pid for each in diagnosis.differs], diagnosis.culprits) == ([101], ())
    assert "Pid 101 differs" in diagnosis.finding and "Pids 100, 102 are" in diagnosis.finding


def test_why_an_agent_is_unresponsive_keeps_its_released_json_key():
    document = msgspec.to_builtins(ProcessSnapshot(pid=1, rank=0, host="", unresponsive="gil"))
    assert document["silence"] == "gil" and "unresponsive" not in document


def test_a_program_gets_the_stacks_of_a_process_with_no_agent(site, capfd):
    code = "def nap():\n print('ready', flush=True); input()\nnap()"
    job = site.start([sys.executable, "-c", code], agent=False)
    job.expect("ready")
    diagnosis = diagnose_hang(site.client, job.pid)
    [process] = diagnosis.processes
    assert (process.pid, process.source, process.frames[-1].function) == (job.pid, "py-spy", "nap")
    assert "nap (<string>:2)" in diagnosis.finding and diagnosis.differs == ()
    assert capfd.readouterr() == ("", "")
    with pytest.raises(Invalid, match="which process"):
        diagnose_hang(site.client)
