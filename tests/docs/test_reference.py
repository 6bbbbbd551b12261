"""What is public stays, and the pages that list it are fresh."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.examples import MANUAL
from tests.support.site import ROOT
from tools import api, commands


def test_nothing_public_has_gone_or_changed():
    now = api.render().splitlines()
    gone = [line for line in (ROOT / "docs/api.txt").read_text().splitlines() if line not in now]
    assert not gone, "If every use of these still works, run `make api`:\n" + "\n".join(gone)


def test_nothing_is_public_by_accident():
    recorded = (ROOT / "docs/api.txt").read_text().splitlines()
    new = [line for line in api.render().splitlines() if line not in recorded]
    assert not new, "Make these private, or promise them with `make api`:\n" + "\n".join(new)


def test_the_command_reference_is_fresh():
    assert (ROOT / "docs/commands.md").read_text() == commands.render(), "Run `make docs`."


def test_the_manual_is_short_enough_to_read():
    words = sum(len(page.read_text().split()) for page in MANUAL if page.name != "commands.md")
    assert words <= 24_000, "Cut what a user does not need, or move it to docs/dev."


@pytest.mark.parametrize("context", list(commands.every_command()), ids=commands.name_of)
def test_help_has_an_example_and_explains_each_option(context):
    _, examples = commands.help_of(context.command)
    assert commands.name_of(context) in examples
    assert [option.opts for option in commands.options_of(context.command) if not option.help] == []


def test_a_renumbered_field_breaks_the_baseline_of_the_protocol(tmp_path):
    if not (buf := Path(sys.executable).with_name("buf")).exists():
        pytest.skip("buf comes with the dev extra")
    protos = shutil.copytree(ROOT / "protos", tmp_path / "protos")
    command = [buf, "breaking", protos, "--against", protos / "baseline.binpb"]
    assert subprocess.run(command).returncode == 0
    file = protos / "profd/v1/daemon.proto"
    file.write_text(file.read_text().replace("string id = 1;", "string id = 99;", 1))
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0 and '"id"' in done.stdout and "deleted" in done.stdout
