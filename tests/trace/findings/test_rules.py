"""Each rule on a small stored capture and on a near miss. `examples/` has the jobs."""

import pytest

from profd.model import Options
from profd.trace import load, summarize
from profd.trace._findings import engine
from tests.support.sources import manifest, target
from tests.trace.findings.examples import EXAMPLES, device, host, model  # noqa: F401

each_example = pytest.mark.parametrize(
    ("name", "on_device"),
    [(name, on_device) for name, each in EXAMPLES.items() for on_device in each.devices],
    ids=lambda each: each if isinstance(each, str) else ("cpu", "device")[each],
)


def stored(folder, name, miss, on_device):
    ranks = EXAMPLES[name].build(miss, on_device)
    numbered = enumerate(ranks) if isinstance(ranks, list) else [(None, ranks)]
    targets = [
        target(folder, *made.recorded(), pid=700 + (rank or 0), rank=rank)
        for rank, made in numbered
    ]
    return load(manifest(folder, *targets, options=Options()))


def test_every_rule_has_an_example():
    assert sorted(rule.check.__name__ for rule in engine.all_rules()) == sorted(EXAMPLES)


@each_example
def test_a_rule_puts_its_cause_first_with_a_line_of_the_jobs(
    tmp_path, monkeypatch, name, on_device
):
    expected, trace = EXAMPLES[name], stored(tmp_path, name, False, on_device)
    summary = summarize(trace)
    first = summary.verdict
    assert [each.cause for each in summary.findings[:1]] == [*filter(None, [expected.cause])], first
    where = first.where and first.where.partition(" (/job/train.py:")[0]
    assert where == expected.where, first
    assert expected.words in f"{first.headline} {first.advice}"

    others = tuple(rule for rule in engine.all_rules() if rule.check.__name__ != name)
    monkeypatch.setattr(engine, "all_rules", lambda: others)
    assert summarize(trace).verdict != first


@each_example
def test_a_rule_leaves_a_near_miss_alone(tmp_path, name, on_device):
    expected, summary = EXAMPLES[name], summarize(stored(tmp_path, name, True, on_device))
    assert expected.cause not in [each.cause for each in summary.findings], summary.findings
    assert expected.cause or expected.words not in summary.verdict.headline
