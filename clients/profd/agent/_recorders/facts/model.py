"""What only the training thread can safely read: its modes, its optimizers, its modules' inputs."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch

from profd.agent._process import guard, stacks
from profd.agent._process.threads import get_ident
from profd.agent._recorders.facts import tensors
from profd.agent._recorders.python_calls import CallTracer
from profd.agent._steps import optimizers

_MAX_OPTIMIZERS, _MAX_PARAMETERS, _PARAMETERS_READ = 4, 300, 6
_CALLS_DESCRIBED, _INPUTS_DESCRIBED = 12, 3
_MAX_CALLS = 2000
_LOOP_CALLS = 8
_STEPS_WITH_SHAPES = 4
_MAX_HOOKS = 16
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_INSTRUCTIONS = {"float16": b"_fp16", "bfloat16": b"_bf16"}
"""How x86-64's flags for each type end."""


class Model:
    """It sees one step, or the shapes of a few. Whatever it cannot read is left out."""

    def __init__(self) -> None:
        self.done = False
        self.thread = 0
        self.has_no_steps = False
        """If so, the first module call stands for a step's start, on whichever thread."""
        self._settings: dict[str, Any] = {}
        self._optimizers: list[dict[str, Any]] = []
        self._inputs: dict[int, dict[str, Any]] = {}
        self._widest: dict[str, Any] = {}
        self._loss: dict[str, Any] = {}
        self._steps = 0
        self._calls: dict[int, int] = {}
        self._loops: dict[int, dict[str, Any]] = {}
        self._hooks: dict[str, int] = {}
        self._seen = 0
        self._updated: set[int] = set()
        """The ids of the optimizers' parameters."""
        self._values = {"updated_values": 0, "stray_values": 0}

    def on_boundary(self) -> None:
        """Call it as each recorded step begins."""
        self._steps += 1
        if self.thread:
            # With no optimizer, each step may be one token of a longer text.
            self.done |= bool(self._optimizers) or self._steps > _STEPS_WITH_SHAPES
            return
        self.thread = get_ident()
        _attempt(lambda: self._settings.update(_settings()))
        _attempt(self._describe_optimizers)

    def _describe_optimizers(self) -> None:
        living = optimizers.living()
        self._optimizers += map(_describe_optimizer, living[:_MAX_OPTIMIZERS])
        for optimizer in living if len(living) <= _MAX_OPTIMIZERS else ():
            for group in vars(optimizer)["param_groups"]:
                self._updated.update(map(id, group["params"]))

    def _count_gradients(self, module: Any) -> None:
        """Nothing clears the gradient of a parameter that no optimizer holds."""
        for parameter in filter(tensors.is_plain, vars(module)["_parameters"].values()):
            if id(parameter) in self._updated:
                self._values["updated_values"] += parameter.numel()
            elif parameter.requires_grad and parameter.is_leaf and parameter.grad is not None:
                self._values["stray_values"] += parameter.numel() * torch.is_grad_enabled()

    def _note_hooks(self, module: Any) -> None:
        """Each hook's function, with the most hooks of its kind that one module has."""
        for hooks in (vars(module)[kind] for kind in _HOOKS):
            for name in map(_function_name, islice(reversed(hooks.values()), _MAX_HOOKS)):
                if name in self._hooks or (name and len(self._hooks) < _MAX_HOOKS):
                    self._hooks[name] = max(self._hooks.get(name, 0), len(hooks))

    def before_call(self, module: Any, frame: FrameType, arguments: tuple[Any, Any]) -> None:
        if self.has_no_steps and not self.thread:
            self.on_boundary()
        if self.done or get_ident() != self.thread:
            return
        self._seen += 1
        self.done = self._seen >= _MAX_CALLS
        if id(module) in self._inputs:
            _attempt(lambda: _note_shape(self._inputs[id(module)], arguments))
        if self._steps > 1:
            return
        calls = self._calls[id(module)] = self._calls.get(id(module), 0) + 1
        if calls == 1 and self._updated and len(self._calls) <= _MAX_PARAMETERS:
            _attempt(lambda: self._count_gradients(module))
        if calls == 1 and len(self._calls) <= _MAX_PARAMETERS:
            _attempt(lambda: self._note_hooks(module))
        if calls == 1 and type(module) is torch.nn.Linear:
            _attempt(lambda: self._note_widest(module, arguments))
        if calls == 1 and len(self._calls) <= _CALLS_DESCRIBED:
            _attempt(lambda: self._inputs.update({id(module): _describe_call(module, arguments)}))
        elif calls == _LOOP_CALLS and len(self._loops) < _INPUTS_DESCRIBED:
            stack = {"stack": stacks.stack_of(self.thread)[-30:]}
            _attempt(
                lambda: self._loops.update({id(module): _describe_call(module, arguments) | stack})
            )

    def before_loss(self, logits: Any, targets: Any, ignored: Any) -> None:
        if not self._loss and get_ident() == self.thread:
            _attempt(lambda: self._loss.update(tensors.describe_loss(logits, targets, ignored)))

    def _note_widest(self, module: Any, arguments: tuple[Any, Any]) -> None:
        """The linear layer with the most outputs, which in a language model makes the logits."""
        outputs = vars(module)["out_features"]
        if type(outputs) is int and outputs >= self._widest.get("outputs", 0):
            shape = list(next(_tensors_in(arguments[0])).shape)
            self._widest = {"outputs": outputs, "shape": shape}

    def facts(self) -> dict[str, Any]:
        inputs = list(self._inputs.values())
        loops = [{**loop, "calls": self._calls[key]} for key, loop in list(self._loops.items())]
        for found in (*inputs, *loops, *self._optimizers):
            found["tensors"] = list(map(tensors.digest, found["tensors"]))
        return {
            **self._settings,
            **self._values,
            "emulated_type": _emulated_type(inputs),
            "widest_layer": self._widest,
            "loss": tensors.digest_loss(dict(self._loss)),
            "optimizers": self._optimizers,
            "calls": inputs,
            "loops": loops,
            "hooks": dict(self._hooks),
        }


def _emulated_type(calls: list[dict[str, Any]]) -> str:
    used = [call["autocast"] for call in calls]
    used += [tensor["dtype"] for call in calls for tensor in call["tensors"]]
    kind = next((each for each in used if each in _INSTRUCTIONS), "")
    if not kind:
        return ""
    with suppress(OSError), open("/proc/cpuinfo", "rb") as file:
        flags = next((line for line in file if line.startswith(b"flags")), b"")
        return kind if flags and _INSTRUCTIONS[kind] not in flags else ""
    return ""


def _attempt(read: Callable[[], object]) -> None:
    """A tracer would record the questions, and a torch function mode would see them."""

    def unseen() -> None:
        if not torch._C._is_tracing():
            with torch._C.DisableTorchFunction():
                read()

    guard.attempt(unseen)


def _settings() -> dict[str, Any]:
    return {
        "threads": torch.get_num_threads(),
        "deterministic": torch._C._get_deterministic_algorithms(),
        "mkldnn": torch._C._get_mkldnn_enabled() or not torch._C._has_mkldnn,
        "cudnn_benchmark": torch._C._get_cudnn_benchmark(),
        "tracer": _tracer(),
    }


def _tracer() -> str:
    """What the job has left on that taxes every allocation, line or call."""
    allocations, tools = sys.modules.get("_tracemalloc"), getattr(sys, "monitoring", None)
    if allocations and allocations.is_tracing():
        return "tracemalloc"
    if sys.gettrace():
        return "trace function"
    if torch.autograd.profiler._is_profiler_enabled is True:
        return "torch.profiler"
    profiled = tools and tools.get_tool(tools.PROFILER_ID)
    foreign = type(sys.getprofile()) not in (CallTracer, type(None))
    return "profile function" if profiled or foreign else ""


def _function_name(hook: Any) -> str:
    """As a stack has it. Only types are asked, so that none of the job's code runs."""
    if type(hook) is torch.nn.modules.module._WrappedHook:
        hook = hook.hook
    if type(hook) is partial:
        hook = hook.func
    if type(hook) is MethodType:
        hook = hook.__func__
    if type(hook) is not FunctionType:
        hook = vars(type(hook)).get("__call__")
    code = hook.__code__ if type(hook) is FunctionType else None
    return stacks.function_name(code) if code else ""


def _describe_optimizer(optimizer: Any) -> dict[str, Any]:
    groups = vars(optimizer)["param_groups"]
    parameters = chain.from_iterable(group["params"] for group in groups)
    plain = list(filter(tensors.is_plain, islice(parameters, _MAX_PARAMETERS)))
    sizes = [parameter.numel() for parameter in plain]
    by_type: Counter[object] = Counter()
    for parameter, size in zip(plain, sizes, strict=True):
        by_type[parameter.dtype] += size
    largest = sorted(range(len(plain)), key=sizes.__getitem__, reverse=True)[:_PARAMETERS_READ]
    return {
        "name": type(optimizer).__name__,
        "parameters": sum(len(group["params"]) for group in groups),
        "values": {str(kind).removeprefix("torch."): size for kind, size in by_type.items()},
        "fused": groups[0].get("fused") is True,
        "can_fuse": "fused" in groups[0],
        "foreach": groups[0].get("foreach") is True,
        "tensors": [tensors.describe(plain[at]) for at in largest],
    }


def _describe_call(module: Any, arguments: tuple[Any, Any]) -> dict[str, Any]:
    found = islice(_tensors_in((*arguments[0], *arguments[1].values())), _INPUTS_DESCRIBED)
    return {
        "module": type(module).__name__,
        "autocast": _autocast_type(),
        "tensors": list(map(tensors.describe, found)),
    }


def _note_shape(call: dict[str, Any], arguments: tuple[Any, Any]) -> None:
    """Of the module's first input, in its next few calls."""
    if len(shapes := call.setdefault("later_shapes", [])) < _LOOP_CALLS:
        shapes.append(list(next(_tensors_in((*arguments[0], *arguments[1].values()))).shape))


def _autocast_type() -> str:
    on = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return str(torch.get_autocast_dtype(on[0])).removeprefix("torch.") if on else ""


def _tensors_in(values: Any, depth: int = 2) -> Iterator[Any]:
    for value in islice(values, 16):
        if tensors.is_plain(value):
            yield value
        elif depth and type(value) in (tuple, list, dict):
            yield from _tensors_in(value.values() if type(value) is dict else value, depth - 1)
