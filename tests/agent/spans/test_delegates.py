from collections import Counter

import psutil
import pytest

from profd import agent
from tests.support.perfetto import assert_loads_cleanly
from tests.support.site import eventually, inside, named, spans_of


def test_reported_events_sit_under_their_host_call_and_can_be_converted_again(site):
    job, trace = site.job("delegates.npu"), site.root / "trace.json"
    flags = ("--pa", 3, "-o", trace, "--converter")
    wrong = site.profctl("trigger", "--pid", job.pid, *flags, "npu=linear:scale=2e-3")
    assert "Warning" in wrong.stderr and "1000" in wrong.stderr.replace(",", "")

    right = site.profctl("export", "last", "-o", trace, "--converter", "npu=cycles:hz=5e8")
    [only_line] = right.stderr.splitlines()
    assert only_line.startswith('"last" is capture')
    spans = spans_of(trace)
    hosts, convs, gemms = (named(spans, name) for name in ("offload", "conv", "gemm"))
    assert len(hosts) == 3
    for host, conv, gemm in zip(hosts, convs, gemms, strict=True):
        assert (conv["dur"], gemm["dur"]) == (1000, 2000)
        assert gemm["ts"] - conv["ts"] == pytest.approx(1200, abs=0.01)
        assert inside(conv, host) and inside(gemm, host) and conv["tid"] != host["tid"]
    assert_loads_cleanly(trace)
    job.finish()


@pytest.mark.parametrize(
    "arguments", [(1, 0, 1), ("", 0, 1), ("a", "0", 1), ("a", 0, float("nan")), ("a", 0, 1, None)]
)
def test_a_bad_event_raises_with_no_capture_on(arguments):
    with pytest.raises((TypeError, ValueError)):
        agent.delegate_event(*arguments)


@pytest.mark.long
def test_a_live_executorch_program_is_captured_and_computes_the_same(site):
    program = site.root / "model.pte"
    assert site.job("delegates.export", program, ready=False).process.wait() == 0
    job = site.job("delegates.executorch", program)
    for options in ({"active_iters": 5}, {"active_iters": 2, "wait": 3, "repeat": 3}):
        capture = site.capture(job, **options)
        [target], trace = capture.targets, site.export(capture)
        assert (target.step_source, target.notes) == ("executorch", ())
        spans = spans_of(trace)
        steps = [span for span in spans if span["name"].startswith("ProfilerStep#")]
        assert len(steps) == target.steps == options["active_iters"] * options.get("repeat", 1)
        for step in steps:
            held = Counter(span["name"] for span in spans if inside(span, step))
            assert held["Method::execute"] == 1
            assert sum(n for name, n in held.items() if name.startswith("Fully Connected")) == 2
        assert_loads_cleanly(trace)

    before, goal = psutil.Process(job.pid).memory_info().rss, job.ask("step") + 20_000
    eventually(lambda: job.ask("step") > goal)
    assert psutil.Process(job.pid).memory_info().rss - before < 5 << 20  # undrained: 20 MB
    job.process.stdin.close()
    runs, outputs = job.expect("done")
    reference = site.job("delegates.executorch", program, str(runs), agent=False, ready=False)
    assert reference.expect("done") == [runs, outputs]
    assert job.process.wait() == reference.process.wait() == 0
    assert job.stderr.count("\n") == reference.stderr.count("\n")
