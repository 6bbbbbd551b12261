"""Turns module calls into spans for --modules, and into steps for a job with no optimizer."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from time import monotonic
from types import CodeType, FrameType
from typing import Any

import torch

from profd.agent._process import stacks
from profd.agent._process.threads import get_ident
from profd.agent._recorders.python_calls import CallTracer
from profd.agent._recorders.span_recorder import SpanRecorder
from profd.agent._spans.span_log import SpanLog
from profd.agent._steps.hand_updates import has_made_optimizer

_CALL_IMPL = torch.nn.Module._call_impl.__code__
_SEES_LOCALS = {"locals", "vars", "exec", "eval", "f_locals"}
_MIN_CALLS = 3
_MAX_CANDIDATES = 1000
_WAIT_FOR_OPTIMIZER_S = 5.0
_WAIT_FOR_KNOWN_OPTIMIZER_S = 30.0


class _Candidate:
    """A module that may be the model. Once it is freed, the next of its class takes its place."""

    def __init__(self, module: Any, thread: int) -> None:
        self.module, self._class, self._thread = weakref.ref(module), type(module), thread
        self.calls = 0

    def stands_for(self, module: Any, thread: int) -> bool:
        if type(module) is not self._class or thread != self._thread:
            return False
        living = self.module()
        return living is module or living is None


class ForwardSteps:
    """A step begins with each outermost call of one model, on one thread or on any."""

    def __init__(self, boundary: Callable[[], None], any_thread: bool = False) -> None:
        self._boundary = boundary
        self._any_thread = any_thread
        self._training_since: float | None = None
        self._wait_s = 0.0
        self._candidates: list[_Candidate] = []
        self._model: _Candidate | None = None
        self.seen = False
        """Some module has been called."""

    def before(self, module: Any, frame: FrameType, *_: object) -> None:
        thread = 0 if self._any_thread else get_ident()
        if self._model is not None and not self._model.stands_for(module, thread):
            return
        # Walk the frames: a depth counter would be wrong for calls that began before the capture.
        if any(outer.f_code is _CALL_IMPL for outer in stacks.walk_frames(frame)):
            return
        self.seen = True
        if model := self._model or self._count(module, thread):
            self._model, model.module = model, weakref.ref(module)
            self._boundary()

    def _count(self, module: Any, thread: int) -> _Candidate | None:
        """Count this call, and return the model if that settles which it is."""
        parameter = next(module.parameters(), None)
        if self._expects_optimizer(module):
            return None
        if len(self._candidates) > _MAX_CANDIDATES:
            self._candidates.clear()
        found = next((c for c in self._candidates if c.stands_for(module, thread)), None)
        if found is None:
            self._candidates.append(found := _Candidate(module, thread))
        found.module = weakref.ref(module)
        found.calls += 1
        # A loss or an activation may be called many times in one iteration of the model.
        return found if found.calls >= _MIN_CALLS * (1 if parameter is not None else 10) else None

    def _expects_optimizer(self, module: Any) -> bool:
        """Whether this call may be one of several in a step, as a microbatch is.

        Once any module trains, none is taken for the model: the others may be its frozen parts.
        """
        if self._wait_s < _WAIT_FOR_KNOWN_OPTIMIZER_S and torch.is_grad_enabled():
            trained = next((each for each in module.parameters() if each.requires_grad), None)
            # A pipeline runs all its forwards before any backward, so it has no gradient yet.
            if trained is not None and module.training and has_made_optimizer():
                self._wait_s = _WAIT_FOR_KNOWN_OPTIMIZER_S
            elif trained is not None and trained.is_leaf and trained.grad is not None:
                self._wait_s = _WAIT_FOR_OPTIMIZER_S
        if not self._wait_s:
            return False
        self._training_since = self._training_since or monotonic()
        return monotonic() - self._training_since < self._wait_s


class ModuleSpans:
    """Names each call by the module's path in its model."""

    def __init__(self, log: SpanLog, spans: SpanRecorder) -> None:
        self._log = log
        self._spans = spans
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._names: dict[str, int] = {}
        self._builds: dict[str, dict[int, int]] = {}

    def before(self, module: Any, frame: FrameType, *_: object) -> Callable[[], None] | None:
        if not self._spans.active:
            return None
        path = self._path(module) or self._find_path(module, frame)
        name = self._names.get(path)
        if name is None:
            kind = {"class": type(module).__name__}
            name = self._names[path] = self._log.name(path, "nn_module", kind)
        span = self._spans.open_span(name)
        return lambda: self._spans.close_span(span)

    def _path(self, module: Any) -> str:
        reference, path = self._paths.get(id(module), (None, ""))
        return path if reference is not None and reference() is module else ""

    def _find_path(self, module: Any, frame: FrameType) -> str:
        for root in (*_enclosing_modules(frame), module):
            if not self._path(root):
                for path, inner in root.named_modules(prefix=self._name_of_model(root)):
                    if not self._path(inner):
                        self._paths[id(inner)] = (weakref.ref(inner), path)
        return self._path(module) or type(module).__name__

    def _name_of_model(self, root: Any) -> str:
        """Models of one class share a name only if they have the same layers."""
        name = type(root).__name__
        build = hash(tuple((path, type(inner).__name__) for path, inner in root.named_modules()))
        known = self._builds.setdefault(name, {})
        number = known.setdefault(build, len(known) + 1)
        return name if number == 1 else f"{name}#{number}"


def _enclosing_modules(frame: FrameType) -> list[Any]:
    """The modules whose `forward` or `training_step` is on the stack, outermost first."""
    found = []
    for outer in stacks.walk_frames(frame):
        code = outer.f_code
        # Reading f_locals keeps the frame's values alive, so leave long-lived frames alone.
        method = code.co_name in ("forward", "training_step") and code.co_varnames[:1] == ("self",)
        if method and _can_read_locals(code):
            found.append(outer.f_locals.get("self"))
    return [owner for owner in reversed(found) if isinstance(owner, torch.nn.Module)]


def _can_read_locals(code: CodeType) -> bool:
    """Whether reading a frame's `f_locals` leaves the job's variables alone.

    Before Python 3.13 it overwrites the dict that `locals()` gave the job. It also has the job's
    next trace or profile function write old values back into the frame's closure variables.
    """
    if sys.version_info >= (3, 13):
        return True
    traced = sys.gettrace() or not isinstance(sys.getprofile(), (CallTracer, type(None)))
    shared = code.co_cellvars or code.co_freevars
    return not (traced and shared) and _SEES_LOCALS.isdisjoint(code.co_names)
