"""What an expert would say of each published trace, and why. The reasoning is model-written."""

import pytest

from profd.trace import load, summarize
from tests.support.sources import PUBLISHED, needs_published_traces

pytestmark = needs_published_traces


def read(name):
    summary = summarize(load(PUBLISHED / name))
    return summary, [finding.cause for finding in summary.findings]


@pytest.mark.parametrize(
    ("name", "call"),
    [("alexnet_cold_start", "cudaDeviceGetStreamPriorityRange"), ("amd_mi250", "hipLaunchKernel")],
)
def test_start_up_is_called_start_up(name, call):
    """One call is 29.9 of 43.4 s in the first, and 6.5 of 9.3 ms in the second, where the other
    launches take microseconds. That is a context being made, and a kernel being loaded."""
    summary, causes = read(name)
    assert (summary.verdict.kind, causes) == ("unclear", [])
    assert call in summary.verdict.evidence[1] and "Warm up" in summary.verdict.advice


def test_resnet_on_mi300_waits_for_its_all_reduces():
    """A batch of ten leaves too little backward to hide them. The device is two steps behind, so a
    step is a third of the 56.5 ms that TraceLens gives, and not the host's 16 ms."""
    summary, causes = read("amd_mi300_rccl_1of8")
    assert causes == ["communication"] and "every rank" in summary.verdict.advice
    assert sum(s.duration_ms for s in summary.ranks[0].steps) == pytest.approx(56.5, rel=0.01)
    reduces = sum(each.time_us for each in summary.collectives)
    assert reduces == pytest.approx(47_200.31)


def test_eager_vllm_is_launch_bound():
    """Its 694 kernels take 11 of 87 ms, with no graph. Tracing Python adds to that, which must be
    said. Its all-reduce is not NCCL's, and is too small to blame."""
    summary, causes = read("b200_vllm_custom_allreduce")
    assert causes == ["launch-bound"] and "CUDA graph" in summary.verdict.advice
    assert "with_stack" in summary.verdict.evidence[-1]
    assert summary.ranks[0].device.comm_us == pytest.approx(2140, rel=0.01)


def test_dlrm_waits_for_rank_7_whose_kernels_are_tiny():
    """Rank 7 spends the least in collectives, as HolisticTraceAnalysis finds too. Nearly all of the
    others' all-to-all is waiting: it moves 24 KB. With kernels of 3 µs, the hosts set the pace."""
    summary, causes = read("dlrm_8rank_v100")
    assert (causes[:2], summary.verdict.rank) == (["straggler", "launch-bound"], 7)
    longest = summary.collectives[0]
    assert longest.operation == "all_to_all" and longest.waiting_us > 0.95 * longest.time_us


def test_qwen_on_h100_needs_fusing():
    """Its products run at 60% of the peak, but norms and rotary embeddings in eager mode take half
    of the device's time. The first 14 ms run the step before. The rates are TraceLens's."""
    summary, causes = read("h100_qwen_shapes")
    assert causes == ["elementwise-chains", "spelled-out"]
    assert summary.verdict.where.startswith("apply_rotary_pos_emb (")
    assert "F.rms_norm" in summary.findings[1].advice
    [found] = [s for s in summary.shapes if s.inputs == "bfloat16 8944×1024, 1024×2816"]
    rates = found.flops_per_s, found.bytes_per_s, found.flops_per_s / found.bytes_per_s
    assert rates == pytest.approx((611e12, 0.88e12, 693), rel=0.02)
    assert (found.calls, found.bound) == (48, "arithmetic")


def test_the_mtia_server_keeps_its_device_busy():
    """Its threads mostly wait for streams, while `merge` runs. A stream's own waits are no work."""
    summary, causes = read("mtia_inference")
    assert (summary.verdict.kind, causes) == ("compute-bound", [])
    assert "merge" in summary.verdict.evidence[1]
    assert "event_wait" not in [each.name for each in summary.ops]


def test_two_of_128_ranks_show_exposed_exchanges_and_nothing_about_the_host():
    """The file keeps about one operator in a hundred, so its gaps are not Python. The long SendRecv
    kernels are real. With 126 ranks unseen, a straggler cannot be ruled out."""
    summary, causes = read("nccl_2of128_sampled")
    assert causes == ["communication"] and "every rank" in summary.verdict.advice
    assert "events are missing" in summary.warnings[0]


def test_resnet_on_a100_is_launch_bound():
    """The host spends 220 ms on a step whose kernels take 52, and never waits for them. The
    all-reduces are 6% of the step."""
    summary, causes = read("nccl_a100_collective_args")
    assert causes == ["launch-bound"]
    assert all(each.size_bytes and each.ranks == 2 for each in summary.collectives)


def test_the_toy_model_of_2021_is_launch_bound():
    """Thirty kernels of a microsecond each, in 13 ms."""
    assert read("old2021_small_plain")[1] == ["launch-bound"]


def test_sglang_decodes_at_the_speed_of_its_memory():
    """Its first kernel is queued for 463 ms behind earlier work, which is no part of this step. The
    step is one graph of products for 32 rows, already in bfloat16."""
    summary, causes = read("sglang_decode")
    assert (summary.verdict.kind, causes) == ("compute-bound", [])
    assert summary.ranks[0].median_step_ms == pytest.approx(10.4, rel=0.02)
    assert "463.2 ms" in summary.verdict.evidence[-1] and "batch" in summary.verdict.advice
