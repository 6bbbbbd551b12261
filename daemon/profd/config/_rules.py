"""Parses the rules of `profctl watch` that the configuration file holds."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from profd.config._file import Unreadable
from profd.config._quantities import parse_duration, parse_size
from profd.model import Invalid, Rule, check_rule, jobs

_MAX_CONFIGURED_RULES = 64


class RuleTable(Struct, frozen=True, forbid_unknown_fields=True):
    """A [[rules]] table. Its keys are the flags of `profctl watch`."""

    job: str | None = None
    ranks: str | int | tuple[int, ...] | None = None
    slow: str | float | None = None
    hang: str | float | None = None
    memory: str | None = None
    capture: int | None = None
    cooldown: str | float | None = None
    max_captures: int | None = None


def parse_slow(text: str) -> tuple[float | None, float | None]:
    """Parse `3x` as (factor, None) and `500ms` as (None, seconds). A bare number is ambiguous."""
    word = text.strip().lower()
    try:
        if word.endswith(("x", "×")):
            return float(word[:-1]), None
        if word[-1:].isalpha():
            return None, parse_duration(word)
    except (ValueError, Invalid):
        pass
    raise Invalid(f"{text[:100]!r} is no factor and no duration. Write it like 3x or 500ms.")


def parse_memory(text: str) -> tuple[int | None, float | None]:
    """Parse `30GB` as (bytes, None) and `90%` as (None, share). A bare number is ambiguous."""
    word = text.strip()
    with suppress(ValueError, Invalid):
        if word.endswith("%"):
            return None, float(word[:-1]) / 100
        if word[-1:].isalpha():
            return parse_size(word), None
    raise Invalid(f"{text[:100]!r} is no share and no size. Write it like 90% or 30GB.")


def parse_rules(tables: tuple[Any, ...], file: Path) -> tuple[tuple[Rule, ...], tuple[str, ...]]:
    """The rules that are right, and what is wrong with each of the others."""
    if len(tables) > _MAX_CONFIGURED_RULES:
        raise Invalid(f"It has more than {_MAX_CONFIGURED_RULES} rules. Remove some.")
    rules, mistakes = [], []
    for number, table in enumerate(tables, 1):
        try:
            rules.append(_parse_rule(f"config-{number}", _convert(table)))
        except Invalid as error:
            mistakes.append(f"Rule {number} in {file} is wrong, and is left out: {error}")
    return tuple(rules), tuple(mistakes)


def _convert(table: Any) -> RuleTable:
    if isinstance(table, Unreadable):
        raise Invalid(f"{table.reason}.")
    try:
        return msgspec.convert(table, RuleTable, strict=False)  # a number may be in quotes
    except (msgspec.ValidationError, UnicodeError) as error:
        keys = ", ".join(RuleTable.__struct_fields__)
        raise Invalid(f"{str(error)[:200]}. The keys are {keys}.") from None


def _parse_rule(name: str, table: RuleTable) -> Rule:
    factor, seconds = (None, None) if table.slow is None else parse_slow(str(table.slow))
    ranks = ",".join(map(str, table.ranks)) if isinstance(table.ranks, tuple) else table.ranks
    level, share = (None, None) if table.memory is None else parse_memory(table.memory)
    rule = Rule(
        memory_bytes=level,
        memory_share=share,
        id=name,
        jobs=() if table.job is None else (table.job,),
        ranks=() if ranks is None else jobs.parse_ranks(str(ranks)),
        slow_factor=factor,
        slow_s=seconds,
        hang_s=None if table.hang is None else parse_duration(str(table.hang)),
        capture_steps=table.capture,
        cooldown_s=None if table.cooldown is None else parse_duration(str(table.cooldown)),
        max_captures=table.max_captures,
        origin="config",
    )
    check_rule(rule)
    return rule
