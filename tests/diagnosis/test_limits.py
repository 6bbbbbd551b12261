"""What is said of limits, from made-up readings."""

import signal

import msgspec
import pytest

from profd._diagnosis.memory.explanation import Seen, explain_memory
from profd._diagnosis.memory.resource_leaks import shortages
from profd.client import diagnose_death
from profd.daemon._resources.following import Resources
from profd.daemon._resources.readers import Item, Reading
from profd.model import Death, Postmortem, Process
from profd.model._memory import Usage
from profd.model._memory_report import Holder, MemoryCurve, MemoryReport

MB, GB = 1 << 20, 1 << 30
AGES = tuple(range(60, 0, -1))
NO_THREAD = "RuntimeError: can't start new thread"


def usage(resource, first, last, limit, **fields):
    used = tuple(first + (last - first) * at // 59 for at in range(60))
    return Usage(resource=resource, pid=7, age_s=AGES, used=used, limit=limit, **fields)


def explained(*usages, mb_per_s=0, holders=()):
    """Of a job that takes 10 steps a second, and has room for 1 GB more."""
    sizes = tuple(GB + at * mb_per_s * MB for at in range(60))
    steps, zeros = tuple(range(10, 610, 10)), (0,) * 60
    curve = MemoryCurve(age_s=AGES, step=steps, own_bytes=sizes, shared_bytes=zeros)
    report = MemoryReport(room_bytes=GB, curve=curve, seconds=3, steps=30, holders=holders)
    seen = Seen(Process(pid=7), report, resources=usages, shortages=shortages(usages, curve))
    return explain_memory(seen, [])[0]


def finding(*usages, **end):
    death = Death(pid=7, cause="exception", resources=usages, **end)
    return diagnose_death(Postmortem(id="a", processes=(death,))).finding


@pytest.mark.parametrize(
    ("limit", "first", "seconds"), [(1000, "descriptors", 39), (9000, "memory", 102)]
)
def test_the_limit_that_comes_first_gives_the_time(limit, first, seconds):
    found = explained(usage("descriptors", 10, 600, limit), mb_per_s=10)
    assert (found.first_limit, found.seconds_to_limit) == (first, pytest.approx(seconds, abs=1))
    assert "keeps gaining file descriptors, 1 a step" in found.finding


def test_a_process_that_rests_at_a_limit_gets_a_note():
    found = explained(usage("descriptors", 499, 499, 500, limit_name="ulimit -n"))
    assert found.notes == ("It is near its limit on file descriptors, at 499 of 500 (ulimit -n).",)


def test_a_dev_shm_that_another_process_fills_is_no_leak_of_this_one():
    others, own = (usage("shared_memory", 0, 600 * MB, GB, own_share=share) for share in (0, 1))
    assert explained(others).leaks == () and "may be another's" in explained(others).finding
    assert [leak.kind for leak in explained(own).leaks] == ["shared_memory"]
    assert explained(usage("shared_memory", 0, 600 * MB, 99 * GB)).first_limit == ""


@pytest.mark.parametrize(("capacity", "fits"), [(1000, True), (9000, False)])
def test_a_cache_that_is_filling_is_growth_only_if_its_bound_does_not_fit(capacity, fits):
    sizes = {"length": 600, "capacity": capacity, "items_per_s": 10, "bytes_per_s": 10 * MB}
    cache = Holder(kind="growing", name="lookup", is_bounded=True, items="tensors", **sizes)
    found = explained(mb_per_s=10, holders=(cache,))
    assert (found.seconds_to_limit is None) == ("grows" not in found.finding) == fits
    assert ("600 of 1,000 items, and takes 400 MB more" in found.finding) == fits
    assert ("more than there is room for" in found.finding) != fits


def test_a_bus_error_is_put_down_to_dev_shm_only_if_that_was_full():
    full, empty = (usage("shared_memory", 0, last * MB, 64 * MB) for last in (62, 1))
    assert "It ran out of shared memory" in finding(full, signal=signal.SIGBUS)
    assert "It may have run out of shared memory" in finding(empty, signal=signal.SIGBUS)
    roomy = finding(usage("shared_memory", 0, MB, 20_000 * MB), signal=signal.SIGBUS)
    assert "mapped file that has been truncated" in roomy and "shared memory" not in roomy


def test_of_threads_and_children_the_one_that_grew_has_used_up_their_limit():
    text = finding(usage("threads", 90, 90, 91), usage("children", 0, 80, 81), exception=NO_THREAD)
    assert "ran out of child processes" in text and "80 of 81" in text


@pytest.mark.parametrize(
    ("last", "end"),
    [
        (600, {"exception": "KeyError: 3"}),
        (990, {"signal": signal.SIGTERM}),
        (990, {"exception": "MemoryError"}),
        (600, {"exception": "OSError: [Errno 23] Too many open files in system"}),
    ],
)
def test_a_death_of_another_cause_names_no_limit(last, end):
    assert "descriptors" not in finding(usage("descriptors", 10, last, 1000), **end)


def test_a_leak_that_comes_once_in_ten_minutes_outlasts_the_thinning_of_its_curve():
    resources = Resources(7)
    for at in range(12_000):
        resources.tracks["children"].add(Reading(at // 1200 * 4, 100, ""), at / 2)
    [found] = resources.at_death(6000)
    assert len(found.used) <= 120 and set(found.used) == set(range(0, 40, 4))
    [shortage] = shortages([found], MemoryCurve())
    assert shortage.per_s == pytest.approx(4 / 600, rel=0.2)


def test_what_the_new_ones_are_is_masked_and_can_be_stored():
    track = (resources := Resources(7)).tracks["children"]
    track.add(Reading(9, 100, ""), 1.0)
    track.note([Item("upload", "commands such as `upload \udcff --password=hunter2hunter2`", 9)])
    stored = msgspec.json.encode(resources.at_death(2.0))
    assert b"upload" in stored and b"hunter2" not in stored
