"""The page of a run's history."""

import os
import socket
from math import nan

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from profd.model import Bucket, Gauge, PaceChange, Run
from profd.model._history import Gap, LineShift
from profd.plugins.builtin._html.history import write_history
from tests.support.report import HOSTILE, PHONE

SECRET = "hunter2hunter2"
CODE = f"""def train(batch):
    password = "{SECRET}"
    upload(batch)
"""
START = 1_772_334_000  # 2026-03-01 03:00 UTC


def run(paces, start=START, gauges=(), input_s=0.0, core_wait_s=None, **fields):
    """It has a bucket of a minute for each mean step in `paces`, and none for a None."""
    buckets, step = [], 0
    for minute, ms in enumerate(paces):
        steps = round(60_000 / (ms or 100))
        if ms:
            waits = {"input_s": input_s, "core_wait_s": core_wait_s, "gauges": gauges}
            buckets.append(
                Bucket(start=start + 60 * minute, seconds=60, step=step, steps=steps, **waits)
            )
        step += steps
    plain = Run(id=f"run-{start}-{fields.get('rank')}", pid=7, host=socket.gethostname())
    return replace(plain, started=start, first_step_at=start, buckets=tuple(buckets), **fields)


def change(minute, before, after, where="", **fields):
    line = LineShift(where=where, state="sleep or I/O", before_ms=before - 90, after_ms=after - 90)
    return PaceChange(
        at=START + 60 * minute,
        until=START + 60 * minute + 60,
        step=600 * minute,
        kind="slower" if after > before else "recovery",
        before_ms=before,
        after_ms=after,
        where=where,
        lines=(line,),
        **fields,
    )


@pytest.fixture
def show(open_page, tmp_path):
    def show(*runs, device=()):
        write_history(runs, tmp_path / "page.html")
        page = open_page(tmp_path / "page.html", {"timezone_id": "UTC", **dict(device)})
        assert not any(word in page.inner_text("body") for word in ("NaN", "undefined", "null"))
        return page

    return show


@pytest.fixture
def where(tmp_path):
    (file := tmp_path / "train.py").write_text(CODE)
    os.utime(file, (START + 60, START + 60))
    return f"train ({file}:3)"


def extent(page, selector):
    """From where to where in the width of the pace's chart a node lies, from 0 to 1."""
    chart = page.locator("#pace .chart")
    box, whole = chart.locator(selector).bounding_box(), chart.bounding_box()
    left = (box["x"] - whole["x"]) / whole["width"]
    return pytest.approx((left, left + box["width"] / whole["width"]), abs=0.015)


def test_a_marker_leads_to_its_change_and_its_lines(show, where):
    slower = change(10, 100, 160, where, cause="blocking-call", finding="It waits.", advice="Look.")
    changes = (slower, change(15, 160, 100, where, finding="It waits less."))
    small = {"viewport": {"width": 1200, "height": 500}}
    page = show(run([100] * 10 + [160] * 5 + [100] * 5, changes=changes), device=small)
    expect(page.locator("h1")).to_have_text("It waits less.")
    assert extent(page, ".marker.worse") == (0.49, 0.51)
    section = page.locator("#change-1")
    expect(section).not_to_be_in_viewport()
    page.click(".marker.worse")
    expect(section).to_be_in_viewport()
    expect(section.locator("> .tags")).to_have_text("Change 1slowerblocking-call")
    facts = ["Mar 1, 03:10:00 UTC, step 6,000", "100.0 ms → 160.0 ms a step (+60%)"]
    expect(section.locator("li")).to_have_text(facts)
    expect(section.locator("dd")).to_have_text("Look.")
    expect(section.locator(".bars")).to_have_text("Before10.0 msAfter70.0 ms")
    expect(section.locator(".marked")).to_contain_text("upload(batch)")
    expect(section).to_contain_text("The file has changed since")
    page.press(".marker.better", "Enter")
    expect(page.locator("#change-2")).to_be_focused()


def test_an_evaluation_leaves_the_axis_alone_but_a_brief_lasting_pace_does_not(show):
    paces = [100] * 10 + [30_000] + [100] * 10 + [480, 600]
    page = show(run(paces, changes=(change(21, 100, 490),)))
    expect(page.locator("#pace .rule").last).to_have_text("600 ms")
    expect(page.locator(".above")).to_have_count(1)
    expect(page.locator("#pace .hint")).to_contain_text("up to 30 s")
    page.click("#whole-scale")
    expect(page.locator("#pace .rule").last).to_have_text("30 s")
    expect(page.locator(".above")).to_have_count(0)


def test_gaps_and_the_time_between_attempts_are_drawn_once_for_all_ranks(show):
    gap = Gap(start=START + 120, end=START + 240, reason="No daemon ran.")
    first = [run([100, 100, None, None, 100], rank=n, attempt=1, gaps=(gap,)) for n in (0, 1)]
    second = [run([100 + 20 * n] * 2, START + 480, rank=n, attempt=2, lost_s=180) for n in (0, 1)]
    page = show(*first, *second)
    expect(page.locator("h1")).to_have_text("No lasting change of pace was found.")
    expect(page.locator("#subject")).to_contain_text("2 ranks · 2 attempts")
    assert extent(page, ".gap") == (0.2, 0.4) and extent(page, ".lost") == (0.5, 0.8)
    expect(page.locator("#pace polyline")).to_have_count(6)
    expect(page.locator("#spans li")).to_have_text(
        [
            "2 min from Mar 1, 03:02:00: No daemon ran.",
            "3 min from Mar 1, 03:05:00: Lost before attempt 2.",
        ]
    )
    page.press("#pace .chart", "End")
    reading = "Mar 1, 03:10:00 · steps 500 to 999 · 100 ms to 120 ms, most in rank 1 (pid 7)"
    expect(page.locator("#pace .reading")).to_have_text(reading)
    expect(page.locator("#gauges")).to_be_hidden()


def test_only_what_was_measured_gets_a_chart(show):
    gauges = (Gauge(name="memory_bytes", value=3 << 30), Gauge(name="device_idle_ratio", value=nan))
    page = show(run([100, 100], gauges=gauges, input_s=15, core_wait_s=0))
    titles = ["Resident memory", "Waiting for input", "Waiting for a core"]
    expect(page.locator("#gauges h2")).to_have_text(titles)
    peaks = ["At most 3 GB", "At most 25%", "At most 0.0%"]
    expect(page.locator("#gauges .reading")).to_have_text(peaks)
    expect(show(run([])).locator("section:visible")).to_have_text(["No steps have been recorded."])


def test_the_ranks_of_a_job_share_a_change_and_a_phone_can_show_it(show, where):
    def rank(number):
        finding = "It uploads." if number == 37 else "It waits for rank 37."
        changes = [change(50, 100, 160, where, finding=finding, rank=37)]
        if number == 5:
            changes.insert(0, change(49, 100, 120, f"load (/{'long' * 40}/data.py:1)"))
        host = "elsewhere" if number == 37 else socket.gethostname()
        return run([100] * 50 + [160] * 50, rank=number, host=host, changes=tuple(changes))

    page = show(*map(rank, range(64)), device=PHONE)
    expect(page.locator("h1")).to_have_text("It uploads.")
    expect(page.locator(".marker")).to_have_count(2)
    section = page.locator("#change-2")
    expect(section).to_contain_text("shown for rank 37 (pid 7) · seen in 64 of 64 ranks")
    expect(section).to_contain_text("it ran on another host, elsewhere")
    expect(section.locator(".source")).to_have_count(0)
    page.locator(".marker").first.tap()
    expect(page.locator("#change-1")).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_text_stays_text_and_secrets_are_masked(show, where):
    command = f"python train.py --api-key {SECRET} \udcff"
    changes = (
        change(1, 100, 160, where, advice=command),
        change(2, 160, 200, HOSTILE, finding=HOSTILE, advice=HOSTILE, cause=HOSTILE),
    )
    gaps = (Gap(start=START, end=START + 1, reason=HOSTILE),)
    texts = {"job": HOSTILE, "note": HOSTILE, "command": command}
    page = show(run([100, 160, 200], changes=changes, gaps=gaps, **texts))
    for selector in ("h1", ".notice", "#change-2 h3", "#change-2 dd"):
        assert page.text_content(selector) == HOSTILE
    expect(page.locator("img")).to_have_count(0)
    assert "password = " in page.inner_text("body") and "--api-key" in page.inner_text("#command")
    assert SECRET not in page.content()
