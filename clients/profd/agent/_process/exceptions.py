"""Describes an exception as fields of an `ExitNote` message, without running the job's code."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

from profd.agent._process import stacks
from profd.agent._shared.installed import marked
from profd.agent._shared.paths import AGENT_FILES, is_library
from profd.agent._shared.samples import Stack

_MAX_MESSAGE = 1000
_MAX_CHAIN = 8
_MAX_DEPTH = 2000
_MAX_QUOTED = 50_000
_TRACEBACK = "Traceback (most recent call last):\n"
_QUOTED_FRAME = r'(?m)^  File "([^"\n]+)", line (\d{1,9}), in (\S+)$'


def describe(error: BaseException) -> dict[str, Any]:
    """The exception, and the first one of its chain, which is often the real cause."""
    first = error
    for _ in range(_MAX_CHAIN):
        first = _before(first) or first
    exception, place = _read(error)
    fields = {"exception": exception, "frames": place}
    if first is not error:
        fields["first_exception"], fields["first_frames"] = _read(first)
    return fields


def frames(place: Iterable[tuple[FrameType, int]], more: Stack = ()) -> list[dict[str, Any]]:
    codes = ((frame.f_code, line or 0) for frame, line in place)
    stack = ((stacks.function_name(c), c.co_filename, line) for c, line in codes)
    return stacks.frames(tuple(f for f in (*stack, *more) if not f[1].startswith(AGENT_FILES)))


def shortened(text: str) -> str:
    """A long message keeps both ends, since a quoted traceback has its point last."""
    half = _MAX_MESSAGE // 2
    return text if len(text) <= _MAX_MESSAGE else f"{text[:half]} … {text[-half:]}"


def _before(error: BaseException) -> BaseException | None:
    if type(error).__name__ in ("ExceptionGroup", "BaseExceptionGroup"):
        return next(iter(getattr(error, "exceptions", ())), None)
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None if isinstance(earlier, StopIteration | GeneratorExit) else earlier


def _read(error: BaseException) -> tuple[str, list[dict[str, Any]]]:
    """torch quotes a worker's traceback in its own message, and the frames go on there."""
    text = _message(error)
    _, has_quote, quote = text[-_MAX_QUOTED:].rpartition(_TRACEBACK)
    quoted = re.findall(_QUOTED_FRAME, quote) if has_quote else []
    more = tuple((function, file, int(line)) for file, line, function in quoted)
    headline = f"{type(error).__name__}: {shortened(text)}".removesuffix(": ")
    return headline, frames(islice(walk(error), _MAX_DEPTH), more)


def walk(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    entry = error.__traceback__
    while entry is not None:
        yield entry.tb_frame, entry.tb_lineno
        entry = entry.tb_next


def _message(error: BaseException) -> str:
    """A `__str__` of the job's may print or log, so its plain arguments stand in for it."""
    try:
        if any(map(_has_own_text, (error, *error.args))):
            return ", ".join(str(each) for each in error.args if type(each) in (str, int, float))
        return str(error).strip()
    except Exception:
        return ""


def _has_own_text(value: object) -> bool:
    codes = (
        getattr(each, "__code__", None) for each in (type(value).__str__, type(value).__repr__)
    )
    return any(code is not None and not is_library(marked(code.co_filename)) for code in codes)
