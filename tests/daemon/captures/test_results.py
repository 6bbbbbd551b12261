"""A target's result, from what reading its stored files back finds."""

import pytest
from msgspec.structs import replace

from profd.agent._shared import reasons
from profd.daemon._captures.results import _final_state, _notes
from profd.model import Options, State
from profd.trace import check
from tests.support.sources import device, manifest, op, steps, target

HOST = [op("aten::mm", 10, 20), op("cudaLaunchKernel", 12, 14, "cuda_runtime", correlation=1)]


def result(folder, lines, events=HOST, **reported):
    stored = replace(target(folder, [*steps(0, 100), *lines], events, steps=1), **reported)
    [found] = check(manifest(folder, stored)).targets
    state, reason = _final_state(stored, found, Options())
    return state, reason, _notes(stored, found, reason)


@pytest.mark.parametrize("events", [HOST, HOST[:1]], ids=["launches", "no launches"])
def test_a_target_without_the_kernels_that_were_requested_is_partial(tmp_path, events):
    state, reason, notes = result(tmp_path, [device()], events)
    assert (state, reason.code, notes) == (State.PARTIAL, reasons.NO_KERNELS, ())
    for cause in ("launched none", "Nsight", "permission", "library", "torn down", "CPU only"):
        assert cause in reason.text


def test_rocm_is_not_told_about_cupti(tmp_path):
    _, reason, _ = result(tmp_path, [device("rocm")])
    assert "uses ROCm" in reason.text and "CUPTI" not in reason.text


@pytest.mark.parametrize("category", ["kernel", "gpu_memcpy", "gpu_memset"])
@pytest.mark.parametrize("call", ["cudaLaunchKernel", "cudaMemcpyAsync"])
def test_a_device_event_makes_it_complete_unless_kernels_are_missing(tmp_path, category, call):
    events = [HOST[0], op(call, 12, 14, "cuda_runtime", correlation=1)]
    events.append(op("work", 30, 40, category, pid=0, tid=7, correlation=1))
    missing = call == "cudaLaunchKernel" and category != "kernel"
    assert result(tmp_path, [device()], events)[0] is (State.PARTIAL if missing else State.COMPLETE)


@pytest.mark.parametrize("lines", [[], [device(requested=False)]], ids=["no device", "cpu only"])
def test_kernels_that_nobody_expected_are_not_missing(tmp_path, lines):
    state, _, notes = result(tmp_path, lines, HOST[:1])
    assert (state, notes) == (State.COMPLETE, ())


def test_another_reason_comes_first_and_the_missing_kernels_become_a_note(tmp_path):
    state, reason, [note] = result(
        tmp_path, [device()], reason_code=reasons.TIMEOUT, reason="Late."
    )
    assert (state, reason.code) == (State.PARTIAL, reasons.TIMEOUT)
    assert "no kernels" in note
