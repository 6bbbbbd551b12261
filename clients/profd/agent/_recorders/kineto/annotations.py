"""Spans that enter Kineto: the agent's scopes and modules, and the job's `record_function`s.

A span that opens during one capture and closes during the next writes to freed memory. So every
open span is tracked here, and is closed before the recording thread leaves the profiler.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse
from operator import methodcaller
from typing import Any

import torch
from torch._C import _autograd as raw

from profd.agent._plan.request import Request
from profd.agent._process import guard, threads
from profd.agent._process.patches import Patches
from profd.agent._recorders.kineto.profiler import enabled_here
from profd.agent._recorders.kineto.scope_guard import RecordFunctionFast
from profd.agent._spans import span_log
from profd.agent._spans.scopes import CATEGORIES

# Kineto writes a quote as it is, turns a backslash into a slash, and drops names beyond ASCII.
_SURVIVES_KINETO = re.compile(r"(?!profd#)[ !#-\[\]-~]*\Z").match


class Span:
    __slots__ = ("close",)
    close: Callable[[], object]


class Annotations:
    def __init__(self, request: Request, log: span_log.SpanLog) -> None:
        self.thread = 0
        """The `threading` ident of the thread that is running the profiler."""
        self._log = log
        self._kinds = [kind for kind in CATEGORIES if kind in (request.scopes or CATEGORIES)]
        self._open: dict[Span, None] = {}
        self._record_functions: set[weakref.ref[Any]] = set()

    def track_record_functions(self, patches: Patches) -> None:
        patches.wrap(torch.autograd.profiler.record_function, "__enter__", self._wrap_enter)

    def open(self, name: int, kind: str) -> Span | None:
        """Begin a span in Kineto. That only works on the recording thread."""
        if threads.get_ident() != self.thread or not self._kinds:
            return None
        # A signal handler may raise between any two bytecodes. So the span is tracked before it
        # opens, one C call both opens it and stores its handle, and another closes that only once.
        span = Span()
        token, opened = f"profd#{name}", list[Any]()
        opening: Iterator[Any]
        if (kind or self._kinds[0]) == "user":
            opening = map(raw._record_function_with_args_enter, (token,))
            span.close = partial(list, map(raw._record_function_with_args_exit, opened))
        else:
            # It aborts on a name that is no str, and raises if a profiler starts while it is open.
            opening = filterfalse(methodcaller("__enter__"), (RecordFunctionFast(token),))
            span.close = partial(list, map(methodcaller("__exit__", None, None, None), opened))
        self._open[span] = None
        opened.extend(opening)
        return span

    def close(self, span: Span) -> None:
        if threads.get_ident() == self.thread and span in self._open:
            span.close()
            self._open.pop(span, None)

    def close_all(self) -> None:
        """On the recording thread, just before it leaves the profiler."""
        for span in reversed(list(self._open)):
            self.close(span)
        self.thread = 0
        for scope in [held() for held in list(self._record_functions)]:
            if scope is not None and scope.record is not None and scope.run_callbacks_on_exit:
                with torch._C.DisableTorchFunctionSubclass():  # closing twice is harmless
                    torch.ops.profiler._record_function_exit._RecordFunction(scope.record)

    def _wrap_enter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @guard.shield
        def entering(scope: Any) -> str | None:
            """Returns a token to record in place of a name that Kineto would mangle."""
            if not self.thread or not enabled_here():
                return None
            # A WeakSet's callback is Python, where what a signal handler raises would be lost.
            self._record_functions.add(weakref.ref(scope, self._record_functions.discard))
            if isinstance(scope.name, str) and not _SURVIVES_KINETO(scope.name):
                return f"profd#{self._log.name(scope.name, 'user_annotation')}"
            return None

        def __enter__(scope: Any) -> Any:
            token = None if torch.compiler.is_dynamo_compiling() else entering(scope)
            if token is None:
                return original(scope)
            name, scope.name = scope.name, token
            try:
                return original(scope)
            finally:
                scope.name = name

        return __enter__
