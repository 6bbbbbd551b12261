"""A few of the exam's jobs, whose causes stand out even on a busy machine."""

import pytest

from profd.model.summary import Finding
from tests.exam.case import Case
from tests.exam.sitting import flaw, load_cases, mark, run


@pytest.mark.parametrize("name", ["keywords", "remote_control", "ragged"])
def test_a_default_trigger_leads_to_the_remedy(shared_site, name):
    case = load_cases()[name]
    findings = shared_site.client.summary(run(shared_site, name).capture_id).findings
    assert mark(case, findings).right, findings


def test_a_wrong_place_remedy_or_rank_is_a_miss():
    case = Case(build=print, where=("decode",), remedy="workers", rank=1)
    right = {"where": "Images.decode (a.py:1)", "advice": "More workers", "rank": 1}
    for change in ({}, {"where": "main (a.py:9)"}, {"advice": "Compile"}, {"rank": 0}):
        finding = Finding(cause="", headline="", **{**right, **change})
        assert mark(case, [finding]).right == (not change)


def test_the_device_has_thirty_reported_slow_jobs_and_ten_healthy_ones():
    cases = load_cases(on_device=True)
    slow = [case for case in cases.values() if not case.healthy]
    assert len(slow) >= 30
    assert len(cases) - len(slow) >= 10
    assert [case.build for case in slow if "https://" not in case.build.__doc__] == []
    assert not cases.keys() & load_cases().keys()


def test_a_device_job_is_flawed_by_a_weak_fix_or_an_idle_device():
    cases = load_cases(on_device=True)
    assert flaw(cases["shards"], 100, 90, busy=0.5)
    assert not flaw(cases["shards"], 100, 80, busy=0.5)
    assert flaw(cases["ahead"], 100, None, busy=0.85)
    assert not flaw(cases["ahead"], 100, None, busy=0.95)
    assert not flaw(cases["ahead"], 100, None, busy=None)
