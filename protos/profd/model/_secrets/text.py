"""Finds the secrets in a text, and puts stars in their place.

The text is a job's, so the time must stay linear. Each pattern either has a bound, or goes on from
where it ended. No pattern may tell one digit from another: `JsonMasker` relies on that.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from profd.model._secrets.values import JUDGED_LENGTH, WORDS, Needs, is_secret, needs_of

MASK = "***"
"""As a glob it matches what it hides, so a masked name still selects its scope."""
_Span = tuple[int, int]
_MAX_PASSES = 4
_MAX_CACHED_LENGTH = 1200
_MAX_NAME = 48
_ANY = Needs.ANYTHING

_ISSUED = re.compile(
    r"""
    (?<![A-Za-z0-9])
    (?: (?:hf|api_org|gh[pousr]|gsk|npm|r\d|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,}
      | (?:github_pat_|wandb_v\d_|glpat-|pypi-Ag|xox[abeprs]-|ya\d\d\.|hvs\.|AIza)[\w.-]{20,}
      | (?:sk|xai|nvapi)-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{20}[\w-]*)
      | A[KS]IA[A-Z0-9]{16}
      | dapi[0-9a-f]{32}
      | eyJ[\w-]{16}[\w.=-]*
    )
    """,
    re.VERBOSE | re.ASCII,
)
"""Tokens that their issuer has given a prefix."""

_IN_CONTEXT = tuple(
    (re.compile(pattern, re.ASCII), needs)
    for pattern, needs in (
        (r"""PRIVATE KEY(?: BLOCK)?-----((?:[\w+/=\s\\"':,…]|-(?!-)){32,})""", None),
        # A URL's password may hold an @ or a slash, but a port and a path are no password.
        (
            r"""://[^\s/:"']{0,128}:(?!\d+/)((?:[^\s/"]|/(?!/)){1,256})@""",
            _ANY,
        ),
        (r"://([\w.~%-]{12,256})(?::[\w-]{0,20})?@", Needs.OPAQUE),
        (r"://[\w.-]{0,128}:([\w%-]{12,256})(?![\w%@/.-])", Needs.RANDOM),  # cut before its @
        (r"(?:hooks\.slack\.com/\w{1,20}|/api/webhooks)/([\w/-]{20,})", None),
        (r"/bot\d{6,12}:([\w-]{20,})", None),
        (r"""\ (?:-u|--user|--auth)[ =][\w.@-]{1,64}:(?!\d+\b)([^\s"']+)""", _ANY),
        (r"""[aA]uth ?=? ?\(["'][^"'\n]{0,64}["'], ?["']([^"'\n]+)""", _ANY),
        (r"""[cC]ookie: ?([\w.-]{1,64}=[^\s"';]*(?:; [\w.-]{1,64}=[^\s"';]*)*)""", None),
        (r"""["']([A-Za-z0-9+/][\w+/=-]{11,})(?=["'\]])""", Needs.RANDOM),  # any string
    )
)
"""Each pattern's group is a secret, if it is what the row needs."""

_NAME_END = re.compile(
    rf"""
    (?:{WORDS})s?(?:\d\d?|[_-][\w-]{{1,30}})?
    (?: (?P<assigns>
          (?:\\?["'])?\]?
          (?::\ ?(?:str|bytes|optional\[str\])(?:\ \|\ none)?(?=\ ?=))?
          (?: [ \t]{{1,20}}==?\ {{0,20}}(?:\(\s{{0,40}}(?=["']))? | ==? | :(?![:/])\ {{0,20}} )
        )
      | (?P<listed>["'],\s{{0,40}}(?=["']))
      | (?P<called>[\[(](?=["']))
      | \ {{1,20}}
    )
    """,
    re.VERBOSE | re.ASCII,
)
"""It is for text in lower case, since a search that ignores case is much slower."""
_NAME = re.compile(r"[\w.-]*", re.ASCII)
_OPENING = re.compile(
    r"""(?:[rbf]{0,2}(?P<quote>"{3}|'{3}|\\?["']))?(?:(?:[Bb]earer|Basic|[Tt]oken) (?=\S))?"""
)
_QUOTED = {
    **{q: re.compile(rf"(?![\s,)])(?:[^{q}\\\n]|\\.)*") for q in "\"'"},
    **{f"\\{q}": re.compile(rf"(?![\s,)])(?:[^\\\n]|\\(?!{q}))*") for q in "\"'"},
    **{q * 3: re.compile(rf"(?:[^{q}]|{q}(?!{q}{q}))*") for q in "\"'"},
}
"""By its opening quote, a string's content. If a space follows the quote, it closed a string."""
_BARE = re.compile(
    r"""(?!--|[\[({]["'\s\d\])}])"""
    r"""(?:[^\s"'&;,)\]}]|["'](?=\w)|[&;,](?![\w.-]{1,40}=|\s|$)|[)\]}](?=[^\s"',.:;)\]}]))*"""
)
"""A value with no quotes. Punctuation is a part of it, unless it ends it or starts the next one."""
_ARGUMENT = re.compile(r"""(?!--)(?:[^\s"']|["'](?=\w))*""")
_PLAIN = re.compile(r"[\w+/.~%-]*={0,2}", re.ASCII)
_EXPRESSION = re.compile(r"(?:[a-z_]+|(?:[A-Z][a-z]+)+|[A-Z_]+)(?:\.\w+)*(?P<then>[(\[,)]|\s|$)")
_LINE = re.compile(r"[^\n]+")


def mask(text: str) -> str:
    """The text without its secrets. It keeps its lines, never grows, and masks to itself."""
    return _mask_short(text) if len(text) <= _MAX_CACHED_LENGTH else _mask(text)


def mask_member(name: str, value: str) -> str:
    """Masks a value whose name is apart from it, as in a JSON object."""
    needs = needs_of(name[-_MAX_NAME:])
    return MASK if needs is not None and is_secret(value, needs) else mask(value)


def _mask(text: str) -> str:
    """Hiding one secret can bring out another. A text that goes on like that is hidden whole."""
    for _ in range(_MAX_PASSES):
        parts, at = [], 0
        for start, end in sorted(_secrets(text)):
            if start >= at:
                parts += [text[at:start], _hidden(text[start:end])]
            elif end > at:
                parts.append("\n" * text.count("\n", at, end))
            at = max(at, end)
        if (masked := "".join([*parts, text[at:]])) == text:
            return text
        text = masked
    return _hidden(text)


_mask_short = lru_cache(maxsize=4096)(_mask)


def _hidden(secret: str) -> str:
    return _LINE.sub(lambda line: MASK[: len(line[0])], secret)


def _secrets(text: str) -> Iterator[_Span]:
    for issued in _ISSUED.finditer(text):
        yield issued.span()
    for pattern, needs in _IN_CONTEXT:
        for found in pattern.finditer(text):
            if needs is None or is_secret(found[1], needs):
                yield found.span(1)
    at, lowered = 0, text.encode("ascii", "replace").lower().decode()
    while name := _NAME_END.search(lowered, at):
        at = name.end()
        if value := _named_secret(text, name):
            yield value
            at = value[1]


def _named_secret(text: str, name_end: re.Match[str]) -> _Span | None:
    """The value after a name, as in `--token X`, `?token=X`, `token = "X"` or `"token": "X"`."""
    start = name_end.start()
    before = _prefix(_NAME, text[max(start - _MAX_NAME, 0) : start][::-1])[::-1]
    name = before + _prefix(_NAME, text[start : name_end.end()])
    if (needs := needs_of(name)) is None:
        return None
    is_option, assigns = name.startswith("-"), name_end["assigns"]
    if not (assigns or is_option or (name_end["listed"] and name.isupper())):
        # Prose, a call or a list. "No such key 3f2a…" speaks of a hash.
        is_vague = name.lower().rpartition(".")[2] in ("key", "session")
        needs = max(needs, Needs.RANDOM if is_vague else Needs.OPAQUE)

    opening = _OPENING.match(text, name_end.end())
    assert opening is not None  # all of it is optional
    at, quote = opening.end(), opening["quote"]
    pattern = _QUOTED[quote] if quote else _ARGUMENT if is_option else _BARE
    head = text[at : at + JUDGED_LENGTH]
    if not is_secret(_prefix(pattern if needs < Needs.OPAQUE else _PLAIN, head), needs):
        return None
    is_in_url = text.endswith(("?", "&"), 0, start - len(before))
    if assigns and not (quote or is_option or is_in_url) and _is_code(head, assigns):
        return None
    value = pattern.match(text, at)
    return value.span() if value and value[0] else None


def _is_code(head: str, assigns: str) -> bool:
    """`token = tokens[i]` and `login(password=password)` only say where a value comes from."""
    found = _EXPRESSION.match(head)
    return found is not None and (bool(found["then"].strip()) or " =" in assigns)


def _prefix(pattern: re.Pattern[str], text: str) -> str:
    return found[0] if (found := pattern.match(text)) else ""
