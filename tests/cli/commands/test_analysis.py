"""profctl summary, diff and open, on files."""

import gzip
import json

import pytest

from tests.support.scenes import repeat
from tests.support.sources import etdump
from tests.support.terminal import in_terminal

HOSTILE = "\x1b[2J\x1b]0;title\x07\r\nline\u202e"


@pytest.fixture
def slow(tmp_path):
    scene = repeat(lambda s, _: s.run(HOSTILE, 30_000, "user_annotation").train())
    return scene.write(tmp_path / "slow.json")


@pytest.fixture
def ranks(tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    repeat(lambda s, _: s.train(all_reduce=9000)).write(folder / "a.json", 0)
    late = repeat(lambda s, _: s.beside("k" * 3000, 5, "kernel").train(11_500, all_reduce=500))
    late.write(folder / "b.json", 1)
    (folder / "notes.txt").write_text("hello")
    return folder


def test_the_json_has_the_promised_keys_and_needs_no_daemon(site, ranks):
    summary = site.json("summary", ranks)
    assert {"kind": "straggler", "rank": 1, "where": None}.items() <= summary["verdict"].items()
    assert summary["verdict"]["advice"]
    assert {"name", "calls", "total_us", "self_us"} <= summary["ops"][0].keys()
    assert {"rank": 0, "device": None}.items() <= summary["ranks"][0].items()
    times = {f"{name}_us" for name in ("span", "busy", "compute", "comm", "overlap")}
    assert times <= summary["ranks"][1]["device"].keys()
    assert not site.settings.store.exists()


def test_control_characters_in_names_are_escaped(site, slow, ranks):
    for args in [("summary", slow), ("diff", f"{ranks}@0", slow)]:
        output = site.profctl(*args).stdout
        assert r"\x1b[2J\x1b]0;title\x07\r\nline\u202e" in output
        assert output.replace("\n", "").isprintable()


def test_the_output_fits_the_terminal_and_obeys_no_color(site, slow, ranks):
    columns = 40
    for args in [("summary", slow), ("summary", ranks), ("diff", f"{ranks}@0", f"{ranks}@1")]:
        plain = in_terminal(site, columns, *args, NO_COLOR="1")
        assert "\x1b" not in plain
        # Lines outside tables, and those with a path to copy, are left for the terminal to wrap.
        lines = [line for line in plain.splitlines() if "  " in line and "Where:" not in line]
        assert len(lines) > 10 and max(map(len, lines)) <= columns, plain
    assert "\x1b[1m" in in_terminal(site, columns, "summary", slow)


def test_a_truncated_file_is_summarised_with_a_warning(site, slow):
    slow.write_bytes(gzip.compress(slow.read_bytes(), 0)[:-400])
    done = site.profctl("summary", slow)
    assert "Verdict: host-code" in done.stdout and "cut short" in done.stderr
    assert site.profctl("diff", slow, slow).stderr.count("cut short") == 1


def test_a_diff_of_two_ranks_names_what_differs(site, ranks):
    result = site.json("diff", f"{ranks}@0", f"{ranks}@1")
    changed = {c["name"]: c["delta_ms"] for c in result["changes"] if c["significance"] == "change"}
    assert changed == {"aten::mm": 8.5, "gloo:all_reduce": -8.5}
    assert "No clear change" in site.profctl("diff", ranks, ranks).stdout


def test_a_diff_fails_if_b_is_surely_slower_and_differently_if_it_cannot_tell(site, tmp_path):
    a, b = (
        repeat(lambda s, _, n=n: s.train(n)).write(tmp_path / f"{n}.json") for n in (3000, 8000)
    )
    slower = site.profctl("diff", a, b, "--json", "--fail-if-slower", "5%", status=4)
    result = json.loads(slower.stdout)
    assert 0.05 < result["low"] < result["change"] == 0.5 < result["high"]
    assert "slower by more than 5%" in slower.stderr
    assert "Cannot tell" in site.profctl("diff", a, b, "--fail-if-slower=50%", status=3).stderr
    assert site.profctl("diff", b, a, "--fail-if-slower=5%").stderr == ""


def test_bad_sources_are_refused_with_a_reason(site, ranks):
    assert "no rank 9" in site.profctl("diff", ranks, f"{ranks}@9", status=1).stderr
    assert "no file" in site.profctl("summary", "absent.json", status=1).stderr
    for command in ("summary", "open"):
        assert "not a trace" in site.profctl(command, ranks / "notes.txt", status=1).stderr


def test_open_writes_the_report_and_hands_it_to_the_browser(site, slow, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o755)
    report = site.root / "profd-slow.html"
    assert site.json("open", slow, env={"BROWSER": str(browser)})["opened"]
    assert (tmp_path / "opened").read_text().strip() == report.as_uri() and report.exists()

    headless = dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), "")
    done = site.profctl("open", slow, "--json", env=headless)
    assert "no browser" in done.stderr
    assert json.loads(done.stdout) == {"files": [str(report)], "opened": False}


def test_summary_and_diff_read_a_delegates_ticks_through_a_converter(site):
    for name, ticks in (("a", 2000), ("b", 6000)):
        run = [("Method::execute", False, -1, 0, 10**7), ("conv", True, 0, 0, ticks)]
        (site.root / name).write_bytes(etdump([run]))
    converter = ("--converter", "cycles:hz=1e6")
    assert site.json("summary", "a")["ranks"][0]["delegate_us"] == 2
    assert site.json("summary", "a", *converter)["ranks"][0]["delegate_us"] == 2000
    changes = site.json("diff", "a", "b", *converter)["changes"]
    assert {change["name"]: change["delta_ms"] for change in changes}["conv"] == 4
    assert "No converter is named" in site.profctl("summary", "a", "--converter=x", status=2).stderr
