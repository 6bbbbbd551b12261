import click
import pytest
from click.testing import CliRunner

from profd.cli._args.gate import gate_option, gate_status


@click.command()
@gate_option
def command(fail_if_slower):
    click.echo(fail_if_slower)


@pytest.mark.parametrize(("text", "share"), [("5%", "0.05"), ("0%", "0.0"), (".5 %", "0.005")])
def test_a_limit_is_a_percentage(text, share):
    assert CliRunner().invoke(command, ["--fail-if-slower", text]).output == f"{share}\n"


@pytest.mark.parametrize("text", ["5", "-1%", "nan%", "inf%", "%", "", "9" * 400 + "%"])
def test_any_other_limit_is_refused_with_an_example(text):
    result = CliRunner().invoke(command, ["--fail-if-slower", text])
    assert result.exit_code == 2 and "as 5%" in result.output


@pytest.mark.parametrize(
    ("limit", "low", "high", "status", "words"),
    [
        (None, 0.5, 0.6, 0, ""),
        (0.05, -0.2, 0.05, 0, ""),
        (
            0.05,
            0.06,
            0.2,
            4,
            "B is slower by more than 5%: the change is between +6.0% and +20.0%.",
        ),
        (0.05, 0.05, 0.2, 3, "Cannot tell"),
        (0.05, None, None, 3, "Cannot tell whether B is slower by more than 5%.\n"),
    ],
)
def test_the_status_is_sure_only_if_the_whole_interval_is(capsys, limit, low, high, status, words):
    assert gate_status(limit, low, high) == status
    said = capsys.readouterr().err
    assert said.startswith(words) and said.count("\n") == (status != 0)
