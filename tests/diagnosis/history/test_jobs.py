from profd._diagnosis.history.jobs import joined
from profd.model import PaceChange, Run


def run(start, end, rank=0, job="slurm-1", command="python train.py", parent=1, **fields):
    times = {"started": start, "first_step_at": start + 5, "last_step_at": end or start + 9}
    who = {"id": f"run-{start}-{rank}", "rank": rank, "job": job, "command": command}
    return Run(ended=end, ancestors=(parent,), **who, **times, **fields)


def attempts(*runs):
    return [(each.attempt, each.lost_s) for each in joined(runs)]


def test_a_requeued_job_is_one_story_on_any_host():
    first = run(0, 100), run(1, 98, rank=1)
    again = run(400, None, command="python train.py --resume", host="b"), run(401, None, rank=1)
    assert attempts(*again, *first) == [(1, None)] * 2 + [(2, 305)] * 2


def test_other_programs_a_sweep_and_unrelated_torchruns_are_not():
    apart = [(None, None)] * 2
    assert attempts(run(0, 100), run(200, 300, command="python finetune.py")) == apart
    assert attempts(run(0, 100), run(50, 300)) == apart
    assert attempts(run(0, 100, job=""), run(200, 300, job="")) == apart
    name = "torch-127.0.0.1:29500"
    assert attempts(run(0, 100, job=name), run(200, 300, job=name, parent=2)) == apart
    assert attempts(run(0, 100, job=name), run(200, 300, job=name)) == [(1, None), (2, 105)]


def test_ranks_that_wait_name_the_one_that_fell_behind():
    def slower(rank, cause, at=50):
        paces = {"before_ms": 10, "after_ms": 20, "at": at, "until": at + 20}
        change = PaceChange(step=1, kind="slower", cause=cause, where=f"line {rank}", **paces)
        return run(0, None, rank, changes=(change,))

    def blamed(*runs):
        return [(each.changes[0].rank, each.changes[0].where) for each in joined(runs)]

    behind = slower(0, "straggler"), slower(1, "device"), slower(2, "input")
    assert blamed(*behind) == blamed(*joined(behind)) == [(2, "line 2")] * 3
    unblamed = [(None, "line 0"), (None, "line 1")]
    assert blamed(slower(0, "input"), slower(1, "input")) == unblamed
    assert blamed(slower(0, "straggler"), slower(1, "input", at=900)) == unblamed
