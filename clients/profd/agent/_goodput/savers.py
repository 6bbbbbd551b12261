"""Finds the job's functions that save a checkpoint, by the names that their code uses.

`pickle.dump` is written in C and so is on no stack, and the wait for an upload or an fsync may be
far longer than the `torch.save` before it.
"""

from __future__ import annotations

from profd.agent._goodput.evidence import Frame
from profd.agent._process import stacks
from profd.agent._shared.paths import is_library

_CALLS = ({"torch", "save"}, {"pickle", "dump"}, {"save_file"}, {"save_pretrained"})
_DEPTH = 6
_MAX_FUNCTIONS = 1000


class Savers:
    def __init__(self) -> None:
        self._saves: dict[tuple[str, str], bool] = {}

    def look(self, ident: int, stack: stacks.Stack) -> None:
        """Call it while that thread is still on this stack. It reads each function only once."""
        own = next((f[:2] for f in stack[: -_DEPTH - 1 : -1] if not is_library(f[1])), None)
        if own is None or own in self._saves or len(self._saves) >= _MAX_FUNCTIONS:
            return
        if (names := stacks.names_used(ident, *own)) is not None:
            self._saves[own] = any(call.issubset(names) for call in _CALLS)

    def saves(self, frame: Frame) -> bool:
        return self._saves.get(frame[:2], False)
