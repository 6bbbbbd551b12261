"""Opens reports in real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from profd.plugins.builtin.exporters import Html
from profd.trace import load
from tests.support.report import HOSTILE
from tests.support.scenes import repeat

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("the report's tests need Chromium")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def open_page(browser):
    """Opens a file. The test fails if the page makes a request or has an error."""
    contexts, errors = [], []

    def open_page(file, device=()):
        context = browser.new_context(
            **{"viewport": {"width": 1200, "height": 1400}, **dict(device)}
        )
        contexts.append(context)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda r: r.url.startswith(("file:", "blob:")) or errors.append(r.url))
        page.goto(file.as_uri())
        page.wait_for_selector("main")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_report(path, device=(), **options):
        [file] = Html(**options).export(load(path), tmp_path / "report.html")
        return open_page(file, device)

    return open_report


@pytest.fixture
def ranks(tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    repeat(lambda s, _: s.train(all_reduce=30_500)).write(folder / "0.json", 0)
    late = repeat(lambda s, _: s.run(HOSTILE, 30_000, "user_annotation").train(all_reduce=500))
    late.write(folder / "1.json", 1)
    return folder
