"""The graph of who waits for whom, on made-up NCCL jobs."""

import random

import pytest
from msgspec.structs import replace

from profd._diagnosis.hangs.explanation import explain_hang
from profd._diagnosis.hangs.ranks import ABORTED, GIL_HELD, MISSING, Rank
from profd.model import Frame
from profd.model._collectives import Backlog, Collective, Collectives, GroupRanks
from tests.support.dumps import Call, as_ranks, grid_step, run

KINDS = ("absent", "different_collective", "different_sizes", "cycle", "device_stopped")
WORLD = range(4)


def grid(width=2, height=2, steps=4):
    return [grid_step(rank, width, height) * steps for rank in range(width * height)]


def explained(programs, **options):
    return explain_hang(as_ranks(run(programs, **options)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_seeded_fault_is_named_with_its_kind_and_rank(kind):
    for seed in range(40):
        rng = random.Random(seed)
        programs = grid(rng.choice((2, 3, 4)), rng.choice((2, 3)))
        rank, step = rng.randrange(len(programs)), rng.randrange(3)
        at, program, options = 6 * step + rng.randrange(6), programs[rank], {}
        if kind == "absent":
            del program[at:]
        elif kind == "different_collective":
            program[at] = program[at]._replace(name="broadcast", line=99)
        elif kind == "different_sizes":
            program[at] = program[at]._replace(size=7, line=99)
        elif kind == "cycle":
            at = 6 * step + 4
            program[at : at + 2] = reversed(program[at : at + 2])
        else:
            options = {"stopped": {rank: at}, "timing": True}
        hang = explained(programs, **options)
        assert (hang.kind, hang.culprits) == (kind, (rank,)), (seed, hang.finding)
        assert "train.py:99" in hang.finding or not kind.startswith("different")


def test_a_healthy_job_has_no_hang():
    assert explained(grid()).finding == ""


def test_the_finding_names_the_collective_its_group_and_the_line():
    programs = grid()
    del programs[3][10:]
    assert explained(programs).finding == (
        "Rank 3 never arrived: it is in no collective, after _reduce_scatter_base in step "
        "(train.py:11). Ranks 0,2 wait for rank 3 in all_reduce #2 of the default group, at step "
        "(train.py:30). Rank 1 waits for rank 3 in all_reduce #2 of group 3 (ranks 1,3), at step "
        "(train.py:20)."
    )


def test_two_ranks_that_disagree_with_nothing_to_go_by_are_both_named():
    hang = explained([[Call(range(2))], [Call(range(2), "broadcast")]])
    assert hang.culprits == (0, 1) and "Nothing shows which" in hang.finding


def test_without_timing_a_stopped_device_is_not_guessed():
    hang = explained([[Call(WORLD)] * 3 for _ in WORLD], stopped={2: 1})
    assert (hang.kind, hang.culprits) == ("unexplained", ())
    assert "TORCH_NCCL_ENABLE_TIMING" in hang.finding


def test_a_collective_that_has_timed_out_has_not_finished():
    dumps = run([[Call(WORLD)] * (2 - (rank == 1)) for rank in WORLD])
    for entry in (entry for dump in dumps for entry in dump["entries"]):
        entry["retired"] = True
    assert explain_hang(as_ranks(dumps)).culprits == (1,)


def test_the_sends_of_a_finished_batch_are_not_waited_in():
    """NCCL leaves them "scheduled" for ever."""
    dumps = run(
        [
            [Call(WORLD, "send 0->1"), Call(WORLD, "coalesced"), Call(WORLD)][: 3 - (r == 2)]
            for r in WORLD
        ]
    )
    for send, batch, *rest in (dump["entries"] for dump in dumps):
        send.update(state="scheduled", retired=False)
        for entry in (send, batch):
            entry.update(is_p2p=True, p2p_seq_id=1, collective_seq_id=0)
        for entry in rest:
            entry["collective_seq_id"] = 1
    hang = explain_hang(as_ranks(dumps))
    assert hang.culprits == (2,) and [wait.collective for wait in hang.waits] == ["all_reduce"]


def waiting_for_rank_3():
    return as_ranks(run([[Call(WORLD)] * (2 - (rank == 3)) for rank in WORLD]))


def test_a_rank_that_cannot_answer_is_the_root():
    stuck = Rank(3, None, (Frame(function="decode", file="data.py", line=4),), GIL_HELD)
    hang = explain_hang([*waiting_for_rank_3()[:3], stuck])
    assert hang.culprits == (3,) and "GIL held in decode (data.py:4)" in hang.finding


@pytest.mark.parametrize(("missing", "culprits"), [({0}, (3,)), ({3}, (3,)), ({1, 2, 3}, ())])
def test_a_missing_rank_is_named_only_if_nothing_else_explains_the_wait(missing, culprits):
    ranks = [
        Rank(r.number, condition=MISSING) if r.number in missing else r
        for r in waiting_for_rank_3()
    ]
    assert explain_hang(ranks).culprits == culprits


@pytest.mark.parametrize(("last_group", "culprit"), [("0:2:1", 0), ("0:1:1", 1)])
def test_a_new_size_counts_against_a_rank_only_if_no_living_peer_is_behind(last_group, culprit):
    """gloo has aborted rank 0. Rank 1 has gone on to a call with a new size."""

    def rank(number, *calls):
        made = tuple(
            Collective(group=group, backend="gloo", sequence=1, name="all_reduce")
            for group, _ in calls
        )
        history = tuple(f"{group} 1 all_reduce|{size}" for group, size in calls)
        return Rank(number, Collectives(groups=groups, calls=made[-1:], history=history))

    groups = (GroupRanks(name="1", ranks=last_group), GroupRanks(name="2", ranks="0:2:2"))
    ranks = [Rank(0, condition=ABORTED), rank(1, ("3", 8), ("1", 12)), rank(2, ("2", 8))]
    assert explain_hang(ranks).culprits == (culprit,)


def with_backlog(ranks, number, call, waited_s=30.0):
    """That rank's device does not get through the work ahead of its call with this index."""
    record = ranks[number].record
    time = 10**9 + (call - 0.5) / 1e3
    backlog = Backlog(step=7, time=time, waited_s=waited_s, after="aten::mm", until="aten::add")
    ranks[number] = Rank(number, replace(record, backlog=backlog))
    return ranks


@pytest.mark.parametrize(
    ("call", "waited_s", "culprits"),
    [(1, 30, (2,)), (2, 30, ()), (1, 0.5, ())],
    ids=["ahead of the collective", "behind it, and so waiting", "only for a moment"],
)
def test_a_devices_events_show_whether_it_has_come_to_a_collective(call, waited_s, culprits):
    ranks = as_ranks(run([[Call(WORLD)] * 3 for _ in WORLD], stopped={2: 1}))
    hang = explain_hang(with_backlog(ranks, 2, call, waited_s))
    assert hang.culprits == culprits
    assert ("between aten::mm and aten::add, in step 7" in hang.finding) == bool(culprits)


def test_a_device_that_is_held_while_a_rank_is_absent_is_not_blamed():
    """It may wait for that rank in a collective that torch does not record."""
    ranks = as_ranks(run([[Call(WORLD)] * (2 - (rank == 1)) for rank in WORLD]))
    assert explain_hang(with_backlog(ranks, 2, call=1)).culprits == (1,)


def test_a_rank_that_is_absent_because_it_waits_for_its_device_is_said_to():
    ranks = as_ranks(run([[Call(WORLD)] * (2 - (rank == 1)) for rank in WORLD]))
    hang = explain_hang(with_backlog(ranks, 1, call=1))
    assert hang.culprits == (1,) and "the device of rank 1 has not got through" in hang.finding


def test_a_call_that_is_queued_behind_many_sends_has_not_finished():
    """The record keeps only the first few calls that wait, and the last."""
    send = Collective(backend="nccl2", group="0", name="send", point_to_point=True, sequence=1)
    reduce = Collective(backend="nccl2", group="0", name="all_reduce", sequence=2)
    behind = Collectives(calls=(send, replace(reduce, sequence=3)))
    hang = explain_hang([Rank(0, Collectives(calls=(reduce,))), Rank(1, behind)])
    assert 0 not in hang.culprits and "finished" not in hang.finding


def test_a_rank_that_waits_in_a_later_collective_is_not_said_to_have_made_the_first_there():
    file = "/env/site-packages/torch/distributed/distributed_c10d.py"
    barrier = Frame(function="barrier", file=file, line=1)
    frames = (Frame(function="save", file="train.py", line=9), barrier)
    first = Collective(backend="nccl2", group="0", name="all_reduce", sequence=2)
    later = Collectives(calls=(first, replace(first, name="barrier", sequence=3)))
    absent = Collectives(calls=(replace(first, sequence=1, finished=True),))
    finding = explain_hang([Rank(0, later, frames), Rank(1, absent)]).finding
    assert "in all_reduce #2" in finding and "now in save (train.py:9)" in finding


def test_of_two_ranks_the_one_whose_size_no_other_rank_passed_is_named():
    programs = [[Call(WORLD, size=8), Call((0, 3), size=8)][: 1 + (r in (0, 3))] for r in WORLD]
    programs[3][1] = Call((0, 3), size=6)
    hang = explained(programs)
    assert hang.culprits == (3,) and "rank 3 passed Float 6" in hang.finding
    assert "probably" in hang.finding


def test_the_default_group_is_not_taken_for_another_in_the_first_step():
    def program(rank):
        calls = [Call((rank % 2, rank % 2 + 2)), Call(WORLD)]
        return calls[:: -1 if rank == 3 else 1]

    dumps = run([program(rank) for rank in WORLD])
    for rank, dump in enumerate(dumps):  # as torch numbers them
        dump["pg_status"] = {}
        for entry in dump["entries"]:
            entry["pg_id"] = 0 if entry["process_group"][1] == "default_pg" else 1 + rank % 2
        dump["entries"].insert(0, {**dumps[0]["entries"][0], "state": "completed", "pg_id": 9})
        dump["entries"][0].update(process_group=("set-up", "undefined"), record_id=-1)
    assert explain_hang(as_ranks(dumps)).culprits == (3,)


@pytest.mark.parametrize(("before", "culprits"), [(8, (2,)), (16, ())], ids=["even", "uneven"])
def test_an_all_to_alls_odd_size_counts_only_if_its_sizes_had_been_equal(before, culprits):
    programs = [[Call(WORLD, "all_to_all")] * 2 for _ in WORLD]
    programs[2][1] = Call(WORLD, "all_to_all", size=16)
    dumps = run(programs)
    dumps[2]["entries"][0].update(input_sizes=[[before]], output_sizes=[[before]])
    assert explain_hang(as_ranks(dumps)).culprits == culprits


@pytest.mark.parametrize(("has_waited", "culprits"), [(False, (3,)), (True, ())])
def test_the_one_rank_that_ended_unread_is_suspected_unless_it_waited_too(has_waited, culprits):
    ranks = as_ranks(run([[Call(WORLD)] * 2 for _ in WORLD], stopped={3: 1}))
    ranks[3] = Rank(3, has_ended=True, lost_its_peers=has_waited)
    hang = explain_hang(ranks)
    assert (hang.kind, hang.culprits) == ("unread", culprits)


def barriers(*lines):
    return [Call(range(3), "barrier", 0, line) for line in lines]


@pytest.mark.parametrize(
    ("programs", "culprits", "words"),
    [
        ([(1, 7, 2), (1, 2), (1, 2)], (0,), "Rank 0 called barrier, at step (train.py:7), and"),
        ([(7, 2, 3, 4), (2, 3, 4), (2, 3, 4)], (0,), "paired with a call at step (train.py:2)"),
        ([(1, 1, 2), (1, 2), (1, 1, 2)], (1,), "Rank 1 skipped the barrier, at step (train.py:1)"),
        ([(1, 7, 8, 2, 3), (1, 2, 3), (1, 2, 3)], (0,), "That left rank 0 in barrier #4"),
        ([(1, 7, 2), (1, 8), (1, 8)], (1, 2), "never arrived"),
        ([(1, 7, 1), (1, 1), (1, 1)], (1, 2), "never arrived"),
        ([(1, 2) * 6 + (1,), (2, 1) * 6, (2, 1) * 6], (1, 2), "never arrived"),
        ([(1, 7, 2), (1, 2, 2), (1, 2)], (2,), "never arrived"),
    ],
    ids=[
        "an extra one",
        "an extra one some calls ago",
        "a skipped one",
        "two extra ones",
        "rank 0 went first, and the rest are stuck",
        "one in place of the loop's own",
        "ranks that take turns",
        "another rank has come too",
    ],
)
def test_barriers_from_different_lines_count_only_if_a_rank_fell_behind(programs, culprits, words):
    hang = explained([barriers(*lines) for lines in programs])
    assert hang.culprits == culprits and words in hang.finding, hang.finding


def test_a_rank_that_fell_behind_and_came_through_is_no_hang():
    assert explained([barriers(1, 7, 2), barriers(1, 2, 3), barriers(1, 2, 3)]).finding == ""
