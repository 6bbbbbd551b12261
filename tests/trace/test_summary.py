import json
import subprocess
import sys

import pytest

from profd.trace import load, summarize
from tests.trace.sources import kineto, op

JOB = """
import json, sys, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU())
optimizer = torch.optim.AdamW(model.parameters())
with torch.profiler.profile() as profile:
    for _ in range(3):
        with torch.profiler.record_function('say "forward"'):
            loss = model(torch.randn(4, 8)).sum()
        loss.backward()
        optimizer.step()
profile.export_chrome_trace(sys.argv[1])
rows = profile.key_averages()
print(json.dumps({r.key: [r.count, r.cpu_time_total, r.self_cpu_time_total] for r in rows}))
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


def test_operators_agree_with_torchs_key_averages(tmp_path):
    job = subprocess.run(
        [sys.executable, "-c", JOB, tmp_path / "t.json"], capture_output=True, check=True
    )
    expected = json.loads(job.stdout)
    found = {
        o.name: [o.calls, o.total_us, o.self_us] for o in summarize(load(tmp_path / "t.json")).ops
    }
    assert found.keys() == expected.keys()
    for name, figures in expected.items():
        assert found[name] == pytest.approx(figures, abs=0.01), name
