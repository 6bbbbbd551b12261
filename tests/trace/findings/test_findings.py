"""The rules of the findings, on made-up captures whose times are exact."""

import copy
import random

import msgspec
import pytest

from tests.support.sampled_scenes import BUSY, FETCH, LAYER, MAIN, TORCH, job, own
from tests.support.scenes import LOADER
from tests.support.sources import PID, ns, op


def test_findings_come_in_order_of_their_gain_and_the_verdict_tells_of_the_first(tmp_path):
    made = job(lambda j, _: j.call("upload", 8000, "io").call("tokenize", 12_000).learn())
    summary = made.answer(tmp_path)
    assert [(each.cause, each.where) for each in summary.findings] == [
        ("python-code", "tokenize (/job/train.py:7)"),
        ("blocking-call", "upload (/job/train.py:7)"),
    ]
    assert summary.findings[0].saves_ms == pytest.approx(12, rel=0.1)
    assert (summary.verdict.kind, summary.verdict.where) == ("host-code", summary.findings[0].where)
    assert sum(line.step_ms for line in summary.lines) == pytest.approx(30)
    assert summary.lines[0].states == {"Python": pytest.approx(12)}


def test_a_healthy_job_gets_no_finding_and_is_told_what_was_checked(tmp_path):
    summary = job(lambda j, _: j.call("log", 1000).learn()).answer(tmp_path)
    assert (summary.findings, summary.verdict.kind) == ((), "compute-bound")
    assert "recompiles" in summary.checked


def test_advice_leaves_out_what_is_on_already(tmp_path):
    facts = {"compilations": [{"function": "forward"}], "calls": [{"autocast": "bfloat16"}]}
    plain = job(lambda j, _: j.learn()).answer(tmp_path).verdict.advice
    tuned = job(lambda j, _: j.learn()).answer(tmp_path, **facts).verdict.advice
    assert "torch.compile" in plain and "autocast" in plain
    assert "torch.compile" not in tuned and "autocast" not in tuned


def test_what_happened_once_is_called_once(tmp_path):
    made = job(lambda j, n: j.call("late_import", 2_000_000 * (n == 3)).learn(), times=6)
    summary = made.answer(tmp_path, history=[10_000] * 50)
    assert (summary.findings, summary.verdict.kind) == ((), "unclear")
    assert summary.verdict.headline == "late_import stalled the job once, for 2.00 s."


def test_one_stall_does_not_hide_what_every_step_pays(tmp_path):
    def step(made, number):
        for _ in range(40 * (number == 3)):
            made.call("late_import", 50_000)
        made.run("aten::mm", 2000).call("upload", 8000, "io").learn()

    [finding] = job(step).answer(tmp_path, history=[20_000] * 50).findings
    assert "8.00 ms of the 220.0 ms step" in finding.evidence[0]
    assert "A usual step takes 20.0 ms" in finding.evidence[0]
    assert finding.evidence[-1] == "Besides, late_import stalled the job once, for 2.00 s."


def test_a_periodic_cost_is_spread_over_the_period_that_the_history_shows(tmp_path):
    made = job(lambda j, n: j.call("upload", 500_000 * (n == 3), "io").learn(), times=6)
    history = ([10_000] * 49 + [510_000]) * 4
    [finding] = made.answer(tmp_path, history=history).findings
    assert finding.saves_ms == pytest.approx(500 / 50, rel=0.1)
    assert "every 50 steps" in finding.evidence[0]


def test_an_evaluation_that_the_window_has_missed_comes_from_the_goodput(tmp_path):
    def findings(last_end_s):
        evaluation = {"seconds": 300, "where": "score (train.py:3)", "stretches": 3}
        activities = [{"kind": "evaluation", "last_end_s": last_end_s, **evaluation}]
        goodput = {"wall_s": 900, "activities": activities}
        return job(lambda j, _: j.learn()).answer(tmp_path, goodput=goodput).findings

    assert [(each.cause, each.where) for each in findings(100)] == [
        ("evaluation", "score (train.py:3)")
    ]
    assert findings(800) == ()  # it no longer runs


def test_a_distorted_window_promises_no_more_than_a_normal_step(tmp_path):
    made = job(lambda j, _: j.call("tokenize", 50_000).learn())
    [finding] = made.answer(tmp_path, history=[12_000] * 50, normal_step_ms=12).findings
    assert finding.saves_ms < 12 and "distorted" in finding.evidence[-1]


def test_steps_that_alternate_show_no_slowdown(tmp_path):
    made = job(lambda j, n: j.call("wait", 150_000 * (n % 2 == 0), "sleep").learn(), times=11)
    summary = made.answer(tmp_path, history=[160_000, 10_000] * 20, normal_step_ms=10)
    assert summary.ranks[0].slowdown == pytest.approx(1, abs=0.1)


def test_one_step_is_no_clean_bill_of_health(tmp_path):
    verdict = job(lambda j, _: j.learn(), times=1).answer(tmp_path).verdict
    assert verdict.kind == "unclear" and "thin" in verdict.evidence[-1]


def test_below_a_frameworks_loop_the_frameworks_line_stands_beside_the_jobs(tmp_path):
    trainer = "/env/site-packages/framework/trainer.py"
    loop = (MAIN, ["Trainer.fit", trainer, 5])

    def step(made, _):
        made.sample(9000, [*loop, ["Trainer.report", trainer, 9]], "python").wait(9000)
        made.learn(above=loop)

    [finding] = job(step).answer(tmp_path).findings
    assert finding.where == "main (/job/train.py:10)" and "Trainer.report" in finding.headline
    assert f"Trainer.report ({trainer}:9)" in finding.evidence[-1]


def test_a_wait_is_put_on_the_thread_that_is_waited_for(tmp_path):
    def step(made, _):
        made.sample(9000, [["produce", "/job/train.py", 2]], "", tid=PID + 1)
        made.sample(9000, [MAIN, ["Queue.get", "/usr/lib/python3.11/queue.py", 1]], "lock")
        made.wait(9000).learn()

    [finding] = job(step).answer(tmp_path).findings
    assert (finding.cause, finding.where) == ("slow-prefetch", "produce (/job/train.py:2)")


@pytest.mark.parametrize(
    ("cause", "facts"),
    [
        ("busy-cores", {"usage": BUSY}),
        ("cpu-quota", {"usage": {**BUSY, "quota": 0.5, "throttled_s": 1}}),
        ("too-many-threads", {"usage": BUSY, "threads": 2, "local_ranks": 4}),
        ("denormals", {"calls": [{"tensors": [{"denormal": 0.5}]}]}),
        ("float64", {"optimizers": [{"values": {"float64": 9, "float32": 1}}]}),
        ("padding", {"calls": [{"tensors": [{"shape": [2, 192], "lengths": [6, 24]}]}]}),
    ],
)
def test_a_fact_about_the_job_can_be_the_cause(tmp_path, cause, facts):
    assert job(lambda j, _: j.learn()).answer(tmp_path, **facts).findings[0].cause == cause


@pytest.mark.parametrize(
    ("pool", "causes"),
    [
        ({"user_s": 4, "pool_running_s": 3.9, "pool_runnable_s": 2.1}, []),
        ({"user_s": 2, "pool_running_s": 2, "pool_runnable_s": 4}, ["busy-cores"]),
        ({"user_s": 2, "pool_running_s": 2, "pool_runnable_s": 0.1}, []),
    ],
    ids=["it fills the cores", "others take half", "only the main thread waits"],
)
def test_a_pool_is_judged_by_its_own_threads_waits_for_a_core(tmp_path, pool, causes):
    def step(made, _):
        made.sample(9000, [MAIN, ["Future.result", "/usr/lib/python3.11/threading.py", 1]], "lock")
        made.sample(9000, [["answer", "/job/train.py", 2]], tid=PID + 1)
        made.events.append(op("aten::mm", made.now, made.now + 9000, tid=PID + 1))
        made.wait(9000).end_step()

    usage = {"seconds": 2, "cores": 2, "running_s": 0.01, "runnable_s": 0.15, **pool}
    summary = job(step).answer(tmp_path, usage=usage)
    assert [each.cause for each in summary.findings] == causes
    assert summary.verdict.kind == "compute-bound"


@pytest.mark.parametrize(
    ("function", "file", "cause", "remedy"),
    [
        ("Linear.__init__", f"{TORCH}/nn/modules/linear.py", "rebuilding", "model once"),
        ("DataFrame.iterrows", "/env/site-packages/pandas/frame.py", "python-code", "to_numpy"),
        ("Module.to", f"{TORCH}/nn/modules/module.py", "python-code", "Module.to, of torch"),
        ("deepcopy", "/usr/lib/python3.11/copy.py", "copies", "in place"),
        ("save", f"{TORCH}/serialization.py", "checkpoint", "less often"),
        ("solve", "/env/site-packages/unheard_of/core.py", "python-code", "solve, of unheard_of"),
    ],
)
def test_the_library_that_a_slow_function_calls_gives_the_remedy(
    tmp_path, function, file, cause, remedy
):
    frames = [MAIN, ["handle", "/job/train.py", 7], [function, file, 1]]
    made = job(lambda j, _: j.sample(9000, frames, "python").wait(9000).learn())
    [finding] = made.answer(tmp_path).findings
    assert (finding.cause, finding.where) == (cause, "handle (/job/train.py:7)")
    assert remedy in " ".join([finding.advice, *finding.evidence])


@pytest.mark.parametrize("function", ["<module>", "train.<locals>.<lambda>"])
@pytest.mark.parametrize("state", ["python", "sleep"])
def test_code_without_a_name_goes_by_its_line(tmp_path, function, state):
    frames = [MAIN, [function, "/job/flat.py", 7]]
    made = job(lambda j, _: j.sample(9000, frames, state).wait(9000).learn())
    [finding] = made.answer(tmp_path).findings
    assert finding.where == f"{function} (/job/flat.py:7)" and " flat.py:7 " in finding.advice
    assert "<" not in " ".join([finding.headline, finding.advice, *finding.evidence])


def test_a_rebuilt_model_is_blamed_on_who_builds_it(tmp_path):
    handle, net = ["handle", "/job/train.py", 7], ["Net.__init__", "/job/train.py", 2]
    frames = [MAIN, handle, net, ["uniform_", f"{TORCH}/nn/init.py", 1]]
    no_grad = [MAIN, handle, ["no_grad.__init__", f"{TORCH}/autograd/grad_mode.py", 1]]

    def serve(made, _):
        made.sample(6000, frames, "python").wait(6000).sample(3000, no_grad, "python").wait(3000)
        made.sample(3000, [MAIN, LAYER]).run("aten::mm", 3000).end_step()

    [finding] = job(serve).answer(tmp_path).findings
    assert (finding.cause, finding.where) == ("rebuilding", "handle (/job/train.py:7)")
    assert finding.saves_ms == pytest.approx(9, rel=0.15)


@pytest.mark.parametrize(("count", "remedy"), [(1, "Remove the hook"), (400, "has 400 hooks")])
def test_a_slow_hook_is_called_a_hook(tmp_path, count, remedy):
    made = job(lambda j, _: j.call("record", 9000, above=(MAIN, LAYER)).learn())
    [finding] = made.answer(tmp_path, hooks={"record": count}).findings
    assert finding.cause == "hook" and remedy in finding.advice
    assert made.answer(tmp_path, hooks={"other": count}).findings[0].cause == "python-code"


def test_a_tracer_is_blamed_only_where_python_takes_time(tmp_path):
    busy = job(lambda j, _: j.call("tokenize", 9000).learn())
    assert busy.answer(tmp_path, tracer="tracemalloc").findings[0].cause == "tracer"
    assert job(lambda j, _: j.learn()).answer(tmp_path, tracer="tracemalloc").findings == ()


@pytest.mark.parametrize("seed", range(25))
def test_damaged_facts_never_break_the_summary(tmp_path, seed):
    tensor = {"shape": [1, 32], "dtype": "float32", "denormal": 0.1, "lengths": [1, 2]}
    call = {"module": "Net", "tensors": [tensor], "calls": 9, "stack": [MAIN]}
    activity = {"kind": "other", "seconds": 5, "where": "f", "stretches": 2, "last_end_s": 1}
    facts = {
        "usage": {**BUSY, "system_s": 1, "minor_faults": 1e6, "quota": 1, "idle_s": 0.1},
        "optimizers": [{"values": {"float32": 5}, "tensors": [tensor]}],
        "calls": [call],
        "loops": [call],
        "loaders": [{"num_workers": 1}],
        "compilations": [{"start": ns(n), "end": ns(n + 9000)} for n in (0, 20_000)],
        "goodput": {"wall_s": 9, "activities": [activity]},
        "updated_values": 1,
        "stray_values": 9,
        "hooks": {"f": 9},
        "tracer": "tracemalloc",
    }
    chance = random.Random(seed)

    def damage(value):
        if chance.random() < 0.12:
            return copy.copy(chance.choice([0, -1, 2**62, 1e-300, 1e15, "\ud800", None, [], {}]))
        if isinstance(value, dict):
            return {key: damage(inner) for key, inner in value.items()}
        return list(map(damage, value)) if isinstance(value, list) else value

    made = job(lambda j, n: j.call("f", 9000 * (n % 4 == 0)).learn())
    history = [chance.choice([0, 10_000, 10**14]) for _ in range(chance.randrange(30))]
    summary = made.answer(tmp_path, history, 10, **{k: damage(v) for k, v in facts.items()})
    assert all(0 <= each.saves_ms < float("inf") for each in summary.findings)
    assert msgspec.json.decode(msgspec.json.encode(summary), type=type(summary)) == summary


@pytest.mark.parametrize(
    ("length", "state", "cores", "advises_workers"),
    [
        (9000, "python", 2, True),
        (9000, "python", 1, False),
        (9000, "io", 1, True),
        (900, "python", 2, False),
    ],
)
def test_workers_are_advised_only_where_they_can_help(
    tmp_path, length, state, cores, advises_workers
):
    def step(made, _):
        made.sample(length, [MAIN, *FETCH, own("decode")], state).run(
            LOADER, length, "user_annotation"
        )
        made.compute("aten::linear", length).end_step()

    [finding] = job(step).answer(tmp_path, usage={"cores": cores}).findings
    assert ("num_workers > 0 and persistent_workers=True" in finding.advice) == advises_workers


def test_under_a_framework_the_table_of_lines_goes_into_the_model(tmp_path):
    package = "/env/site-packages/framework"
    loop = [MAIN, ["Trainer.fit", f"{package}/trainer.py", 5]]
    block = [LAYER, ["Block.forward", f"{package}/modeling.py", 31], LAYER]

    def step(made, _):
        made.compute("aten::linear", 3000, loop + block, learns=True).backward(loop).end_step()

    [line] = job(step).answer(tmp_path).lines
    assert line.where == f"Block.forward ({package}/modeling.py:31)"


@pytest.mark.parametrize(
    ("loops", "function"), [([["collect", "/job/train.py", 4, 6]], "collect"), ([], "policy")]
)
def test_only_a_function_that_has_a_loop_is_told_to_vectorise_it(tmp_path, loops, function):
    frames = [MAIN, own("collect", 5), own("policy")]
    made = job(
        lambda j, _: j.compute("aten::add", 10, frames, times=900).wait(300).passes().end_step()
    )
    code = {"read": [frame[:2] for frame in frames], "loops": loops}
    [finding] = made.answer(tmp_path, code=code).findings
    assert finding.where.startswith(function) and ("Vectorise" in finding.advice) == bool(loops)


def test_rare_collections_do_not_hide_two_long_steps_of_another_kind(tmp_path):
    durations = [
        900_000 if n in (100, 300) else 200_000 if n % 50 == 7 else 10_000 for n in range(400)
    ]
    collecting = [190_000 * (each == 200_000) for each in durations]
    history = {"last_step": 900, "duration_us": durations, "gc_us": collecting}
    findings = job(lambda j, _: j.learn()).noting(history=history).answer(tmp_path).findings
    assert [each.cause for each in findings] == ["periodic", "gc"]
    assert all("before the capture" in each.evidence[0] for each in findings)


def test_a_cost_that_the_window_has_many_times_is_not_overruled_by_the_run(tmp_path):
    saving = {"kind": "checkpoint", "seconds": 1, "where": "save (/job/train.py:7)"}
    goodput = {"wall_s": 90, "activities": [{**saving, "stretches": 9, "last_end_s": 0}]}
    made = job(lambda j, n: j.call("save", 40_000 * (n % 2), "io").learn())
    [finding] = made.answer(tmp_path, goodput=goodput).findings
    assert finding.saves_ms == pytest.approx(20, rel=0.1)
