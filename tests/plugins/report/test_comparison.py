"""The page that compares two runs."""

import errno
import os
from math import inf, nan
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from profd.model import Invalid
from profd.model.diff import FindingChange, LineChange, MemoryChange
from profd.model.summary import Finding
from profd.plugins.builtin._html.comparison import Comparison, write_comparison
from profd.plugins.builtin._saving import check_destination
from tests.support.report import HOSTILE, PHONE
from tests.support.scenes import repeat
from tests.support.sources import capture, steps

SECRET = "hunter2hunter2"
CODE = f"""def train(batch):
    password = "{SECRET}"
    loss = model(batch)
    print(loss.item())
"""
PLAIN = Comparison(
    title="a and b",
    sentences=["B is faster: 20.0 ms → 10.0 ms (-50%).", "It no longer calls `item`."],
    names=("python a.py", "python b.py"),
    steps=([(n, 19.0 + n % 2 * 2) for n in range(10)], [(n, 10.0) for n in range(10)]),
)


def line(where, a_ms, b_ms):
    return LineChange(where=where, a_ms=a_ms, b_ms=b_ms, change_ms=b_ms - a_ms, noise_ms=0.5)


@pytest.fixture
def show(open_page, tmp_path):
    def show(device=(), **fields):
        write_comparison(replace(PLAIN, **fields), tmp_path / "page.html")
        page = open_page(tmp_path / "page.html", device)
        assert not any(word in page.inner_text("body") for word in ("NaN", "undefined", "null"))
        return page

    return show


@pytest.fixture
def everything(tmp_path):
    (file := tmp_path / "train.py").write_text(CODE)
    found = Finding(cause="sync", headline="It waits.", where=f"train ({file}:4)", saves_ms=8)
    return {
        "losses": ([(n, 2 - n / 10) for n in range(10)], [(n, 2 - n / 4) for n in range(10)]),
        "lines": [line(f"train ({file}:4)", 12, 0), line(f"train ({file}:3)", 3, 6)],
        "findings": [
            FindingChange(status="gone", a=replace(found, advice="Log less often.")),
            FindingChange(status="new", b=replace(found, rank=0, advice="Use `workers`.")),
            FindingChange(status="remains", a=found, b=replace(found, saves_ms=2)),
        ],
        "memory": [
            MemoryChange(name="resident", a_bytes=1 << 30, b_bytes=2 << 30, significance="change"),
            MemoryChange(name="peak on cpu", a_bytes=None, b_bytes=4096, significance="unknown"),
        ],
    }


def level(node):
    """How far up its chart the middle of a node is, from 0 to 1."""
    box, chart = node.bounding_box(), node.locator("xpath=..").bounding_box()
    return pytest.approx(
        1 - (box["y"] + box["height"] / 2 - chart["y"]) / chart["height"], abs=0.01
    )


def test_the_page_shows_the_answer_the_steps_and_what_changed(show, everything):
    page = show(**everything, started=(1.0, None))
    expect(page.locator("h1")).to_have_text(PLAIN.sentences[0])
    expect(page.locator("#comparison li code")).to_have_text("item")
    expect(page.locator("#comparison dd")).to_have_text(list(PLAIN.names))

    chart = page.locator("#both-steps")
    keys = ["A 10 steps, mean 20.0 ms", "B 10 steps, mean 10.0 ms"]
    expect(chart.locator(".legend > span")).to_have_text(keys)
    expect(chart.locator(".rule").last).to_have_text("25 ms")
    assert [level(mean) for mean in chart.locator(".mean").all()] == [20 / 25, 10 / 25]
    assert level(chart.locator(".chart .point.side-a").last) == 21 / 25
    expect(chart.locator("polyline.side-a")).not_to_have_css("stroke-dasharray", "none")
    expect(chart.locator("polyline.side-b")).to_have_css("stroke-dasharray", "none")
    expect(page.locator("#whole-scale")).to_be_hidden()
    expect(page.locator("#both-losses .rule").first).to_have_text("-0.5")

    gone, slower = page.locator("#changed-lines .change").all()
    expect(gone.locator(".tags")).to_have_text("-12.0 msfaster in B · noise ±500 µs")
    expect(gone.locator(".marked")).to_contain_text("print(loss.item())")
    expect(gone).to_contain_text("The file has changed since")
    expect(slower).not_to_contain_text("The file has changed since")
    widths = [bar.bounding_box()["width"] for bar in slower.locator(".bar").all()]
    whole = gone.locator(".bar").first.bounding_box()["width"]
    assert widths == pytest.approx([whole / 4, whole / 2], abs=1)

    findings = page.locator("#changed-findings")
    expect(findings.locator(".tags")).to_have_text(
        [
            "Gonesync · 8.00 ms a step",
            "Newsync · rank 0 · 8.00 ms a step",
            "Remainssync · 8.00 ms → 2.00 ms a step",
        ]
    )
    expect(findings.locator("dd:visible")).to_have_text(["Use workers."])
    expect(page.locator("#changed-memory .change")).to_have_text(
        ["+1.0 GBresidentA1.0 GBB2.0 GB", "peak on cpuAnot recordedB4 KB"]
    )


def test_text_stays_text_and_secrets_are_masked(show, everything):
    found = Finding(cause=HOSTILE, headline=HOSTILE, where=HOSTILE, evidence=(HOSTILE,))
    command = f"python train.py --api-key {SECRET} \udcff"
    page = show(
        title=command,
        sentences=[HOSTILE, f"B ran {command}"],
        names=(HOSTILE, command),
        warnings=[HOSTILE, command],
        lines=[line(HOSTILE, 1, 2), *everything["lines"]],
        findings=[FindingChange(status="new", b=found)],
    )
    for selector in ("h1", "#comparison dd", "#changed-lines h3", "#changed-findings h3"):
        assert page.text_content(selector) == HOSTILE
    assert page.text_content(".notice") == f"Warning: {HOSTILE}"
    expect(page.locator("img")).to_have_count(0)
    assert "password = " in page.inner_text("body") and "--api-key" in page.title()
    assert SECRET not in page.content()


def test_a_few_long_steps_among_very_many_leave_the_rest_readable(show, tmp_path):
    a = [(n, 9000.0 if n in (7, 123_456) else 20.0) for n in range(200_000)]
    page = show(steps=(a, [(n, 10.0) for n in range(200_000)]))
    assert (tmp_path / "page.html").stat().st_size < 100_000
    chart = page.locator("#both-steps")
    expect(chart.locator(".rule").last).to_have_text("25 ms")
    expect(chart.locator(".above.side-a")).to_have_count(2)
    expect(chart).to_contain_text("A has 2 steps far longer than the rest, up to 9 s at step 7.")
    expect(chart).to_contain_text("A 200,000 steps, mean 20.1 ms")
    spike = chart.locator(".above").last.bounding_box()
    page.mouse.move(spike["x"] + spike["width"] / 2, spike["y"] + 100)
    expect(chart.locator(".reading")).to_contain_text("at most 9 s (step 123456)")
    page.press("#whole-scale", "Enter")
    expect(chart.locator(".rule").last).to_have_text("10 s")
    expect(chart.locator(".above")).to_have_count(0)
    expect(page.locator("#whole-scale")).to_be_focused()


def test_windows_far_apart_are_laid_over_each_other_and_keep_their_numbers(show):
    page = show(steps=([(100, 5.0), (101, 6.0), (102, 7000.0)], [(9000, 1.0), (9001, 2.0)]))
    chart = page.locator("#both-steps")
    expect(chart).to_contain_text("each begins at the left")
    expect(chart).to_contain_text("mean 2.34 s (above the chart)")
    for key in ("Home", "ArrowRight"):
        chart.locator(".chart").press(key)
    expect(chart.locator(".reading")).to_have_text("A, step 101: 6 ms · B, step 9001: 2 ms")


def test_a_loss_that_diverges_is_said_to(show):
    page = show(losses=([(0, 1.0), (1, 1.0)], [(0, 1.0), (1, 1e308), (2, inf), (3, nan)]))
    losses = page.locator("#both-losses")
    expect(losses).to_contain_text("B is not finite in 2 steps, first at step 2.")
    losses.locator(".chart").press("End")
    expect(losses.locator(".reading")).to_have_text("A, step 1: 1 · B, step 3: not finite")


def test_only_what_there_is_gets_a_section(show):
    expect(show(steps=((), ()), sentences=()).locator("section:visible")).to_have_count(1)
    page = show(steps=([(3, 0.0)], ()), losses=([(3, nan)], ()))
    expect(page.locator("h2:visible")).to_have_text(["Steps", "Loss"])
    expect(page.locator("#both-steps .legend")).to_contain_text("B no steps")


def test_it_works_in_the_dark_on_a_phone_and_by_keyboard(show, everything):
    lines = [line(f"step (/{'long' * 40}/train.py:{n})", 99 - n, 1) for n in range(53)]
    page = show({**PHONE, "color_scheme": "dark"}, **{**everything, "lines": lines})
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    for key in ("Tab", "Enter", "Tab", "End", "ArrowLeft", "Tab", "Home", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    expect(page.locator(".reading")).to_have_text(
        ["A, step 8: 19 ms · B, step 8: 10 ms", "A, step 0: 2 · B, step 0: 2"]
    )
    expect(page.locator("#changed-lines .change:visible")).to_have_count(50)
    expect(page.get_by_text("Left out: 3 lines")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_diff_writes_the_page_with_the_sentences_that_it_prints(shared_site, open_page):
    site = shared_site
    for name, wait, first in (("a", 30_000, 100), ("b", 1000, 102)):
        scene = repeat(lambda s, _, wait=wait: s.wait(wait, "upload").train())
        lines = [*steps(*scene.boundaries, first=first), *scene.lines]
        capture(site.root / name, lines, scene.events)
    printed = " ".join(site.profctl("diff", "a", "b", "-o", "diff.html").stdout.split())
    assert printed.endswith("Wrote diff.html")
    page = open_page(site.root / "diff.html")
    sentences = page.locator("#comparison :is(h1, li)").all_text_contents()
    assert sentences[0].startswith("B is faster: 40.0 ms → 11.0 ms")
    assert f"{' '.join(sentences)} Gone:" in printed
    expect(page.locator("#both-steps .ends span")).to_have_text(["step 100", "step 111"])
    expect(page.locator("#changed-lines h3").first).to_have_text("upload (/job/train.py:7)")
    expect(page.locator("#changed-findings .tag").first).to_have_text("Gone")

    assert site.json("diff", "a", "b", "-o", "diff.html")["step"]["b_ms"] == 11
    refused = site.profctl("diff", "absent", "b", "-o", "missing/diff.html", status=2)
    assert "there is no folder missing" in refused.stderr


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("page.json", "in .html"),
        ("missing/page.html", "there is no folder"),
        ("folder.html", "not a regular file"),
        ("dangling.html", "there is no folder"),
        ("x" * 300 + ".html", "too long"),
    ],
)
def test_a_bad_path_is_refused_beforehand(tmp_path, name, problem):
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "dangling.html").symlink_to("missing/page.html")
    with pytest.raises(Invalid, match=problem):
        check_destination(tmp_path / name)
    check_destination(tmp_path / "good.HTML")
    assert sorted(os.listdir(tmp_path)) == ["dangling.html", "folder.html"]


def test_a_page_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    def fill_the_disk(file, text, encoding):
        file.write_bytes(text[:100].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    (page := tmp_path / "page.html").write_text("earlier")
    (link := tmp_path / "link.html").symlink_to(page)
    with monkeypatch.context() as patch, pytest.raises(Invalid, match="No space left"):
        patch.setattr(Path, "write_text", fill_the_disk)
        write_comparison(PLAIN, link)
    assert page.read_text() == "earlier"
    write_comparison(PLAIN, link)
    assert page.read_text().endswith("</html>\n") and link.is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["link.html", "page.html"]
