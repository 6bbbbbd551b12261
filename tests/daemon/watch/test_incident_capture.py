"""Incidents come with the trace of their step."""

import pytest
from msgspec.structs import replace

from profd.client import Rule
from profd.daemon._store import store as store_module
from profd.daemon._store.store import Store
from profd.model import Capture, State
from tests.support.site import eventually


def slow_incidents(site, count):
    def enough():
        found = [each for each in site.client.incidents() if each.duration_ms > 550]
        return found if len(found) >= count else None

    return eventually(enough)


def watch(site, jobs):
    eventually(lambda: len([p for p in site.client.processes() if p.step > 20]) == len(jobs))
    site.client.add_rule(Rule(slow_s=0.5))
    site.client.processes()  # the agents answer in order, so they have the rule now


def test_a_slow_step_is_stored_with_a_normal_one_on_every_rank_the_first_time(site):
    jobs = site.ranks("ring.light", env={"PROFD_RECORDER": "always", "PROFD_JOB": "j"})
    watch(site, jobs)
    asked = site.capture(jobs[0], last_steps=1)
    jobs[1].ask("slow 0.6")
    first, second = slow_incidents(site, 2)
    assert first.capture_id == second.capture_id != ""
    capture = site.result(Capture(id=first.capture_id))
    assert [(t.rank, t.first_step, t.last_step, t.operator_steps) for t in capture.targets] == [
        (rank, first.step - 1, first.step, 2) for rank in (0, 1)
    ]
    summary = site.client.summary(capture.id)
    assert [[step.duration_ms > 550 for step in rank.steps] for rank in summary.ranks] == [
        [False, True]
    ] * 2
    assert summary.verdict.rank == 1 and "checkpoint" in summary.verdict.where
    assert capture.id in site.profctl("incidents").stdout
    assert site.client.capture("last").id == asked.id


@pytest.mark.parametrize("mode", ["auto", "always"])
def test_a_slow_step_is_explained_by_its_samples_whatever_the_normal_one_shows(site, mode):
    """Few steps of this job have operators. One that has them shows a finding of its own."""
    job = site.job("ring.dense", env={"PROFD_RECORDER": mode})
    watch(site, [job])
    job.ask("slow 0.6")
    job.ask("step")
    job.finish()  # the daemon needs nothing more from it
    [incident] = slow_incidents(site, 1)
    capture = site.result(Capture(id=incident.capture_id))
    assert "checkpoint" in site.client.summary(capture.id).verdict.where
    assert incident.where == site.client.summary(capture.id).verdict.where


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path / "store", 1_000_000)

    def add(caller, size, state=State.COMPLETE):
        capture = Capture(id=made.create(), state=state, created=len(made.captures()) + add.time)
        add.time += 100
        made.save(replace(capture, caller=caller))
        made.write(capture.id, "content", [bytes(size)])
        made.unlock(capture.id)
        return capture.id

    add.time, made.add_capture = 1, add
    return made


def test_incidents_captures_go_before_any_that_a_user_asked_for(store):
    asked = [store.add_capture("local", 320_000) for _ in range(3)]
    unfinished = store.add_capture("incident", 500_000, State.STORING)
    assert store.evict() == []
    store.remove(unfinished)
    automatic = store.add_capture("incident", 90_000)
    assert store.evict() == [automatic]
    assert [capture.id for capture in store.captures()] == asked


def test_they_have_a_cap_in_number_and_in_size(store, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_INCIDENT_CAPTURES", 3)
    small = [store.add_capture("incident", 100) for _ in range(5)]
    assert sorted(store.evict()) == sorted(small[:2])
    large = store.add_capture("incident", 200_000)
    assert sorted(store.evict()) == sorted(small[2:])
    assert [capture.id for capture in store.captures()] == [large]
