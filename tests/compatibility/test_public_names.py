"""Every name that a release made public is still there, and takes the same calls.

Unlike docs/api.txt, the lists in tests/data/release are never regenerated.
"""

import ast

import pytest

from tests.support.release import FOLDER, VERSIONS
from tools import api


def parameters(line):
    """The positional and the keyword-only parameters, each with its default, and all the rest."""
    [function] = ast.parse(f"def f({line.partition('(')[2]}: ...").body
    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults

    def pairs(names, values):
        return [(n.arg, v and ast.unparse(v)) for n, v in zip(names, values, strict=True)]

    rest = (bool(given.vararg), bool(given.kwarg), function.returns and ast.dump(function.returns))
    return pairs(given.args, defaults), pairs(given.kwonlyargs, given.kw_defaults), rest


def takes_the_same_calls(released, now, lines):
    if released.startswith("option "):
        return now == f"{released}..."
    if released.startswith("command "):  # it has gained an optional argument
        return now.startswith(f"{released} [") and now.endswith("]")
    name = released.partition("(")[0]
    if " " in name or not now.startswith(f"{name}("):
        return False
    (old, old_keywords, old_rest), (new, keywords, rest) = parameters(released), parameters(now)
    added = new[len(old) :] + [each for each in keywords if each not in old_keywords]
    # A record's line gives only the order of its fields. Each field's own line has its default.
    optional = [
        default or any(line.startswith(f"{name}.{field}: ") and " = " in line for line in lines)
        for field, default in added
    ]
    kept = new[: len(old)] == old and set(old_keywords) <= {*new, *keywords}
    return kept and rest == old_rest and all(optional)


def broken(released, lines):
    return [
        line
        for line in released
        if line not in lines and not any(takes_the_same_calls(line, now, lines) for now in lines)
    ]


@pytest.mark.parametrize("version", VERSIONS)
def test_no_released_name_has_gone_or_changed(version):
    released = (FOLDER / f"{version}-api.txt").read_text().splitlines()
    assert len(released) > 700
    assert broken(released, api.render().splitlines()) == []


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        ("m.f(a: int, b: int = 1, c: int = 2, *, k: int = 0, j: str = '') -> int", True),
        ("m.g(a: int, b: int = 1, *, k: int = 0) -> int", False),
        ("m.f(x: int, b: int = 1, *, k: int = 0) -> int", False),
        ("m.f(a: int, *, b: int = 1, k: int = 0) -> int", False),
        ("m.f(a: int, b: int = 2, *, k: int = 0) -> int", False),
        ("m.f(a: int, b: int = 1) -> int", False),
        ("m.f(a: int, b: int = 1, *, k: int = 0, j: int) -> int", False),
        ("m.f(a: int, b: int = 1, *, k: int = 0) -> str", False),
    ],
)
def test_only_an_optional_parameter_may_be_added(now, compatible):
    assert (not broken(["m.f(a: int, b: int = 1, *, k: int = 0) -> int"], [now])) == compatible


def test_an_option_may_become_repeatable_but_not_cease_to_be():
    single, repeatable = ["option p -o PATH"], ["option p -o PATH..."]
    assert not broken(single, repeatable) and broken(repeatable, single)
