"""The report of a real job, captured in several ways and then killed."""

import re

import pytest
from playwright.sync_api import expect

from profd.client import Options, sample
from profd.model import State
from profd.trace import TraceError, load
from tests.support.site import eventually


@pytest.fixture(scope="module")
def job(shared_site):
    return shared_site.job("reported.train")


@pytest.fixture
def folder_of(shared_site):
    return lambda capture: shared_site.settings.store / capture.id


def test_findings_lead_to_their_source_and_moment(open_report, shared_site, job, folder_of):
    capture = shared_site.capture(job, active_iters=40, shapes=True, memory=True)
    page = open_report(folder_of(capture))
    expect(page.locator("#subject")).to_contain_text(f"{capture.targets[0].events:,} events")
    expect(page.locator("#subject")).to_contain_text(re.compile(r"20\d\d.* \d\d:\d\d:\d\d"))
    expect(page.locator("#command")).to_contain_text("reported.py train")
    findings = shared_site.client.summary(capture.id).findings
    assert page.locator("#findings :is(h1, h2)").all_text_contents() == [
        f.headline for f in findings
    ]
    assert "`" not in page.inner_text("#findings")

    card = page.locator(".answer", has=page.locator(".where", has_text="write_log"))
    expect(card.locator(".marked")).to_contain_text("# the planted line")
    card.get_by_role("button", name="Show it on the timeline").click()
    expect(page.locator("#details h3")).to_have_text("write_log (reported.py)")
    expect(page.locator("canvas")).to_be_in_viewport()

    page.locator("tr", has_text="aten::addmm").click()
    details = page.locator("#details")
    expect(details).to_contain_text("float 700, float 256×700, float 700×700")
    expect(details).to_contain_text(re.compile(r"LineNet\.forward \(.*reported\.py:20\)"))
    expect(page.locator("#line-bars")).to_contain_text("write_log (reported.py:11)")
    expect(page.locator("#flame-chart")).to_contain_text("write_log (reported.py)")
    expect(page.locator("#goodput-bars")).to_contain_text("training")
    page.locator("#memory .chart").last.press("Home")
    expect(page.locator("#memory .reading").last).to_contain_text(re.compile(r"s · cpu: \d"))
    assert "planted" not in open_report(folder_of(capture), source=False).inner_text("main")


def test_a_layers_row_leads_to_its_span(open_report, shared_site, job, folder_of):
    capture = shared_site.capture(job, active_iters=3, modules=True)
    layers = shared_site.client.summary(capture.id).layers
    page = open_report(folder_of(capture))
    page.get_by_role("tab", name="Layers").click()
    names = [text.strip() for text in page.locator("#table td:first-child").all_text_contents()]
    assert names == [each.name for each in layers] and len(names) > 1
    page.locator("#table tbody tr").nth(1).click()
    expect(page.locator("#details h3")).to_have_text(layers[1].span)


def test_no_bar_crosses_time_that_was_not_recorded(open_report, shared_site, job, folder_of):
    capture = shared_site.capture(job, active_iters=3, repeat=3, wait=20, stacks=True)
    longest_step = max(step.duration for step in shared_site.trace(capture).steps) / 1e6
    page = open_report(folder_of(capture))
    page.fill("#find", "write_log")
    for _ in range(int(page.text_content("#matches").split()[0])):
        page.click("#next")
        length, unit = page.text_content("#details b").split()
        assert unit == "µs" or (unit == "ms" and float(length) < longest_step)


def test_a_sampled_job_is_drawn_without_the_agents_thread(open_report, shared_site, job, folder_of):
    capture = sample(shared_site.client, job.pid, Options(duration_s=0.5))
    lanes = open_report(folder_of(capture)).locator(".lane")
    expect(lanes).to_have_text(["MainThread"])


def test_a_death_is_in_the_report_of_its_id_and_of_the_open_window(
    open_report, shared_site, job, monkeypatch
):
    window = shared_site.trigger(job, until_stopped=True)
    shared_site.reach(window, State.RECORDING, steps=3)
    job.process.kill()
    [postmortem] = eventually(
        lambda: [p for p in shared_site.client.postmortems() if p.processes[0].capture_id]
    )
    shared_site.result(window, State.PARTIAL)
    for name in ("PROFD_DIR", "PROFD_STORE", "PROFD_CONFIG"):
        monkeypatch.setenv(name, shared_site.env[name])
    for source in (postmortem.id, window.id[:6], "last"):
        page = open_report(source)
        expect(page.locator("#postmortem h1")).to_contain_text("was killed by SIGKILL")
    with pytest.raises(TraceError, match=r"no file or folder.*profctl captures"):
        load("ffffffff")
