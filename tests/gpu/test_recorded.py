"""What a real GPU recorded is read rightly. tests/data/README.md describes the jobs."""

import json
import shutil

import zstandard
from pytest import approx

from profd.trace import load, summarize
from tests.support.site import ROOT

DATA = ROOT / "tests/data/h100"


def kernels_us(name):
    """Of those that the window launched. CUPTI also has the steps around it, with no operators."""
    [file] = (DATA / name).glob("*.kineto.zst")
    events = json.loads(zstandard.decompress(file.read_bytes()))["traceEvents"]
    operators = {each["args"]["External id"] for each in events if each.get("cat") == "cpu_op"}
    kernels = [each for each in events if each.get("cat") == "kernel"]
    return [each["dur"] for each in kernels if each["args"].get("External id") in operators]


def test_a_launch_bound_job_is_named_with_its_line_and_its_kernels_time():
    summary, kernels = summarize(load(DATA / "launch_bound")), kernels_us("launch_bound")
    [finding], [line] = summary.findings, [each for each in summary.lines if each.where]
    assert finding.cause == "launch-bound"
    assert finding.where == line.where
    assert line.where.startswith("trainer.<locals>.step (")
    assert len(kernels) == 5 * 47
    launched = sum(each.states.get("kernels", 0) for each in summary.lines)
    assert launched == approx(sum(kernels) / 5e3, rel=0.01)
    assert finding.saves_ms < line.step_ms - line.states["kernels"]


def test_nccls_kernels_are_tied_to_ddps_buckets():
    summary = summarize(load(DATA / "ddp"))
    assert summary.verdict.kind == "communication-bound"
    buckets = [(each.operation, each.ranks, each.calls) for each in summary.collectives]
    assert buckets == [("all_reduce", 2, 3)] * 2
    assert sum(each.size_bytes for each in summary.collectives) == 6 * (256 * 256 + 256) * 4


def test_the_rank_that_nccls_watchdog_waited_for_is_blamed(site):
    shutil.copytree(DATA / "timeout_store", site.settings.store)
    answer = site.json("postmortem", "last")
    assert answer["culprits"] == [1]
    assert "read_next_shard" in answer["finding"]
    dumps = site.profctl("postmortem", DATA / "timeout_dumps").stdout
    assert "Rank 0 waits for rank 1 in all_reduce #46" in dumps
