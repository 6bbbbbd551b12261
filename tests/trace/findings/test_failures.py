"""An error in a part of the analysis costs only that part, and is named."""

import msgspec
import pytest
from click.testing import CliRunner

from profd.cli._main import profctl
from profd.trace import _check, _summary, check, diff, load, summarize
from profd.trace._findings import answer, caveats, engine, failures
from profd.trace._findings.rule import Rule, Tier
from tests.support.gpu_scenes import gpu
from tests.support.sampled_scenes import job
from tests.support.site import ROOT


@pytest.fixture(autouse=True)
def as_for_a_user(strict_analysis, monkeypatch):
    monkeypatch.setattr(failures, "CAUGHT", (Exception,))


def broken(*_):
    raise IndexError("planted")


def add_broken_rule(monkeypatch):
    rules = (Rule(broken, "nothing", Tier.MECHANISM, ()), *engine.all_rules())
    monkeypatch.setattr(engine, "all_rules", lambda: rules)


def slow(folder):
    return job(lambda j, _: j.call("tokenize", 12_000).learn()).answer(folder)


def test_the_other_rules_findings_are_kept_with_a_note(tmp_path, monkeypatch):
    [expected] = slow(tmp_path).findings
    add_broken_rule(monkeypatch)
    checked = check(tmp_path)
    [target], [found] = checked.targets, checked.summary.findings
    assert (found.cause, found.saves_ms) == (expected.cause, expected.saves_ms)
    assert "Part of the analysis failed" in found.evidence[-1] and not target.problem
    assert "the check 'broken' (IndexError: planted, at test_failures.py" in target.warnings[0]
    assert "in B, profd failed" in diff(load(tmp_path), load(tmp_path)).warnings[-1]


def test_a_job_is_not_called_healthy_by_checks_that_failed(tmp_path, monkeypatch):
    assert job(lambda j, _: j.learn()).answer(tmp_path).verdict.kind == "compute-bound"
    add_broken_rule(monkeypatch)
    summary = summarize(load(tmp_path))
    assert (summary.verdict.kind, summary.checked) == ("unclear", ()) and summary.lines


@pytest.mark.parametrize(
    ("module", "name", "keeps_findings"),
    [
        (answer, "Account", False),
        (caveats, "warnings", True),
        (_summary, "Shapes", True),
        (_summary, "peak_memory", True),
        (_summary, "_rank_summary", True),
        (_summary, "_ops", True),
        (_summary, "collectives", True),
        (_summary, "_hotspots", True),
        (_summary, "read_calls", False),
        (_check, "step_details", True),
        (_check, "unseen_devices", True),
        (_check, "_open_operators", True),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_trace_outlives_any_part(tmp_path, monkeypatch, module, name, keeps_findings):
    slow(tmp_path)
    monkeypatch.setattr(module, name, broken)
    checked = check(tmp_path)
    [target] = checked.targets
    assert (target.steps, target.problem) == (10, "") and "planted" in target.warnings[0]
    assert bool(checked.summary.findings) == keeps_findings
    screen = CliRunner().invoke(profctl, ["summary", str(tmp_path)], catch_exceptions=False).output
    assert "Verdict" in screen and "has no steps" not in screen


def test_a_value_that_cannot_be_stored_does_not_fail_the_capture(tmp_path, monkeypatch):
    slow(tmp_path)
    monkeypatch.setattr(_summary, "_hotspots", lambda ranks: (object(),))
    assert b"failed to work out the summary" in msgspec.json.encode(check(tmp_path))


def test_a_devices_figures_outlive_its_rules(tmp_path, monkeypatch):
    add_broken_rule(monkeypatch)
    summary = gpu(lambda scene, _: scene.launch(length=5000)).summarize_as_file(tmp_path)
    assert summary.verdict.kind == "unclear" and summary.ranks[0].device and summary.ops
    assert "planted" in summary.warnings[-1]


def test_the_devices_other_findings_are_kept(monkeypatch):
    add_broken_rule(monkeypatch)
    summary = summarize(load(ROOT / "tests/data/h100/launch_bound"))
    assert [each.cause for each in summary.findings] == ["launch-bound"]
    assert "planted" in summary.warnings[-1]
