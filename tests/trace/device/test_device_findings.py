"""Each cause is planted in a made-up GPU job. Its gain is held against the same job, fixed."""

import pytest

from tests.support.gpu_scenes import ALL_REDUCE, ELEMENTWISE, GEMM, gpu, shapes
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
    "job",
    [
        *(synchronisation, launch_bound, pageable_copies, blocking_copies, allocator),
        *(communication, no_tensor_cores, unfused_optimizer, elementwise_chains, layout),
        *(cpu_operators, input),
    ],
)
def test_a_planted_cause_comes_first_with_its_line_and_about_its_gain(tmp_path, job):
    slow, fixed = (gpu(lambda s, _, f=f: job(s, f), 12).summary(tmp_path) for f in (False, True))
    first = slow.findings[0]
    assert first.cause == job.__name__.replace("_", "-")
    assert first.where == (None if job in (communication, input) else "planted (train.py:1)")
    real = mean_step(slow) - mean_step(fixed)
    assert first.saves_ms == pytest.approx(real, abs=0.15 * mean_step(slow))
    assert first.cause not in [each.cause for each in fixed.findings] or job is blocking_copies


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
