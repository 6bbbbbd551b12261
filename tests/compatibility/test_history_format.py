"""Stored histories stay readable. tests/data/README.md describes the job."""

import shutil
from math import inf

import pytest

from profd.daemon._store import run_file
from tests.support.histories import changes_in
from tests.support.site import ROOT

STORE = ROOT / "tests/data/history_store"
QUIET, BUSY = "run-2531465c", "run-df2e441c"
AUDIT = "audit (/srv/job/train.py:15)"


def test_it_opens_whole(site):
    shutil.copytree(STORE, site.settings.store)
    [run] = site.json("history", QUIET)["runs"]
    [change] = run["changes"]
    assert (change["where"], change["cause"], change["kind"]) == (AUDIT, "blocking-call", "slower")
    assert sum(each["steps"] for each in run["buckets"]) == run["steps"] - 1
    assert site.json("steps", QUIET)["steps"][-1]["step"] == run["steps"] - 1
    assert site.json("goodput", QUIET)["processes"][0]["wall_s"] > 50
    periods = f"{QUIET}@..{change['at'] - 2}", f"{QUIET}@{change['at'] + 2}.."
    assert site.json("diff", *periods)["lines"][0]["change_ms"] == pytest.approx(12, abs=2)


@pytest.mark.parametrize("run_id", [QUIET, BUSY])
def test_the_change_is_found_in_the_recorded_buckets(run_id):
    with run_file.opened(STORE / f"history/{run_id}.sqlite") as file:
        assert [change.where for change in changes_in(file.buckets(0, inf, True))] == [AUDIT]
