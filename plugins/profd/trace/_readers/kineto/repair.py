"""A slow, forgiving JSON reader for the parts of a trace that the fast one rejects.

Kineto pastes names and paths between quotes without escaping them. It does keep each on one line,
and starts each event with `ph`, which is enough to find where they end.
"""

from __future__ import annotations

import json
import re
from decimal import Decimal
from typing import Any

from profd.model._secrets import mask_json
from profd.trace._model import finite_or_text
from profd.trace._readers.stream import Warn

_DECODER = json.JSONDecoder(strict=False, parse_float=Decimal, parse_constant=str)
_PARSE_ERRORS = (ValueError, ArithmeticError, RecursionError)
_GAP = re.compile(r"[\s,]*")
_EVENT_START = re.compile(r'\}\s*,\s*(?=\{\s*"ph"\s*:)')
_NAME = re.compile(r'("name": ")(.*?)(",\s*"pid": )')
# Matches an event in Kineto's layout up to the end of its name. If the text ends inside the name,
# it matches with no `name` group.
_HEAD = re.compile(
    r'\{\s*\n\s*"ph": "[Xi]",\s*"cat": "[^"\n]*",\s*(?:"s": ".",\s*)?"name": "'
    r'(?:(?P<name>.*?)",\s*"pid": |.*(?:\n.*)?\Z)'
)
_LINE = re.compile(r'^([ \t\r\],]*"[^"\n]*": ")(.*)("[ ,}\r]*)$', re.MULTILINE)
_ARGS = re.compile(r',\s*"args"\s*:')
_RANK_OR_BASE_TIME = re.compile(r'"(baseTimeNanoseconds|rank)"\s*:\s*([0-9]{1,19})')
_QUOTE_WARNING = "a name holds a quote that the profiler did not escape; the JSON was repaired"
_BACKSLASH_WARNING = _QUOTE_WARNING.replace("quote", "backslash")
# An event that no other follows costs a search of all the remaining text to repair. In Kineto's
# layout only the last event of the text is like that.
_MAX_UNBOUNDED_REPAIRS = 8


class _Text(str):
    """Spares each JSONDecodeError from counting the lines before it, which takes quadratic time."""

    def count(self, *_: Any) -> int:
        return 0

    def rfind(self, *_: Any) -> int:
        return 0


def read_events(text: str, warn: Warn) -> tuple[list[Any], str, bool]:
    """The whole events at the start of `text`, the rest of it, and whether the array closed."""
    events: list[Any] = []
    text, at, unbounded_repairs = _Text(text), 0, 0
    while True:
        gap = _GAP.match(text, at)
        at = gap.end() if gap else at
        if at == len(text) or text[at] == "]":
            return events, text[at + 1 :], at < len(text)
        head = _HEAD.match(text, at)
        if head and head["name"] is None:
            return events, text[at:], False
        try:
            event, end = _DECODER.raw_decode(text, at)
            if head and end < head.end():
                raise ValueError('the event seems to end at a "} in its name')
            at = end
        except _PARSE_ERRORS:
            following = _EVENT_START.search(text, head.end() if head else at)
            piece = text[at : following.end() if following else len(text)]
            event, rest = _repair_event(piece, warn, whole=following is not None)
            if following:
                at = following.end()
            elif event is None or unbounded_repairs == _MAX_UNBOUNDED_REPAIRS:
                return events, piece, False
            else:
                text, at = _Text(rest), 0
                unbounded_repairs += 1
        events.append(event)


def _repair_event(piece: str, warn: Warn, *, whole: bool) -> tuple[Any, str]:
    # Only the first name is tried: a search from each later one would take quadratic time.
    name = _NAME.match(piece, max(piece.find('"name": "'), 0))
    named = piece[: name.start()] + _escape(name) + piece[name.end() :] if name else piece
    attempts = [(named, _BACKSLASH_WARNING if name and '"' not in name[2] else _QUOTE_WARNING)]
    if whole:
        attempts.append((_LINE.sub(_escape, piece), _QUOTE_WARNING))
        without_args = _ARGS.split(named, maxsplit=1)[0] + "}"
        attempts.append((without_args, "arguments that are not valid JSON were left out"))
    for attempt, warning in attempts:
        try:
            event, end = _DECODER.raw_decode(attempt)
        except _PARSE_ERRORS:
            continue
        warn(warning)
        return event, attempt[end:]
    return None, ""


def read_members(text: str, warn: Warn) -> dict[str, Any]:
    """Parse the keys before or after the event array. `text` has no outer braces."""
    text = mask_json(text.encode()).decode().strip().strip(",")
    for attempt in (text, _LINE.sub(_escape, text)):
        try:
            members: dict[str, Any] = json.loads(
                "{" + attempt + "}", strict=False, parse_constant=str, parse_float=finite_or_text
            )
        except _PARSE_ERRORS:
            continue
        if attempt != text:
            warn(_QUOTE_WARNING)
        return members
    warn("the trace's metadata is not valid JSON; only its rank and base time were kept")
    found = {key: int(value) for key, value in _RANK_OR_BASE_TIME.findall(text)}
    rank = {"distributedInfo": {"rank": found.pop("rank")}} if "rank" in found else {}
    return {**found, **rank}


def _escape(match: re.Match[str]) -> str:
    before, value, after = match.groups()
    try:
        json.loads(f'"{value}"', strict=False)
    except ValueError:
        value = json.dumps(value)[1:-1]
    return before + value + after
