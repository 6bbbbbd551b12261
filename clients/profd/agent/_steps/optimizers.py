"""Steps from optimizers: one for each iteration, however many updates that makes."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from profd.agent._process import guard, import_hooks, stacks
from profd.agent._process.pytorch.autograd import in_backward
from profd.agent._process.pytorch.probes import probe_for_good
from profd.agent._steps.hand_updates import HandUpdates
from profd.agent._steps.iterations import Iterations

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda self: None).__code__
_STEADY_AFTER = 3
_NONE = type(None)  # calling it gives None, like a dead weak reference
_FRAMES_SEARCHED = 16  # ZeRO's step is 3 frames above its inner optimizer's

_known: dict[int, tuple[weakref.ref[Any], int]] = {}
"""The optimizers that have stepped, by id, each with the id of its first parameter."""


def living() -> list[Any]:
    found = (reference() for reference, _ in list(_known.values()))
    return [optimizer for optimizer in found if optimizer is not None]


class OptimizerSteps:
    def __init__(self, boundary: Callable[[str], None], fast_path: Callable[[], bool]) -> None:
        """`fast_path` ends a step or returns False. It must be `uncompiled`."""
        self._boundary = boundary
        self._steady: Callable[[], object] = _NONE
        """A weak reference to the optimizer that alone has ended each of the last few steps."""
        self._streak = (0, 0)
        self._iterations = Iterations()
        self._updates = 0
        self._updated_in_backward = False
        self._watching_backward = False
        # While there is no optimizer, the fast path applies only to a job that calls `step`.
        self._hand_updates = HandUpdates(partial(boundary, "backward"), is_manual=fast_path)
        # One permanent hook: adding or removing one while the job is stepping raises in the job.
        _isolate_existing_hooks()
        register_optimizer_step_post_hook(self._hook(fast_path))
        # A probe takes milliseconds to make, so it waits for the first optimizer's import of this.
        import_hooks.when_imported("torch._dynamo", guard.shield(self._probe_scaler))

    def _probe_scaler(self) -> None:
        probe_for_good(torch.amp.GradScaler, "_maybe_opt_step", self._before_scaled, 2)

    def _hook(self, fast_path: Callable[[], bool]) -> Callable[[Any, object, object], None]:
        """The hook makes few calls: the CPU's caches are cold, so each costs microseconds."""
        after_update = guard.shield(self._after_update)

        @guard.opaque
        def hook(optimizer: Any, args: object, kwargs: object) -> None:
            self._updates += 1
            if self._steady() is not optimizer or not fast_path():
                after_update(optimizer)

        return hook

    def _after_update(self, optimizer: Any) -> None:
        (last, times), self._streak, self._steady = self._streak, (0, 0), _NONE
        if in_backward():
            self._watch_backward()
        elif not _inside_another_step() and self._count(optimizer):
            self._streak = (id(optimizer), times + 1 if last == id(optimizer) else 1)
            if self._streak[1] >= _STEADY_AFTER:
                self._steady = _known[id(optimizer)][0]

    def _count(self, optimizer: Any) -> bool:
        """Count an update, and return whether it ended a step."""
        key = id(optimizer)
        known = _known.get(key)
        if known is None or known[0]() is not optimizer:
            self._register(optimizer)
        if ended := self._iterations.ends_iteration(key):
            self._boundary("optimizer")
        return ended

    def _register(self, optimizer: Any) -> None:
        """A new optimizer takes the place of one that is gone or had the same parameters."""
        self._hand_updates.stop()
        groups = getattr(optimizer, "param_groups", None) or [{}]
        first = id(next(iter(groups[0].get("params", ())), optimizer))
        for key, (reference, parameter) in list(_known.items()):
            if reference() is None:
                del _known[key]
            if reference() is None or parameter == first:
                self._iterations.replace(key, id(optimizer))
        _known[id(optimizer)] = (weakref.ref(optimizer), first)

    def _watch_backward(self) -> None:
        """Updates inside backward come one per parameter: the step ends when backward does."""
        self._updated_in_backward = True
        if not self._watching_backward:
            self._watching_backward = True
            self._hand_updates.stop()  # first, as a function takes only one probe
            probe_for_good(torch.autograd, "_engine_run_backward", lambda: self._after_backward, 0)
            self._updated_in_backward = False  # this backward began without the probe
            self._boundary("backward")

    def _after_backward(self, succeeded: bool) -> None:
        if succeeded and self._updated_in_backward and not in_backward():
            self._updated_in_backward = False
            if self._iterations.ends_iteration(0):
                self._boundary("backward")

    def _before_scaled(self, scaler: Any, optimizer: Any) -> Callable[[bool], None]:
        return partial(self._after_scaled, optimizer, self._updates)

    def _after_scaled(self, optimizer: Any, updates_before: int, succeeded: bool) -> None:
        """An update that GradScaler skips still ends an iteration."""
        if succeeded and self._updates == updates_before:
            self._streak, self._steady = (0, 0), _NONE
            while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
                optimizer = inner  # a plain wrapper, as Accelerate's and Lightning's are
            self._count(optimizer)


def _isolate_existing_hooks() -> None:
    """An attach may come while the job iterates over its global hooks, and adding one would raise.

    So the job's hooks keep their dict, which their handles also point to, and torch gets a new one.
    """
    module: Any = sys.modules[Optimizer.__module__]
    if existing := module._global_optimizer_post_hooks:
        hooks = {key: _ExistingHook(existing, key) for key in list(existing)}
        module._global_optimizer_post_hooks = OrderedDict(hooks)


class _ExistingHook:
    """Stands for a hook of the job's until its handle removes it."""

    def __init__(self, hooks: dict[int, Any], key: int) -> None:
        self._hooks, self._key = hooks, key

    @property
    @guard.uncompiled
    def __call__(self) -> Any:
        """As a property, it has returned before the job's hook runs, and so adds no frame."""
        return self._hooks.get(self._key, "".format)


def _inside_another_step() -> bool:
    """Whether this update is part of a larger one: ZeRO's, a wrapper's or a subclass's."""
    frames = islice(stacks.walk_frames(sys._getframe(2)), _FRAMES_SEARCHED)
    return sum(frame.f_code is _STEP_WRAPPER for frame in frames) > 1
