"""Judges whether a value is a secret, by its name and by how it looks.

In machine learning most tokens and keys are no secrets. So the less a name says, the more its value
must look like one.
"""

from __future__ import annotations

import re
from enum import IntEnum
from functools import lru_cache


class Needs(IntEnum):
    """What a value must be to count as a secret, from the least to the most."""

    ANYTHING = 0
    TEXT = 1
    """Eight characters or more, and no number."""
    OPAQUE = 2
    """It does not read as words. Hashes and UUIDs count."""
    RANDOM = 3
    """Opaque, and neither a hash nor a UUID."""


WORDS = (
    "pass(?:w(?:or)?d|phrase)?|pwd?|secret|token|key|credential|cookie|auth(?:orization)?"
    "|sig(?:nature)?|session|login|bearer"
)
"""A name that has none of these says nothing."""

_ISSUERS = (
    "api|access|auth|secret|private|account|client|app|license|signing|encryption|subscription"
    "|hf|hub|huggingface|wandb|comet|neptune|mlflow|openai|anthropic|aws|github|gh|gitlab|slack"
)
_OF_A_VOCABULARY = (
    "pad|padding|bos|eos|eot|unk|sep|cls|mask|start|end|stop|special|image|video|audio|next|prev"
    "|first|last|per|placeholder|initializer|instance|class"
)
_OF_A_TABLE = "cache|sort|hash|group|partition|primary|foreign|object|idempotency|public|run"
_NEEDS_BY_ENDING = (
    ("password|passwd|passphrase|secret|credentials?|authorization|cookie", Needs.ANYTHING),
    (f"(?:{_ISSUERS}|refresh|bearer|session|security)_?token", Needs.ANYTHING),
    (f"(?:{_ISSUERS})_?keys?", Needs.ANYTHING),
    ("(?:^|_)pwd?|(?:db|user|admin|smtp|proxy|redis)_?pass|^__pass", Needs.ANYTHING),
    (f"(?:^|_)(?:(?:{_OF_A_VOCABULARY})_?token|(?:{_OF_A_TABLE})_?key)", Needs.RANDOM),
    ("token", Needs.TEXT),
    (f"(?:{WORDS})s?|(?:password|secret|(?:{_ISSUERS})_?(?:key|token))_.*", Needs.OPAQUE),
    (f"(?:{WORDS})s?_.*", Needs.RANDOM),
)
"""The first row that fits counts. They are compiled late, as most runs of profctl need none."""

_WORD_BREAK = re.compile(r"[-. ]|(?<=[a-z])(?=[A-Z])")
_HARMLESS = re.compile(
    r"""
    (?: (?i:true|false|none|null|yes|no|str|bytes|bool)
      | \*+                                                 # already masked
      | \$[A-Z_]+ | \$?\{[\w.:!,\[\]()]*\} | <[\w|/-]*>     # stands for a value
      | (?:~|\.\.?)?/[\w./+@-]* | [\w/-]+\.(?:json|ya?ml|txt|pem|env|pt|bin)  # says where it is
    ) (?![^\s"'`,;&)\]}\\])
    | [a-z][a-z\d+]*://
    """,
    re.VERBOSE | re.ASCII,
)
_NUMBER = re.compile(r"[\d.,e+-]*")
_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_WORD = re.compile(r"[A-Z]?[a-z]{3,}")
_DIGITS = re.compile(r"[0-9]+")
_HASH = re.compile(r"[0-9A-Fa-f]*")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{40}|[A-Za-z0-9+/]{20,}==?")
_MIN_LENGTH, _MIN_TEXT_LENGTH, _LONG_RUN = 3, 8, 20
JUDGED_LENGTH = 128
"""Only so much of a value is looked at."""


@lru_cache(maxsize=1024)
def needs_of(name: str) -> Needs | None:
    """`name` is such as `hf-token`, `DB_PASSWORD` or `apiKey`. None if it says nothing."""
    words = _WORD_BREAK.sub("_", name).lower().rstrip("_")
    if not re.search(WORDS, words):
        return None
    found = (needs for ending, needs in _NEEDS_BY_ENDING if re.search(rf"(?:{ending})\d*$", words))
    return next(found, None)


def is_secret(value: str, needs: Needs) -> bool:
    value = value[:JUDGED_LENGTH]
    if len(value) < _MIN_LENGTH:
        return False
    if _HARMLESS.match(value):  # Base64 may begin with a slash, as a path does
        return bool(_BASE64.fullmatch(value)) and any(map(_is_random, _RUN.findall(value)))
    if needs is Needs.ANYTHING:
        return True
    if needs is Needs.TEXT:
        return len(value) >= _MIN_TEXT_LENGTH and not _NUMBER.fullmatch(value)
    if needs is Needs.OPAQUE:
        return any(_is_opaque(run) or _has_many_numbers(run) for run in _RUN.findall(value))
    is_path = "/" in value and not _BASE64.fullmatch(value)
    return not is_path and any(map(_is_random, _RUN.findall(value)))


def _is_opaque(run: str) -> bool:
    """`Conv2dNormActivation` and `wikitext103raw` read as words, and `x7Kq2mPz9LwT` does not."""
    numbers = len(_DIGITS.findall(run))
    if run.isdigit() or (not numbers and (run.isupper() or len(run) < _LONG_RUN)):
        return False
    in_words = sum(map(len, _WORD.findall(run))) / len(run)
    return in_words < (0.5 if numbers < 3 else 0.8)


def _has_many_numbers(run: str) -> bool:
    """A key in lower case often reads as words by chance."""
    return len(run) >= 16 and len(_DIGITS.findall(run)) >= 2


def _is_random(run: str) -> bool:
    if len(run) < _LONG_RUN and _WORD.search(run):  # such as `Float8E4M3FN`
        return False
    return not run.islower() and not _HASH.fullmatch(run) and _is_opaque(run)
