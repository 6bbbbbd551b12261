"""The manual's examples, against one real job and capture."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import click
import pytest

from profd.client import Rule
from tests.docs.examples import PAGES, Line, blocks, command_lines, filled_in, parse
from tests.support.scenes import repeat
from tests.support.site import PATIENCE_S, ROOT, eventually
from tests.support.sources import ETDUMPS
from tools.api import json_keys

LINES = command_lines()
DYING = "from profd import agent; agent.step(); input()"
TRAIN = """
import os, sys
assert 'profd.agent' in sys.modules
if "PROFD_PROFILE" in os.environ:  # only that needs steps, and torch is slow to import
    import torch
    for _ in range(5):
        torch.ones(1), sys.modules["profd.agent"].step()
"""
RUN_TESTS = """
import pathlib, tempfile
for name, test in list(globals().items()):
    if name.startswith("test_"):
        test(pathlib.Path(tempfile.mkdtemp(dir=".")))
"""


@pytest.fixture(scope="module")
def job(shared_site):
    started = shared_site.job("manual.train", fresh=True)
    rule = shared_site.client.add_rule(Rule(slow_s=0.001))
    eventually(shared_site.client.incidents)
    shared_site.client.remove_rule(rule.id)
    dying = shared_site.start([sys.executable, "-c", DYING])
    eventually(lambda: any(p.step for p in shared_site.client.processes() if p.pid == dying.pid))
    dying.kill()
    eventually(shared_site.client.postmortems)
    yield started
    started.finish()


@pytest.fixture(scope="module")
def capture(shared_site, job):
    return shared_site.capture(job, active_iters=3)


@pytest.fixture(scope="module")
def files(shared_site, capture):
    (folder := shared_site.root / "files").mkdir()
    (folder / "traces").mkdir()
    for rank in range(2):
        scene = repeat(lambda s, _: s.beside("gemm", 5, "kernel").train(all_reduce=500))
        scene.write(folder / f"traces/{rank}.json", rank)
    shared_site.profctl("export", capture.id, "-o", folder / "trace.json.gz")
    shutil.copy(ETDUMPS / "xnnpack_mixed_5runs.etdump", folder / "model.etdump")
    (folder / "train.py").write_text(TRAIN)
    return folder


@pytest.fixture
def run(shared_site, files, tmp_path):
    """Runs a program in a fresh copy of the examples' folder, as a user with no browser."""
    folder = shutil.copytree(files, tmp_path / "work")
    env = {**shared_site.env, "XDG_CONFIG_HOME": str(tmp_path)}
    env["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), env["PATH"]))
    env.update(dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), ""))

    def run(*command):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": PATIENCE_S}
        done = subprocess.run(command, cwd=folder, env=env, text=True, **options)
        assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
        return done.stdout

    return run


def test_every_command_line_is_one_that_the_real_parser_accepts():
    assert len(LINES) > 40
    for line in LINES:
        try:
            parse(line._replace(text=filled_in(line.text, 1234, "3fa85f64")).words)
        except click.ClickException as error:
            pytest.fail(f"{line.page}: {line.text}\n{error.format_message()}")


@pytest.mark.parametrize(
    "text", ["profctl trigger --pa many", "profctl daemon restart", "A=1 profd --lisen 1"]
)
def test_a_wrong_command_line_would_be_noticed(text):
    with pytest.raises(click.UsageError):
        parse(Line("", False, text).words)


@pytest.mark.parametrize("page", sorted({line.page for line in LINES if line.runs}))
def test_shell_examples_succeed(page, run, job, capture):
    for line in LINES:
        if line.runs and line.page == page:
            run("bash", "-eo", "pipefail", "-c", filled_in(line.text, job.pid, capture.id))


@pytest.mark.parametrize("page", sorted({block.page for block in blocks("python")}))
def test_python_examples_succeed(page, run, job):
    program = [f"pid = {job.pid}"]
    for block in (block for block in blocks("python") if block.page == page):
        statements = ast.parse(block.text).body
        imports = [s for s in statements if isinstance(s, ast.Import | ast.ImportFrom)]
        program += map(ast.unparse, statements if block.runs else imports)
    run(sys.executable, "-c", "\n".join([*program, RUN_TESTS]))


@pytest.mark.parametrize(("command", "keys"), json_keys().items())
def test_json_has_the_promised_keys(command, keys, run, job, capture):
    own, separator, rest = filled_in(command, job.pid, capture.id).partition(" -- ")
    document = json.loads(run("bash", "-c", f"{own} --json{separator}{rest}"))
    for key in keys:
        value = document
        for part in key.split("."):
            assert part.removesuffix("[]") in value, key
            value = value[part[:-2]][0] if part.endswith("[]") else value[part]


def test_data_examples_parse():
    toml = import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    for block in blocks("toml", "json"):
        assert (toml if block.language == "toml" else json).loads(block.text)


def test_local_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {link}"
