"""Runs and moments on the command line."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from datetime import datetime, timedelta
from datetime import time as time_of_day
from typing import Any, NamedTuple

import click
from msgspec.structs import replace

from profd.cli._args.options import selector_from
from profd.config import parse_duration
from profd.model import Invalid, Selector
from profd.model._history import RUN_PREFIX

_RUN = re.compile(rf"({RUN_PREFIX}[0-9a-f]{{1,8}})(?:@(.*))?", re.DOTALL)
_UNIX_TIME = re.compile(r"[0-9]{10}(\.[0-9]*)?")
_CLOCK = re.compile(r"[0-9]{1,2}(:[0-9]{2}){1,2}")

run_argument = click.argument("run", required=False)


class Part(NamedTuple):
    """Of a run. The times are Unix times, or zero for its start and its end."""

    run_id: str
    since: float = 0
    until: float = 0


def parse_moment(text: str) -> float:
    """A Unix time, from how long ago it was, a time within the last day, or a date."""
    text, now = text.strip(), datetime.now()
    if _UNIX_TIME.fullmatch(text):
        return float(text)
    with suppress(ValueError, OverflowError):
        if _CLOCK.fullmatch(text):
            hour, minute, second, *_ = (*map(int, text.split(":")), 0)
            moment = datetime.combine(now, time_of_day(hour, minute, second))
            return (moment - timedelta(days=moment > now)).timestamp()
        if "-" in text[1:]:
            return max(datetime.fromisoformat(text).timestamp(), 1)
    with suppress(Invalid):
        if (ago := parse_duration(text)) >= 0:
            return max(time.time() - ago, 1)
    raise Invalid(f"{text[:100]!r} is no time. Write it like 12h, 03:10 or 2027-01-31T03:10.")


def parse_part(text: str) -> Part | None:
    """None if it does not name a run."""
    if (match := _RUN.fullmatch(text)) is None:
        return None
    if match[2] is None:
        return Part(match[1])
    since, dots, until = match[2].partition("..")
    if not dots:
        raise Invalid(f"Write a period as FROM..TO, as in {match[1]}@03:00..03:10.")
    part = Part(match[1], *(parse_moment(each) if each else 0 for each in (since, until)))
    if 0 < part.until <= part.since:
        raise Invalid(f"The period of {text[:100]!r} ends before it begins.")
    return part


def selector_with_run(run: str | None, flags: dict[str, Any]) -> Selector:
    """Takes the values of `selector_options` out of `flags`."""
    selector = selector_from(flags)
    if run is None:
        return selector
    if (match := _RUN.fullmatch(run)) is None or match[2] is not None:
        raise Invalid(
            f"{run[:100]!r} is no run's id. `profctl history` lists them, and --pid takes a pid."
        )
    if selector != Selector():
        raise Invalid("A run is one process. Give it without --pid, --job and --ranks.")
    return replace(selector, jobs=(run,))
