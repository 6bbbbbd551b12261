"""Rates by shape, shares of the peak, and the bandwidth of collectives."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from profd.cli._commands.summary import command
from profd.trace import load, summarize
from tests.support.gpu_scenes import ALL_REDUCE, ELEMENTWISE, gpu, shapes

ATTENTION = """
import sys, torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
def attend(causal):
    q, k, v = (torch.randn(2, 3, 64, 16, requires_grad=True) for _ in range(3))
    torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).sum().backward()
with torch.profiler.profile(record_shapes=True) as profile:
    attend(sys.argv[2] == "True")
profile.export_chrome_trace(sys.argv[1])
with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
    attend(False)
print(counter.get_total_flops() // 3)
"""


def layers(scene, _):
    scene.launch(length=200, **shapes([4096, 4096], [4096, 4096]))
    scene.launch(length=20, times=2, **shapes([1, 4096], [4096, 4096]))
    scene.launch(ELEMENTWISE, 40, "aten::mul", **shapes([4096, 4096], [4096])).item()


def test_each_shape_has_its_rates_its_bound_and_its_share_of_the_peak(tmp_path):
    summary = gpu(layers).summary(tmp_path)
    square, row, scaling = sorted(summary.shapes, key=lambda each: (each.name, each.calls))
    assert (square.inputs, square.calls, row.calls) == ("bfloat16 4096×4096, 4096×4096", 6, 12)
    assert square.flops_per_s == pytest.approx(2 * 4096**3 / 200e-6)
    assert square.peak_share == pytest.approx(square.flops_per_s / 989e12)
    assert scaling.bytes_per_s == pytest.approx(2 * (2 * 4096**2 + 4096) / 40e-6)
    assert row.peak_share == pytest.approx(row.bytes_per_s / 3.35e12)
    assert [each.bound for each in (square, row, scaling)] == ["arithmetic", "memory", "memory"]
    [rank] = summary.ranks
    work = 2 * 4096**3 + 4 * 4096**2
    assert rank.utilization == pytest.approx(work / 989e12 / (rank.median_step_ms / 1e3))


@pytest.mark.parametrize(
    ("name", "tb_per_s", "tflops"),
    [
        ("H100 NVL", 3.9, 835),
        ("H100 PCIe", 2, 756),
        ("GH200 480GB", 4, 989),
        ("GH200 144G HBM3e", 4.9, 989),
        ("H200", 4.8, 989),
        ("B200", 7.7, 2250),
        ("B300 SXM6 AC", 7.7, 2250),
        ("GB200", 8, 2500),
    ],
)
def test_devices_with_similar_names_have_their_own_peaks(tmp_path, name, tb_per_s, tflops):
    path = gpu(layers).write(tmp_path / "t.json", deviceProperties=[{"name": f"NVIDIA {name}"}])
    square, row, _ = sorted(summarize(load(path)).shapes, key=lambda each: (each.name, each.calls))
    assert square.flops_per_s / square.peak_share == pytest.approx(tflops * 1e12)
    assert row.bytes_per_s / row.peak_share == pytest.approx(tb_per_s * 1e12)


def test_an_option_gives_the_peak_of_another_device(tmp_path):
    path = str(gpu(layers).write(tmp_path / "t.json", deviceProperties=[{"name": "Acme 9"}]))

    def run(*flags):
        return CliRunner().invoke(command, [path, *flags])

    assert json.loads(run("--json").stdout)["shapes"][0]["peak_share"] is None
    text = run("--peak-tflops", "1374.4", "--peak-tb-per-s", "4").stdout
    assert "687 TFLOP/s" in text and "arithmetic      50%" in text
    assert [run("--peak-tflops", bad).exit_code for bad in ("0", "nan", "fast")] == [2] * 3


def test_products_without_shapes_leave_the_utilization_unknown(tmp_path):
    def step(scene, number):
        layers(scene.launch(length=5000, by="replay"), number)

    assert gpu(step).summary(tmp_path).ranks[0].utilization is None


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_counted_as_torch_counts_its_products(tmp_path, causal):
    arguments = [sys.executable, "-c", ATTENTION, tmp_path / "t.json", str(causal)]
    forward = int(subprocess.run(arguments, capture_output=True, check=True, timeout=120).stdout)
    found = summarize(load(tmp_path / "t.json")).shapes
    counts = sorted(s.flops_per_s * s.time_us / 1e6 for s in found if "flash" in s.name)
    assert counts == pytest.approx([forward / (1 + causal), 2.5 * forward / (1 + causal)])


def write_ranks(folder, lengths):
    details = {"Collective name": "allreduce", "Group size": 4, "Process Group Name": "7"}
    details |= {"In msg nelems": 10**6, "Out msg nelems": 10**6, "dtype": "Float"}
    for rank, own in enumerate(lengths):

        def step(scene, number, own=own):
            scene.launch(ALL_REDUCE, own[number], "nccl:all_reduce", on=details).item()

        gpu(step, len(own)).write(folder / f"{rank}.json", rank)
    return summarize(load(folder)).collectives


@pytest.mark.parametrize("lengths", [[[100, 900], [900, 100]], [[100, 900]]], ids=["two", "one"])
def test_a_collectives_waiting_is_told_from_its_transfer(tmp_path, lengths):
    [found] = write_ranks(tmp_path, lengths)
    assert (found.operation, found.group, found.size_bytes) == ("all_reduce", "7", 4 * 10**6)
    assert (found.calls, found.time_us, found.waiting_us) == (2, 1000, 800)
    assert found.bus_bytes_per_s == pytest.approx(4e6 / 100e-6 * 2 * 3 / 4)
