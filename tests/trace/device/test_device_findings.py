"""Each cause is planted in a made-up GPU job. Its gain is held against the same job, fixed."""

import pytest

from tests.support.gpu_scenes import ALL_REDUCE, ELEMENTWISE, GEMM, Gpu, gpu, shapes
from tests.support.sampled_scenes import MAIN, job, own
from tests.support.scenes import LOADER, NODE

FUSED_ADAM = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>()"


def synchronisation(scene, fixed):
    scene.launch(length=2, times=200).launch(length=8000)
    with scene.function("planted", 1):
        scene.run("aten::add", 5) if fixed else scene.item()


def launch_bound(scene, fixed):
    with scene.function("planted", 1):
        scene.launch(length=20, times=100) if fixed else scene.launch(length=5, times=400)


def pageable_copies(scene, fixed):
    with scene.function("planted", 1):
        scene.copy(*((2000, "HtoD (Pinned -> Device)") if fixed else (6000,)))
    scene.launch(length=5000)


def blocking_copies(scene, fixed):
    scene.launch(length=5000)
    with scene.function("planted", 1):
        scene.copy(1000 if fixed else 5000, "DtoH (Device -> Pinned)")


def allocator(scene, fixed):
    with scene.function("planted", 1):
        if not fixed:
            scene.block("cudaFree", extra=900).run("cudaMalloc", 2000, "cuda_runtime")
    scene.launch(length=5000)


def communication(scene, fixed):
    scene.launch(length=6000, by=NODE)
    scene.launch(ALL_REDUCE, 4000, "nccl:all_reduce", stream=9 if fixed else 7)


def no_tensor_cores(scene, fixed):
    with scene.function("planted", 1):
        tf32 = "cutlass_80_tensorop_s1688gemm_128x256_16x3_tn_align4"
        scene.launch(*((tf32, 2500) if fixed else ("ampere_sgemm_128x64_tn", 9000)))


def unfused_optimizer(scene, fixed):
    scene.launch(length=5000, by=NODE)
    with scene.function("planted", 1), scene.within("Optimizer.step#AdamW.step"):
        scene.launch(*((FUSED_ADAM, 900) if fixed else (ELEMENTWISE, 50, "aten::mul_", 100)))


def elementwise_chains(scene, fixed):
    scene.launch(length=4000)
    with scene.function("planted", 1):
        scene.launch(
            *(("triton_poi_fused_0", 1500) if fixed else (ELEMENTWISE, 900, "aten::mul", 6))
        )


def layout(scene, fixed):
    with scene.function("planted", 1):
        scene.launch("void cudnn::ops::nchwToNhwcKernel<float>()", 2000, times=not fixed)
    scene.launch(length=5000)


def cpu_operators(scene, fixed):
    with scene.function("planted", 1):
        scene.launch("sort", 300, "aten::sort") if fixed else scene.run("aten::sort", 9000)
    scene.launch(length=2000)


def input(scene, fixed):
    scene.run(LOADER, 500 if fixed else 9000, "user_annotation").launch(length=2000)


def mean_step(summary):
    steps = summary.ranks[0].steps
    return sum(step.duration_ms for step in steps) / len(steps)


@pytest.mark.parametrize(
    "planted",
    [
        *(synchronisation, launch_bound, pageable_copies, blocking_copies, allocator),
        *(communication, no_tensor_cores, unfused_optimizer, elementwise_chains, layout),
        *(cpu_operators, input),
    ],
)
def test_a_planted_cause_comes_first_with_its_line_and_about_its_gain(tmp_path, planted):
    slow, fixed = (
        gpu(lambda s, _, f=f: planted(s, f), 12).summary(tmp_path) for f in (False, True)
    )
    first = slow.findings[0]
    assert first.cause == planted.__name__.replace("_", "-")
    assert first.where == (None if planted in (communication, input) else "planted (train.py:1)")
    real = mean_step(slow) - mean_step(fixed)
    assert first.saves_ms == pytest.approx(real, abs=0.15 * mean_step(slow))
    assert first.cause not in [each.cause for each in fixed.findings] or planted is blocking_copies


@pytest.mark.parametrize("reads", [1, 200])
def test_a_read_is_a_synchronisation_in_whichever_call_it_waits(tmp_path, reads):
    def step(scene, _):
        scene.launch(length=2, times=100).launch(length=4000)
        for _ in range(reads):
            scene.copy(2, "DtoH (Device -> Pageable)").block().run("aten::select", 20)

    assert [each.cause for each in gpu(step).summary(tmp_path).findings] == ["synchronisation"]


@pytest.mark.parametrize("has_steps", [True, False])
def test_python_between_two_of_many_like_operators_is_found_whole(tmp_path, has_steps):
    def step(scene, _):
        with scene.function("augment", 9):
            scene.wait(40_000)
        scene.launch(length=20, times=100)

    scene = gpu(step)
    scene.boundaries *= has_steps
    [finding] = scene.summary(tmp_path).findings
    assert finding.where == "augment (train.py:9)"
    assert f"takes {40 if has_steps else 200}.0 ms" in finding.evidence[0]


def test_what_happens_in_one_step_is_no_finding(tmp_path):
    def step(scene, number):
        scene.launch(length=9000).item()
        if number == 3:
            scene.copy(90_000, "DtoH (Device -> Pageable)")

    summary = gpu(step).summary(tmp_path)
    assert summary.findings == () and "once, for 90.0 ms" in summary.verdict.headline
    assert "in step 3" in summary.verdict.evidence[0]


def test_a_wait_that_leaves_the_device_busy_costs_nothing(tmp_path):
    summary = gpu(lambda s, _: s.launch(length=2000, times=20).item()).summary(tmp_path)
    assert (summary.verdict.kind, summary.findings) == ("compute-bound", ())
    assert "synchronisations" in summary.checked


def test_a_wait_for_an_idle_device_is_not_what_makes_it_idle(tmp_path):
    summary = gpu(lambda s, _: s.launch(length=3, times=300).item()).summary(tmp_path)
    assert [each.cause for each in summary.findings] == ["launch-bound"]


@pytest.mark.parametrize(("steps", "kind"), [(2, "unclear"), (10, "overhead-bound")])
def test_start_up_is_not_blamed_and_hides_nothing_in_later_steps(tmp_path, steps, kind):
    def step(scene, number):
        if number == 0:
            scene.block("cudaFree", extra=900_000).run("cudaLaunchKernel", 800_000, "cuda_runtime")
        scene.launch(length=3, times=300)

    summary = gpu(step, steps).summary(tmp_path)
    assert summary.verdict.kind == kind and "start-up" in str(summary.verdict)
    assert [each.cause for each in summary.findings] == ["launch-bound"] * (kind != "unclear")


def test_a_wait_for_nothing_that_was_recorded_is_not_judged(tmp_path):
    def step(scene, _):
        scene.launch(length=1000).block(extra=50_000)

    verdict = gpu(step).summary(tmp_path).verdict
    assert verdict.kind == "unclear" and "cudaStreamSynchronize" in verdict.evidence[0]


@pytest.mark.parametrize(
    ("kernel", "args", "absent"),
    [
        ("void gemv_4bit_inference_naive<half>()", {}, ("autocast", "precision", "arithmetic")),
        (GEMM, {}, ("autocast",)),
        ("product", shapes([64, 64], [64, 64]), ("autocast", "record_shapes")),
        ("triton_tem_fused_mm_0", {}, ("torch.compile",)),
    ],
)
def test_no_advice_contradicts_the_trace(tmp_path, kernel, args, absent):
    verdict = gpu(lambda s, _: s.launch(kernel, 9000, **args).item()).summary(tmp_path).verdict
    assert verdict.kind == "compute-bound"
    assert not [word for word in absent if word in verdict.headline + verdict.advice]


@pytest.mark.parametrize(("generation", "advice"), [(6, []), (7, ["no TF32"]), (8, ["Allow TF32"])])
def test_advice_on_tensor_cores_fits_the_device(tmp_path, generation, advice):
    scene = gpu(lambda s, _: s.launch("volta_sgemm_128x64_nn", 9000))
    findings = scene.summary(tmp_path, deviceProperties=[{"computeMajor": generation}]).findings
    assert all(words in each.advice for words, each in zip(advice, findings, strict=True))


def test_kernels_names_tell_the_generation_of_a_device_with_no_properties(tmp_path):
    scene = gpu(lambda s, _: s.launch("volta_sgemm_128x64_nn", 9000))
    [finding] = scene.summary(tmp_path, deviceProperties=[]).findings
    assert "no TF32" in finding.advice


def test_a_traces_edges_are_no_gaps_between_launches(tmp_path):
    scene = (
        Gpu().run("aten::mm", 20, times=20).launch(length=100, times=2).run("aten::t", 20, times=20)
    )
    summary = scene.summary(tmp_path)
    assert (summary.findings, summary.verdict.kind) == ((), "unclear")


def test_gaps_between_queued_kernels_are_not_the_last_waits(tmp_path):
    def step(scene, _):
        for _ in range(20):
            scene.free[7] = max(scene.free[7], scene.now) + 300
            scene.launch(length=300)
        scene.item()

    summary = gpu(step).summary(tmp_path)
    assert summary.findings == () and "between queued kernels" in str(summary.verdict)


def test_a_device_that_waits_for_the_hosts_arithmetic_is_not_compute_bound(tmp_path):
    summary = gpu(lambda s, _: s.run("aten::sort", 19_000).launch(length=1000)).summary(tmp_path)
    assert (summary.findings[0].cause, summary.verdict.kind) == ("cpu-operators", "host-code")


def test_a_compiled_models_kernels_belong_to_its_caller_and_not_to_a_generated_file(tmp_path):
    def step(scene, _):
        generated = f"/cache/inductor/ab/c{'ab' * 25}c.py(40): call"
        with scene.function("train", 3), scene.within(generated, "python_function"):
            scene.launch("triton_tem_fused_mm_0", 9000)

    assert gpu(step).summary(tmp_path).lines[0].where == "train (train.py:3)"


def test_a_kernel_gets_the_line_that_launched_it_or_a_callers_and_never_a_neighbours(tmp_path):
    """The host runs ahead, so nearly all samples fall in `work`, which launches nothing."""

    def step(made, number):
        made.call("work", 8000)
        for line, name in ((21, "aten::linear"), (22, "aten::conv2d"), (23, "aten::bmm")):
            if line != 22 and number == line % 10:
                made.sample(20, [MAIN, own("forward", line)])
            made.launch(length=1000 * (line - 18), by=name)
        made.end_step()

    lines = job(step, on_device=True).answer(tmp_path).lines
    assert {
        each.where: round(each.states["kernels"]) for each in lines if "kernels" in each.states
    } == {
        "forward (/job/train.py:21)": 3,
        "main (/job/train.py:10)": 4,
        "forward (/job/train.py:23)": 5,
    }


def test_a_log_line_that_only_waits_for_a_busy_device_saves_nothing(tmp_path):
    def step(made, number):
        made.compute("aten::linear", 10_000, times=4)
        if number % 10 == 9:
            made.sample(390_000, [MAIN, own("log_metrics")]).item()
        made.end_step()

    logging = {"kind": "logging", "seconds": 30, "where": "log_metrics (/job/train.py:7)"}
    goodput = {"wall_s": 40, "activities": [{**logging, "stretches": 100, "last_end_s": 0.1}]}
    history = ([100] * 9 + [399_100]) * 90
    assert job(step, 20, True).answer(tmp_path, history, goodput=goodput).findings == ()
