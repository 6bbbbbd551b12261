"""Finds patterns in the order of the forward's operators, by spelling each with a letter."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from profd.trace._analysis.account import Account
from profd.trace._analysis.calls import Calls

VIEWS = (
    "view|reshape|_unsafe_view|t|transpose|permute|(un)?squeeze|expand(_as)?|slice|narrow|detach"
    "|contiguous|(un)?flatten|to|type_as|size|numpy_T|mT|alias|chunk|split|unbind|lift_fresh"
)
"""These do no arithmetic, and stand between any two that do."""


class Spelling:
    def __init__(self, account: Account, letters: Mapping[str, str]) -> None:
        """`letters` go by patterns of names. A space leaves one out, and all others are "#"."""

        def letter(name: str) -> str:
            found = (
                own for own, names in letters.items() if re.fullmatch(f"aten::({names})_?", name)
            )
            return next(found, "#")

        calls, callees = account.forward, account.rank.callees
        used, index = np.unique(calls.callee, return_inverse=True)
        codes = np.array([ord(letter(callees[at].name)) for at in used.tolist()], np.uint8)[index]
        self._calls = calls.take(codes != ord(" "))
        self.text = codes[codes != ord(" ")].tobytes().decode()

    def find(self, pattern: str) -> tuple[Calls, int]:
        """The operators in all matches, or in their first group, and the number of matches."""
        chosen, count = np.zeros(len(self.text), np.bool_), 0
        for match in re.finditer(pattern, self.text):
            count += 1
            chosen[slice(*match.span(1 if match.groups() else 0))] = True
        return self._calls.take(chosen), count
