import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, astuple

from profd.model.summary import Phases
from profd.plugins.testing import sample_trace
from profd.trace import diff, load, summarize
from profd.trace._analysis.intervals import Intervals
from tests.support.scenes import LOADER, NODE, Scene, repeat
from tests.support.sources import PID, PUBLISHED, kineto, needs_published_traces, ns, op

JOB = """
import json, sys, torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
model = nn.Sequential(
    nn.Conv2d(4, 6, 3, stride=2, padding=1, dilation=2), nn.ConvTranspose2d(6, 2, 2, stride=2),
    nn.Flatten(2), nn.Conv1d(2, 4, 5, padding=2), nn.Linear(64, 8), nn.LayerNorm(8), nn.GELU(),
)
optimizer = torch.optim.AdamW(model.parameters())
def train():
    for _ in range(3):
        with torch.profiler.record_function('say "forward"'):
            output = model(torch.randn(3, 4, 9, 9))
            loss = torch.bmm(output, output.mT).sum()
        loss.backward()
        optimizer.step()
with torch.profiler.profile(record_shapes=True) as profile:
    train()
profile.export_chrome_trace(sys.argv[1])
rows = {r.key: [r.count, r.cpu_time_total, r.self_cpu_time_total] for r in profile.key_averages()}
with FlopCounterMode(display=False) as counter:
    train()
flops = {str(op).replace(".", "::"): n for op, n in counter.get_flop_counts()["Global"].items()}
print(json.dumps([rows, flops]))
"""


def test_self_time_leaves_out_nested_calls_but_not_python_frames(tmp_path):
    events = [
        op("ProfilerStep#4", 0, 2000, "user_annotation"),
        op("linear", 0, 100),
        op("f.py(1): g", 5, 120, "python_function"),
        op("addmm", 10, 90),
        op("addmm", 10, 40, tid=9),
    ]
    (tmp_path / "t.json").write_bytes(kineto(events))
    summary = summarize(load(tmp_path / "t.json"))
    ops = [(o.name, o.calls, o.total_us, o.self_us) for o in summary.ops]
    assert ops == [("addmm", 2, 110, 110), ("linear", 1, 100, 20)]
    assert [(step.step, step.duration_ms) for step in summary.ranks[0].steps] == [(4, 2.0)]


def test_operators_agree_with_torchs_key_averages_and_flop_counter(tmp_path):
    job = subprocess.run(
        [sys.executable, "-c", JOB, tmp_path / "t.json"], capture_output=True, check=True
    )
    expected, flops = json.loads(job.stdout)
    ops = summarize(load(tmp_path / "t.json")).ops
    found = {o.name: [o.calls, o.total_us, o.self_us] for o in ops}
    assert found.keys() == expected.keys()
    for name, figures in expected.items():
        assert found[name] == pytest.approx(figures, abs=0.01), name
    assert {o.name: o.flops for o in ops if o.flops} == flops


def test_each_moment_of_a_step_goes_to_one_phase(tmp_path):
    def step(scene, _):
        scene.run(LOADER, 700, "user_annotation").run("Optimizer.zero_grad#SGD", 20, "")
        scene.run("aten::mm", 300).wait(10).run("garbage collection", 55, "gc").run("aten::sum", 90)
        scene.run(NODE, 400).wait(5).run(NODE, 400)
        scene.beside("gloo:all_reduce", 250, "user_annotation").run(NODE, 100).wait(150)
        scene.run("aten::norm", 30).run("Optimizer.step#SGD", 200, "user_annotation")
        scene.run("cudaDeviceSynchronize", 60, "cuda_runtime").wait(900).end_step()

    [rank] = repeat(step, 3).summarize_as_file(tmp_path).ranks
    times = dict(zip(Phases.__struct_fields__, (700, 400, 905, 250, 150, 60, 55, 900), strict=True))
    assert {name: round(ms * 1e3) for name, ms in asdict(rank.phases).items()} == times


def test_a_trace_with_no_steps_is_split_into_phases_as_one_step(tmp_path):
    scene = Scene().run(LOADER, 9000, "user_annotation").run("aten::mm", 1000)
    summary = scene.summarize_as_file(tmp_path)
    [rank] = summary.ranks
    assert (rank.rank, rank.steps, rank.median_step_ms) == (None, (), None)
    assert (rank.phases, summary.verdict.kind) == (Phases(input_ms=9, forward_ms=1), "input-bound")


def test_the_empty_step_that_torch_leaves_at_the_end_is_not_counted(tmp_path):
    [rank] = Scene().train().wait(40).end_step().summarize_as_file(tmp_path).ranks
    assert (len(rank.steps), rank.median_step_ms) == (1, 10)


def test_the_rate_of_an_operator_on_a_device_is_that_of_its_kernels(tmp_path):
    events = [
        op("aten::mm", 0, 10, **{"Input Dims": [[100, 200], [200, 50]]}),
        op("cudaLaunchKernel", 2, 4, "cuda_runtime", correlation=5),
        op("gemm", 500, 1500, "kernel", pid=0, tid=7, correlation=5),
    ]
    (tmp_path / "t.json").write_bytes(kineto(events))
    ops = {o.name: o for o in summarize(load(tmp_path / "t.json")).ops}
    assert (ops["aten::mm"].flops, ops["aten::mm"].flops_per_s) == (2e6, 2e9)
    assert (ops["gemm"].kind, ops["gemm"].self_us) == ("kernel", 1000)


@pytest.mark.parametrize("dims", [[], [[2], []], [["a", 9], [None]], "text", [[1e308, 9], [9]]])
def test_shapes_that_make_no_sense_give_no_rate(tmp_path, dims):
    summary = Scene().run("aten::mm", 9, **{"Input Dims": dims}).summarize_as_file(tmp_path)
    assert summary.ops[0].flops is None


def test_delegate_events_are_among_the_ops_and_their_time_is_added_up():
    summary = summarize(sample_trace())
    [conv] = [o for o in summary.ops if o.kind == "delegate"]
    assert (conv.name, conv.calls, conv.total_us) == ("conv", 4, 400)
    assert [(rank.delegate_us, rank.device) for rank in summary.ranks] == [(200, None)] * 2


@needs_published_traces
def test_device_times_of_published_traces_are_those_expected():
    for file, expected in json.loads((PUBLISHED / "expected.json").read_text()).items():
        summary = summarize(load(PUBLISHED / file))
        [rank] = summary.ranks
        found = {name: getattr(rank.device, f"{name}_us") for name in expected["device_us"]}
        assert found == expected["device_us"], file
        assert sum(o.calls for o in summary.ops if o.kind == "kernel") == expected["device_events"]
        for step in rank.steps:
            assert sum(astuple(step.phases)) == pytest.approx(step.duration_ms), file


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=8)


@settings(deadline=None)
@given(SPANS, SPANS)
def test_intervals_behave_as_sets_of_moments(first, second):
    def both(spans):
        start, length = np.array(spans, np.int64).reshape(-1, 2).T
        return Intervals.of(start, start + length), {t + n for t, m in spans for n in range(m)}

    (a, ours), (b, theirs) = both(first), both(second)
    times = np.arange(-1, 52)
    for found, moments in [(a | b, ours | theirs), (a & b, ours & theirs), (a - b, ours - theirs)]:
        assert set(times[found.find(times) >= 0]) == moments
        assert set(times[found.within(times, times + 1) == 1]) == moments
        assert found.total == len(moments) and (found.lengths > 0).all()


@settings(deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 900), st.integers(0, 900)), min_size=1)
)
def test_any_spans_have_a_verdict_and_phases_that_add_up(tmp_path_factory, spans):
    kinds = [
        *[(name, "cpu_op", 1) for name in ("aten::mm", NODE, "ProfilerStep#1", "c10d::send")],
        *[(name, "user_annotation", 1) for name in (LOADER, "Optimizer.step#A", "scope")],
        *[(name, "kernel", 7) for name in ("gemm", "ncclKernel")],
        ("gloo:send", "user_annotation", 2),
        ("gc", "gc", 1),
        ("cudaStreamSynchronize", "cuda_runtime", 1),
    ]
    events = [
        op(kinds[kind][0], 50 * start, 50 * (start + length), kinds[kind][1], tid=kinds[kind][2])
        for kind, start, length in spans
    ]
    folder = tmp_path_factory.mktemp("any")
    for rank, own in enumerate((events, events[::2])):
        (folder / f"{rank}.json").write_bytes(kineto(own, distributedInfo={"rank": rank}))
    summary = summarize(load(folder))
    assert summary.verdict.headline and summary.verdict.advice
    assert not any(change.delta_ms for change in diff(load(folder), load(folder)).changes)
    for step in (step for rank in summary.ranks for step in rank.steps):
        assert sum(astuple(step.phases)) == pytest.approx(step.duration_ms)


def test_a_closure_inside_the_optimizers_step_is_not_the_optimizers_time(tmp_path):
    def lightning_step(scene, _):
        start = scene.now
        scene.run("aten::mm", 3000).wait(20_000, "log_metrics")
        scene.run("Optimizer.zero_grad#SGD.zero_grad", 100, "user_annotation")
        scene.run(NODE, 6000).run("aten::add_", 1000).end_step()
        scene.events.append(op("Optimizer.step#SGD.step", start, scene.now, "user_annotation"))

    summary = repeat(lightning_step).summarize_as_capture(tmp_path)
    phases = summary.ranks[0].phases
    times = phases.forward_ms, phases.backward_ms, phases.optimizer_ms, phases.other_ms
    assert times == pytest.approx((3, 6, 1.1, 20))
    assert summary.verdict.where == "log_metrics (/job/train.py:7)"


def test_sparse_samples_stand_for_the_stalls_that_they_missed(tmp_path):
    scene = repeat(lambda s, _: s.wait(10_000).train(), times=100)
    scene.lines.append({"t": "stack", "id": 0, "frames": [["log", "/job/train.py", 7]]})
    times = (ns(5_000 + 200_000 * at) for at in range(10))
    scene.lines += [{"t": "sample", "stack": 0, "tid": PID, "time": time} for time in times]
    [spot] = scene.summarize_as_capture(tmp_path).hotspots
    assert (spot.function, spot.step_ms) == ("log", pytest.approx(10))
