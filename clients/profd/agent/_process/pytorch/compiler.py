"""The agent's dealings with torch.compile. Nothing here imports `torch._dynamo`."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from profd.agent._shared.samples import Stack

_INDUCTOR = ("_inductor/compile_fx.py", "_inductor/async_compile.py", "_inductor/codecache.py")


def treat_as_no_op(kind: type) -> None:
    """Have dynamo treat context managers of this type as it treats `nullcontext`.

    Call it once `torch._dynamo` is imported.
    """
    builder: Any = sys.modules.get("torch._dynamo.variables.builder")
    with suppress(AttributeError, TypeError):  # an unknown torch makes a graph break instead
        nothing, type_match = builder.NullContextVariable, builder.GuardBuilder.TYPE_MATCH

        def wrap(self: Any, value: object) -> Any:
            self.install_guards(type_match)
            return nothing(source=self.source)

        for trace_numpy in (False, True):
            builder.VariableBuilder._type_dispatch_impl(trace_numpy)[kind] = wrap


def time_spent_ns() -> float:
    """A total that grows at the end of each compilation, by at least its duration."""
    phases = getattr(sys.modules.get("torch._dynamo.utils"), "cumulative_time_spent_ns", {})
    return float(sum(list(phases.values())))


def is_compiling(stack: Stack) -> bool:
    """Also looks at the stack, since backward compiles at its first call, outside the lock."""
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    files = (file for function, file, _ in stack if function != "<module>")  # not just importing
    return repr(lock).startswith("<locked") or any(file.endswith(_INDUCTOR) for file in files)
