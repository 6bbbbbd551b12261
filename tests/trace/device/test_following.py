"""Steps, phases and lines follow the device, and their figures agree with each other."""

import random

import numpy as np
import pytest
from msgspec.structs import astuple

from profd.trace import load, summarize
from profd.trace._analysis.intervals import Intervals, innermost
from tests.support.gpu_scenes import ALL_REDUCE, ELEMENTWISE, GEMM, Gpu, gpu, shapes
from tests.support.scenes import LOADER, NODE
from tests.support.sources import capture, flow, kineto, op, steps


@pytest.mark.parametrize("reads_every", [None, 1, 3])
def test_a_step_is_as_long_as_the_device_needs(tmp_path, reads_every):
    def step(scene, number):
        scene.launch(length=10_000, times=10).wait(4800)
        if reads_every and number % reads_every == reads_every - 1:
            scene.item()

    summary = gpu(step).summary(tmp_path)
    assert [s.duration_ms for s in summary.ranks[0].steps] == pytest.approx([100] * 6, rel=0.01)
    assert (summary.verdict.kind, summary.findings) == ("compute-bound", ())


def test_work_from_before_the_recording_is_neither_idle_time_nor_the_first_steps(tmp_path):
    scene = Gpu()
    scene.free[7] = 250_000
    for _ in range(3):
        scene.launch(length=10_000, times=10).wait(4800).end_step()
    summary = scene.summary(tmp_path)
    assert [s.duration_ms for s in summary.ranks[0].steps] == pytest.approx([100] * 3)
    assert summary.findings == ()


def test_the_gaps_between_cycles_are_not_idle_time(tmp_path):
    scene, lines = Gpu(), []
    for cycle in range(3):
        scene.boundaries = [scene.wait(200_000).now]
        for _ in range(5):
            scene.launch(length=9980).item().end_step()
        lines += steps(*scene.boundaries, first=25 * cycle)
    summary = summarize(load(capture(tmp_path, lines, scene.events)))
    device = summary.ranks[0].device
    assert (summary.verdict.kind, summary.findings) == ("compute-bound", ())
    assert device.idle_us < 0.01 * device.span_us


def test_a_slow_device_is_the_straggler_though_every_host_runs_ahead(tmp_path):
    for rank in range(4):
        scene, own = Gpu(), 100_000 if rank == 2 else 50_000
        scene.free[7] = 200_000
        for _ in range(3):
            scene.launch(length=own).launch(ALL_REDUCE, 101_000 - own, "nccl:all_reduce")
            scene.wait(5000).end_step()
        scene.write(tmp_path / f"{rank}.json", rank)
    [finding] = summarize(load(tmp_path)).findings
    assert (finding.cause, finding.rank) == ("straggler", 2)
    assert "kernels take 50.0 ms longer" in " ".join(finding.evidence)


def test_kernels_and_idle_time_belong_to_their_line_phase_and_operator(tmp_path):
    def step(scene, number):
        with scene.function("augment", 3):
            scene.wait(2000)
        with scene.function("encode", 9):
            scene.events.append(flow("s", number, scene.now, "fwdbwd"))
            scene.launch(length=3000)
        with scene.function("update", 20):
            scene.events.append(flow("f", number, scene.now, "fwdbwd"))
            with scene.within(NODE, "cpu_op"):
                scene.launch(length=6000, by="aten::bmm").wait(1)
            scene.item()

    summary = gpu(step).summary(tmp_path)
    lines = {line.where: line.states for line in summary.lines}
    assert lines["encode (train.py:9)"]["kernels"] == pytest.approx(9)
    assert lines["augment (train.py:3)"] == {"idle in Python": pytest.approx(2)}
    busy = summary.ranks[0].device.busy_phases
    assert (busy.forward_ms, busy.backward_ms) == pytest.approx((3, 6))
    launched = {each.name: each.device_us for each in summary.ops if each.device_us}
    assert launched == {"aten::mm": 18_000, "aten::bmm": 36_000}


@pytest.mark.parametrize("name", ["step[DECODE bs=8]", "execute_context_0(0)_generation_8(8)"])
def test_a_servers_annotations_are_steps(tmp_path, name):
    scene = Gpu()
    for _ in range(4):
        with scene.within(name):
            scene.launch(length=5000).item()
        scene.wait(100)
    (tmp_path / "t.json").write_bytes(kineto(scene.events))
    summary = summarize(load(tmp_path / "t.json"))
    assert [step.step for step in summary.ranks[0].steps] == [0, 1, 2, 3]
    assert "more sequences in each batch" in summary.verdict.advice


@pytest.mark.parametrize("seed", range(40))
def test_the_figures_of_any_job_add_up_and_no_gain_exceeds_the_step(tmp_path, seed):
    chance = random.Random(seed)

    def length():
        return chance.choice([0, 3, 40, 900, 20_000])

    moves = [
        lambda s: s.launch(GEMM, length(), **shapes([64, 32], [32, 8])),
        lambda s: s.launch(ELEMENTWISE, length(), "aten::mul", chance.randrange(6)),
        lambda s: s.launch("ampere_sgemm_32x32", length(), NODE, stream=chance.choice([7, 8])),
        lambda s: s.launch(ALL_REDUCE, length(), "nccl:all_reduce", stream=9),
        lambda s: s.item(),
        lambda s: s.copy(length()),
        lambda s: s.block("cudaFree", extra=length()),
        lambda s: s.wait(length()),
        lambda s: s.run(LOADER, length(), "user_annotation"),
        lambda s: s.run("aten::sort", length()),
        lambda s: s.beside("orphan", length(), "kernel"),
    ]
    program = chance.choices(moves, k=chance.randrange(1, 9))

    def step(scene, _):
        for line, move in enumerate([moves[0], *program]):
            with scene.function("f", line):
                move(scene)

    summary = gpu(step, chance.randrange(1, 6)).summary(tmp_path)
    [rank] = summary.ranks
    mean = np.mean([each.duration_ms for each in rank.steps])
    on_device = sum(astuple(rank.device.busy_phases) + astuple(rank.device.idle_phases))
    by_line = sum(line.step_ms for line in summary.lines)
    assert [sum(astuple(rank.phases)), on_device, by_line] == pytest.approx([mean] * 3)
    assert min(astuple(rank.phases) + astuple(rank.device.idle_phases)) >= 0
    gains = [each.saves_ms for each in summary.findings]
    assert gains == sorted(gains, reverse=True) and all(0 < gain <= mean for gain in gains)


@pytest.mark.parametrize("seed", range(20))
def test_innermost_and_reach_agree_with_counting(seed):
    chance, spans = random.Random(seed), []

    def nest(low, high):
        edges = sorted(chance.sample(range(low, high + 1), min(4, high - low) // 2 * 2))
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            if (start, end) != (low, high):
                spans.append((start, end))
                nest(start, end)

    nest(0, 60)
    start, end = np.array(spans).T
    times = np.arange(-1, 62)
    holders = ([at for at, (a, b) in enumerate(spans) if a <= t < b] for t in times)
    assert innermost(start, end, times).tolist() == [max(own, default=-1) for own in holders]
    time = Intervals.of(start, end)
    wanted = np.minimum(5, time.within(times, times + 99))
    assert (time.within(times, time.reach(times, wanted)) == wanted).all()


def test_a_collective_of_an_unknown_family_is_known_by_its_operator(tmp_path):
    def step(scene, _):
        scene.launch(length=2000).launch("push_and_sum", 8000, "acme::all_reduce").item()

    assert gpu(step).summary(tmp_path).ranks[0].device.comm_us == 48_000


@pytest.mark.parametrize(
    ("kernel", "communicates"),
    [
        (ALL_REDUCE, True),
        ("void deep_ep::internode::dispatch<8>(int4*)", True),
        ("void acme::ep::internode::dispatch<8>(int4*)", True),
        ("void acme::ep::internode_ll::combine<8>(int4*)", True),
        ("void acme::moe::dispatch_tokens<8>(int4*)", False),
        ("void vllm::cross_device_reduce_1stage<half, 8>()", True),
        ("void (anonymous namespace)::two_shot_all_reduce_kernel<float>()", True),
        ("void flashinfer::allreduce_fusion_kernel_oneshot_lamport<1>()", True),
        ("void at::native::reduce_kernel<512, 1>()", False),
        ("small_reduce_kernel", False),
        ("triton_poi_fused_all_reduce_div_0", False),
        ("void gemm<Epilogue<AllReduceTag>>()", False),
    ],
)
def test_collectives_are_known_by_their_family(tmp_path, kernel, communicates):
    summary = gpu(lambda s, _: s.launch(kernel, 9000, "ext::run").item()).summary(tmp_path)
    assert (summary.verdict.kind == "communication-bound") == communicates


def test_a_file_that_was_thinned_is_not_blamed_for_its_gaps(tmp_path):
    def summary(stride):
        def step(scene, number):
            for at in range(20):
                scene.launch(length=50, **{"Ev Idx": stride * (20 * number + at)}).wait(500)

        return gpu(step).summary(tmp_path)

    assert summary(1).verdict.kind == "host-code"
    assert (summary(30).findings, summary(30).verdict.kind) == ((), "unclear")
    assert "events are missing" in summary(30).warnings[0]


@pytest.mark.parametrize("kept", [0, 3])
def test_kernels_that_were_launched_and_not_recorded_give_a_warning(tmp_path, kept):
    scene = gpu(lambda s, _: s.launch(length=1000, times=10).copy(2, "DtoH (Device -> Pinned)"))
    edge = scene.boundaries[kept]
    scene.events = [e for e in scene.events if e["cat"] != "kernel" or e["ts"] < edge]
    summary = scene.summary(tmp_path)
    assert (summary.verdict.kind, summary.findings, len(summary.warnings)) == ("unclear", (), 1)
    assert [s.duration_ms for s in summary.ranks[0].steps] == pytest.approx([10] * 6, rel=0.01)


def test_spans_of_an_unknown_device_give_a_warning_and_no_verdict(tmp_path):
    def step(scene, _):
        scene.events.append(op("fusion", scene.now, scene.now + 9000, "tpu_op", pid=3))
        scene.run("aten::mm", 20).wait(9000)

    summary = gpu(step).summary(tmp_path)
    assert (summary.verdict.kind, summary.findings) == ("unclear", ())
    assert "(tpu_op)" in summary.warnings[0] and [each.name for each in summary.ops] == ["aten::mm"]
