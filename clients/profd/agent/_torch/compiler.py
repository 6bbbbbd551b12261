"""Teaches torch.compile that a scope object made outside compiled code does nothing in it."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any


def pass_over(kind: type) -> None:
    """Call once torch._dynamo is imported. It already does this for a plain `nullcontext`."""
    builder: Any = sys.modules.get("torch._dynamo.variables.builder")
    with suppress(AttributeError, TypeError):  # an unknown torch makes a graph break instead
        nothing, type_match = builder.NullContextVariable, builder.GuardBuilder.TYPE_MATCH

        def wrap(self: Any, value: object) -> Any:
            self.install_guards(type_match)
            return nothing(source=self.source)

        for trace_numpy in (False, True):
            builder.VariableBuilder._type_dispatch_impl(trace_numpy)[kind] = wrap
