"""Where settings come from, and that the manual lists them."""

import json
import re

import pytest

from profd.config import load_settings
from profd.config._settings import SettingsFile
from profd.model import Invalid
from tests.support.site import ROOT


def test_the_manual_lists_every_variable_that_the_source_names():
    folders = ("clients", "daemon", "plugins", "protos")
    source = "".join(file.read_text() for name in folders for file in (ROOT / name).rglob("*.py"))
    keys = {f"PROFD_{key.upper()}" for key in SettingsFile.__struct_fields__ if key != "rules"}
    variable = re.compile(r"\bPROFD_[A-Z_]+")
    documented = set(variable.findall((ROOT / "docs/deploying.md").read_text()))
    assert keys | set(variable.findall(source)) == documented


def test_a_flag_overrides_the_environment_which_overrides_the_file(site):
    (site.root / "config.toml").write_bytes(
        b'\xef\xbb\xbfstore = "/from/file"\r\nstore_limit = "3MB"\ragent_group = ""'
    )
    flagged = site.root / "flagged"
    info = site.profctl("--dir", flagged, "daemon", "start", "--json").stdout
    site.env["PROFD_DIR"] = str(flagged)
    expected = {"directory": str(flagged), "store": site.env["PROFD_STORE"]}
    assert {**expected, "store_limit_bytes": 3 << 20}.items() <= json.loads(info).items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stor = 'x'", "unknown field `stor`"),
        ("store = ", "line 1"),
        ("port = 1\rstore =\xa0'x'", r"store =\xa0"),
        ("store_limit = 'big'", "500MB"),
    ],
)
def test_a_bad_configuration_is_explained(site, text, message):
    (site.root / "config.toml").write_text(text + "\n")
    assert message in site.profctl("list", status=2).stderr


@pytest.fixture
def load(tmp_path, monkeypatch):
    for key in SettingsFile.__struct_fields__:
        monkeypatch.delenv(f"PROFD_{key.upper()}", raising=False)

    def load_text(text):
        (tmp_path / "config.toml").write_bytes(text.encode(errors="surrogateescape"))
        return load_settings(str(tmp_path / "config.toml"))

    return load_text


@pytest.mark.parametrize(
    "rule",
    [
        '[[rules]]\nslow = "fast"',
        '[[rules]]\nslwo = "3x"',
        "[[rules]]\nslow = 3x",
        '[[rules]]\nhang = "1m',
        "[[rules]]\nhang = true",
        '[[rule]]\nslow = "3x',
        '[rules]\nslow = "3x"',
        "[[rules]]\nranks = " + "[" * 5000,
    ],
    ids=lambda rule: rule[:30],
)
def test_a_wrong_rule_fails_alone(load, rule):
    settings = load(f'port = 9\n[[rules]]\nslow = "2x"\n{rule}\n[[rules]]\nhang = 5')
    settings.require()
    assert (settings.port, [rule.id for rule in settings.rules]) == (9, ["config-1", "config-3"])
    [mistake] = settings.skipped_rules
    assert "Rule 2 in" in mistake


@pytest.mark.parametrize("value", [r'"a\u0000b"', r'"~\u0000"', "[1]", "oops", '"\udce9"', '"\0"'])
@pytest.mark.parametrize("key", SettingsFile.__struct_fields__[:-1])
def test_a_wrong_setting_is_named_and_fails_only_what_needs_it(load, key, value):
    with pytest.raises(Invalid, match=f"The setting {key} in"):
        settings = load(f"{key} = {value}")
        assert key not in ("dir", "control_dir")
        settings.require()


@pytest.mark.parametrize("header", ["[rules]", "[[rule]]"])
def test_a_slip_in_the_only_rules_header_does_not_keep_a_daemon_from_starting(load, header):
    settings = load(f'{header}\nslow = "3x"')
    settings.require()
    assert (settings.rules, len(settings.skipped_rules)) == ((), 1)


def test_a_mistake_in_syntax_has_its_line_and_does_not_hide_the_socket_directory(load):
    settings = load('store = /data\ndir = "/here"\n[[rules]]\nslow = 3x')
    assert str(settings.directory) == "/here"
    assert [re.findall(r"line \d", m) for m in settings.all_mistakes] == [["line 1"], ["line 4"]]


def test_a_setting_below_a_rule_is_not_taken_for_a_mistake_in_that_rule_alone(load):
    with pytest.raises(Invalid, match=r"store_limit .* must go above"):
        load('[[rules]]\nslow = "3x"\nstore_limit = "1TB"').require()


def test_a_daemon_starts_without_a_wrong_rule_and_stops_whatever_is_wrong(site):
    config = site.root / "config.toml"
    config.write_text('[[rules]]\nslow = 3x\n[[rules]]\nhang = "1m"\n')
    assert "Rule 1 in" in site.profctl("daemon", "start").stderr
    assert [rule.id for rule in site.client.rules()] == ["config-2"]
    config.write_text('stor = 1\ntls_dir = "\\u0000"\n= oops')
    assert "tls_dir" in site.profctl("list", "--hosts", "127.0.0.1:1", status=2).stderr
    stopped = site.profctl("daemon", "stop")
    assert "has stopped" in stopped.stdout and stopped.stderr.count("Warning") == 3


def test_a_rules_number_may_be_in_quotes(load):
    assert load('[[rules]]\nslow = "2x"\ncapture = "5"').rules[0].capture_steps == 5


def test_a_path_that_the_locale_cannot_encode_is_named(site):
    (site.root / "config.toml").write_text('tls_dir = "/caf\\u00e9"')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "tls_dir" in site.profctl("list", env=ascii_only, status=2).stderr
