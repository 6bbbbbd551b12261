"""Notifies observers of each eager `nn.Module` call, by a probe that torch.compile never sees.

Global module hooks would make torch.compile warn and recompile. So would removing this probe, if it
had been there during a compilation. It is therefore taken out while anything compiles.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any

import torch

from profd.agent._process import guard, import_hooks
from profd.agent._process.patches import Patches
from profd.agent._process.pytorch import features
from profd.agent._process.pytorch.probes import Probe

Observer = Callable[[Any, FrameType, "tuple[Any, Any]"], "Callable[[], None] | None"]
"""Takes the module, a frame inside its call, and the call's positional and keyword arguments.

It may return something to run after the call.
"""

_GUARDED = (
    "Module calls are not recorded, because that would make torch.compile recompile: "
    "a compiled module overrides __call__."
)
_NO_SOURCE = (
    "Module calls are not recorded: the source of torch's Module.__call__ is missing, "
    "or has changed since the job imported it."
)

_observers: list[Observer] = []
_loss_observers: list[Callable[[Any, Any, Any], None]] = []
_compiling = False


def observe(patches: Patches, observer: Observer) -> str:
    """Add an observer until `patches` is undone, and return why it will not be called, if so.

    Only the link thread may call this. The newest observer is called first.
    """
    if problem := features.problem(features.MODULE_CALLS):
        return f"Module calls are not recorded, as {problem}."
    probe = _probe()
    _observers.insert(0, observer)
    patches.on_undo(partial(_remove, _observers, observer))
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is not None and not getattr(dynamo.__spec__, "_initializing", False):
        _track_compilations()
    _apply()
    return _NO_SOURCE if not probe.works else _GUARDED if probe.guarded else ""


def observe_loss(patches: Patches, observer: Callable[[Any, Any, Any], None]) -> None:
    """After `observe`: have it told the logits, targets and ignored index of `cross_entropy`."""
    code = getattr(torch.nn.functional.cross_entropy, "__code__", None)  # a library may replace it
    if _observers and code and code.co_filename == torch.nn.functional.__file__:
        _loss_probe()
        _loss_observers.append(observer)
        patches.on_undo(partial(_remove, _loss_observers, observer))
        _apply()


@cache
def _loss_probe() -> Probe:
    def before(logits: Any, targets: Any, _weight: Any, _average: Any, ignored: Any) -> None:
        for observer in _loss_observers[:]:
            observer(logits, targets, ignored)

    return Probe(torch.nn.functional.cross_entropy, before, arguments=5)


@cache
def _probe() -> Probe:
    """The rest of this module runs on many threads, but only once `observe` has made the probe."""
    return Probe(torch.nn.Module._wrapped_call_impl, _before, arguments=3)


def _remove(observers: list[Any], observer: object) -> None:
    observers.remove(observer)
    _apply()


def _apply() -> None:
    probe = _probe()
    probe.switch(lambda: bool(_observers) and not (_compiling or probe.guarded))
    if _loss_probe.cache_info().currsize:
        loss = _loss_probe()
        loss.switch(lambda: bool(_loss_observers) and not (_compiling or loss.guarded))


def _before(module: Any, args: Any, kwargs: Any) -> Callable[[bool], None] | None:
    # The frame is kept in no variable of its own: that cycle would keep the call's tensors alive.
    afterwards = []
    for observer in _observers[:]:
        if after := observer(module, sys._getframe(), (args, kwargs)):
            afterwards.append(after)
    return partial(_after, afterwards) if afterwards else None


def _after(afterwards: list[Callable[[], None]], succeeded: bool) -> None:
    for after in reversed(afterwards):
        after()


@guard.shield
def _set_compiling(running: bool, *_: object) -> None:
    global _compiling
    _compiling = running
    _apply()


_STARTED, _ENDED = partial(_set_compiling, True), partial(_set_compiling, False)


def _track_compilations() -> None:
    """Register with dynamo again for each capture: `torch._dynamo.reset` drops callbacks."""
    global _compiling
    dynamo: Any = sys.modules["torch._dynamo"]
    handler, lock = dynamo.callback_handler, dynamo.convert_frame.compile_lock
    if _STARTED not in handler.start_callbacks:
        handler.register_start_callback(_STARTED)
        handler.register_end_callback(_ENDED)
    _compiling = not lock.acquire(blocking=False)
    if not _compiling:
        lock.release()


@guard.shield
def _compiler_imported() -> None:
    if _observers:
        _track_compilations()


import_hooks.when_imported("torch._dynamo", _compiler_imported)
