"""An option that is given twice loses neither value in silence."""

import json

import click
import pytest
from click.testing import CliRunner

from profd.cli._main import COMMANDS, profctl
from profd.daemon.main import main as profd
from tests.support.scenes import repeat


def single_options():
    yield from ((program, [], option) for program in (profctl, profd) for option in program.params)
    for name in COMMANDS:
        yield from ((profctl, [name], each) for each in profctl.get_command(None, name).params)


def test_every_option_that_takes_one_value_refuses_two():
    refused = 0
    for program, words, option in single_options():
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            # With --help, nothing is run if they are accepted.
            given = [option.opts[0], "1", f"{max(option.opts, key=len)}=2", "--help"]
            done = CliRunner().invoke(program, [*words, *given])
            assert done.exit_code == 2 and "both '1' and '2'" in done.output, (words, given)
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    "words",
    [
        "trigger --pa 5 --active-iters 5 --pid 1 --pid 2 --json --json --help",
        "--dir a run --help -- python --dir b --dir c",
    ],
)
def test_a_repeat_that_loses_nothing_is_accepted(words, monkeypatch):
    monkeypatch.setenv("PROFD_DIR", "")  # --dir sets it
    assert CliRunner().invoke(profctl, words.split()).exit_code == 0


def test_each_output_is_written_in_the_format_of_its_suffix(site):
    trace = repeat(lambda scene, _: scene.train()).write(site.root / "in.json")
    site.profctl("open", trace, "-o", "b.json", "-o", "a.html", env={"BROWSER": "true"})
    assert "<html" in (site.root / "a.html").read_text()
    assert json.loads((site.root / "b.json").read_text())["traceEvents"]
    flags = ("--format", "perfetto", "-o", "c.html", "-o", "d.json")
    assert "No -o ends in" in site.profctl("export", trace, *flags, status=2).stderr
