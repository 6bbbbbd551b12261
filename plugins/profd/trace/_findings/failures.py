"""Keeps an error in one part of the analysis from costing the trace, or the other parts."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import TypeVar

from profd.model.summary import Verdict
from profd.trace._model import printable

T = TypeVar("T")

CAUGHT: tuple[type[Exception], ...] = (Exception,)
"""The tests empty it, so that no error passes for a job without findings."""
UNJUDGED = Verdict(
    headline="Part of the analysis failed, so the cause is unknown.",
    advice="The trace itself is whole: look at its timeline, with `profctl open`.",
)
_MAX_MESSAGE = 200


class Failures:
    def __init__(self) -> None:
        self.warnings: list[str] = []

    def attempt(self, part: str, work: Callable[[], T], otherwise: T) -> T:
        try:
            return work()
        except CAUGHT as error:
            *_, place = traceback.extract_tb(error.__traceback__)
            self.warnings.append(
                printable(
                    f"profd failed to work out {part} ({type(error).__name__}: "
                    f"{str(error)[:_MAX_MESSAGE]}, at {os.path.basename(place.filename)}:"
                    f"{place.lineno}). Please report this"
                )
            )
            return otherwise
