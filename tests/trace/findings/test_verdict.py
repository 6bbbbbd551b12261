import pytest

from profd.trace import load, summarize
from tests.support.scenes import LOADER, NODE, Scene, repeat
from tests.support.sources import PUBLISHED, needs_published_traces, op


def verdict_of_ranks(folder, *scenes, offset=0):
    for rank, scene in enumerate(scenes):
        scene.write(folder / f"{rank}.json", rank, first=rank * offset)
    return summarize(load(folder)).verdict


def test_host_code_is_named_by_its_own_frame_and_not_a_librarys(tmp_path):
    scene = repeat(lambda s, _: s.wait(9000, "dumps", "/usr/lib/python3.11/json/x.py").train())
    assert scene.summarize_as_capture(tmp_path).verdict.where == "main (/job/train.py:1)"


def test_host_code_that_runs_in_every_fifth_step_is_found(tmp_path):
    scene = repeat(lambda s, n: s.wait(60_000 * (n % 5 == 0), "log").train())
    verdict = scene.summarize_as_capture(tmp_path).verdict
    assert (verdict.kind, verdict.where) == ("host-code", "log (/job/train.py:7)")
    assert "of the 22.0 ms step (55%)" in verdict.evidence[0]


def test_host_code_in_a_trace_file_is_named_by_python_spans_or_else_a_scope(tmp_path):
    def logs(name, cat):
        return (
            repeat(lambda s, _: s.run(name, 9000, cat).train()).summarize_as_file(tmp_path).verdict
        )

    assert logs("train.py(12): log", "python_function").where == "log (train.py:12)"
    verdict = logs("metrics", "user_annotation")
    assert (verdict.kind, verdict.where) == ("host-code", "metrics")
    assert "with_stack=True" in verdict.advice


@pytest.mark.parametrize(("loading", "kind"), [(1, "host-code"), (3, "input-bound")])
def test_a_gap_is_input_wait_if_most_of_its_samples_are_in_the_loader(tmp_path, loading, kind):
    def step(scene, _):
        scene.wait(9000, "log").wait(9000, "log")
        for _ in range(loading):
            scene.wait(50, "__iter__", "/lib/site-packages/torch/utils/data/dataloader.py")
        scene.train()

    assert repeat(step).summarize_as_capture(tmp_path).verdict.kind == kind


def test_a_scope_of_the_function_kind_is_not_mistaken_for_arithmetic(tmp_path):
    scene = repeat(lambda s, _: s.run("profd#900", 30_000).train())
    scene.lines.append({"t": "name", "id": 900, "name": "augment", "cat": "cpu_op"})
    verdict = scene.summarize_as_capture(tmp_path).verdict
    assert (verdict.kind, verdict.where) == ("host-code", "augment")


def test_a_single_stall_is_unclear_and_asks_for_a_longer_window(tmp_path):
    scene = repeat(lambda s, n: s.wait(500_000 * (n == 4), "save").train())
    verdict = scene.summarize_as_capture(tmp_path).verdict
    assert (verdict.kind, verdict.where) == ("unclear", "save (/job/train.py:7)")
    assert "ms in step 4" in verdict.evidence[0] and "--duration" in verdict.advice


def test_one_step_with_an_unexplained_gap_is_unclear(tmp_path):
    verdict = Scene().wait(30_000).train().summarize_as_capture(tmp_path).verdict
    assert verdict.kind == "unclear" and "--stacks" in verdict.advice


def test_lost_time_slices_do_not_make_tiny_operators_look_large_or_stalled(tmp_path):
    def step(scene, number):
        scene.run("aten::add", 5, times=40 + 7 * number).run("aten::add", 4000)
        scene.run("aten::add", 5, times=9).wait(4000, "forward").run("aten::add", 5, times=300)
        scene.end_step()

    assert repeat(step).summarize_as_capture(tmp_path).verdict.kind == "overhead-bound"


def test_a_few_lost_time_slices_in_the_loader_do_not_make_a_job_input_bound(tmp_path):
    def step(scene, number):
        scene.run(LOADER, 8000 if number in (2, 6) else 50, "user_annotation").train(1000, 1500)

    assert repeat(step).summarize_as_file(tmp_path).verdict.kind == "compute-bound"


def test_one_large_call_among_many_tiny_ones_of_its_name_is_arithmetic(tmp_path):
    scene = repeat(lambda s, _: s.run("aten::mm", 5, times=100).run("aten::mm", 9000).end_step())
    assert scene.summarize_as_file(tmp_path).verdict.kind == "compute-bound"


@pytest.mark.parametrize(
    ("normal", "kind"), [(None, "host-code"), (20.0, "host-code"), (11.0, "compute-bound")]
)
def test_the_time_that_the_tracer_adds_is_not_blamed_on_the_job(tmp_path, normal, kind):
    scene = repeat(lambda s, _: s.run("a.py(1): f", 10, "python_function", 1000).train(), 4)
    assert scene.summarize_as_capture(tmp_path, normal_step_ms=normal).verdict.kind == kind


def test_a_job_that_became_slow_as_the_capture_began_is_not_excused(tmp_path):
    scene = repeat(lambda s, _: s.wait(30_000, "log").train())
    summary = scene.summarize_as_capture(tmp_path, normal_step_ms=10.0)
    assert summary.verdict.kind == "host-code"
    assert summary.ranks[0].slowdown == 4 and summary.ranks[0].profiler_ms < 0.1


@pytest.mark.parametrize("offset", [0, 4, 100], ids=["same steps", "some shared", "none shared"])
def test_the_straggler_is_the_rank_that_waits_least(tmp_path, offset):
    waiting = repeat(lambda s, _: s.train(all_reduce=9000))
    late = repeat(lambda s, _: s.train(forward=11_500, all_reduce=500))
    verdict = verdict_of_ranks(tmp_path, waiting, late, waiting, offset=offset)
    assert (verdict.kind, verdict.rank) == ("straggler", 1)
    assert "forward takes 8.50 ms longer" in verdict.evidence[1]


def test_ranks_that_take_turns_at_being_last_have_no_straggler(tmp_path):
    def turns(rank):
        return repeat(
            lambda s, n: s.train(*[(3000, 6000, 9000), (11_500, 6000, 500)][n % 2 ^ rank])
        )

    verdict = verdict_of_ranks(tmp_path, turns(0), turns(1))
    assert (verdict.kind, verdict.rank) == ("communication-bound", None)
    assert "take turns" in verdict.headline


def test_a_rank_that_keeps_up_when_undisturbed_is_not_called_a_straggler(tmp_path):
    waiting = repeat(lambda s, n: s.train(all_reduce=9000 if n % 4 else 500))
    disturbed = repeat(lambda s, n: s.train(11_500 if n % 4 else 3000, all_reduce=500))
    verdict = verdict_of_ranks(tmp_path, waiting, disturbed)
    assert (verdict.kind, verdict.rank) == ("unclear", None)


def test_when_every_rank_waits_the_job_is_communication_bound(tmp_path):
    scene = repeat(lambda s, _: s.train(all_reduce=9000))
    alone = scene.summarize_as_file(tmp_path).verdict
    (tmp_path / "trace.json").unlink()
    both = verdict_of_ranks(tmp_path, scene, scene)
    assert (alone.kind, both.kind, both.rank) == ("communication-bound",) * 2 + (None,)
    assert "straggler" in alone.advice and "straggler" not in both.advice


@pytest.mark.parametrize(("kernel", "kind"), [(19_000, "compute-bound"), (2000, "input-bound")])
def test_waiting_for_input_counts_only_while_the_device_is_idle(tmp_path, kernel, kind):
    def step(scene, _):
        scene.beside("gemm", kernel, "kernel").run(LOADER, 10_000, "user_annotation").train()

    assert repeat(step).summarize_as_file(tmp_path).verdict.kind == kind


def test_a_device_that_idles_between_short_kernels_is_overhead_bound(tmp_path):
    def step(scene, _):
        for name in ["aten::add", NODE] * 50:
            scene.beside("add", 2, "kernel").run(name, 20)
        scene.end_step()

    assert repeat(step).summarize_as_file(tmp_path).verdict.kind == "overhead-bound"


@pytest.mark.parametrize(("length", "kind"), [(90, "compute-bound"), (10, "unclear")])
def test_device_events_alone_give_a_verdict_only_for_a_busy_device(tmp_path, length, kind):
    summary = repeat(lambda s, _: s.beside("gemm", length, "kernel").wait(100)).summarize_as_file(
        tmp_path
    )
    assert (summary.verdict.kind, summary.ranks[0].phases) == (kind, None)
    assert ("ProfilerActivity.CPU" in summary.verdict.advice) == (kind == "unclear")


def test_a_trace_with_no_spans_is_unclear(tmp_path):
    scene = Scene()
    scene.events.append({**op("mark", 0, 0), "ph": "i"})
    assert scene.summarize_as_file(tmp_path).verdict.kind == "unclear"


@needs_published_traces
@pytest.mark.parametrize(
    ("folder", "kind", "rank"),
    [
        ("dlrm_8rank_v100", "straggler", 7),
        ("amd_mi300_rccl_1of8", "communication-bound", None),
        ("nccl_a100_collective_args", "overhead-bound", None),
        ("old2021_small_plain", "overhead-bound", None),
    ],
)
def test_published_traces_get_their_verdicts(folder, kind, rank):
    verdict = summarize(load(PUBLISHED / folder)).verdict
    assert (verdict.kind, verdict.rank) == (kind, rank)
