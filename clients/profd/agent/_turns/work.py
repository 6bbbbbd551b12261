"""What each step computes: its loss, and how much input it takes."""

from __future__ import annotations

from collections import Counter
from functools import cache
from types import FrameType
from typing import Any

import torch

from profd.agent._process import guard
from profd.agent._process.patches import Patches
from profd.agent._process.pytorch.autograd import in_backward
from profd.agent._process.pytorch.probes import Probe
from profd.agent._recorders import module_calls
from profd.agent._recorders.facts.tensors import is_plain

_NODES_SEARCHED = 500
_watching: Work


class Work:
    """A step's loss is the sum of the scalars that it calls `backward` on."""

    def __init__(self) -> None:
        self._wants_losses = True
        self._losses: list[list[Any]] = [[]]
        self._unscaled: list[Any] = []
        self._precision = ""
        self._patches: Patches | None = None
        self._first_module = 0
        self._batch: Counter[str] = Counter()
        self.watch(batches=False, losses=True)

    def watch(self, batches: bool, losses: bool) -> None:
        global _watching
        self._wants_losses, _watching = losses, self
        for probe in _probes():
            probe.switch(lambda: losses)
        if self._patches is not None:
            self._patches.undo()
        self._patches = Patches() if batches else None
        if self._patches is not None:
            module_calls.observe(self._patches, self._before_module)

    def stop(self) -> None:
        self.watch(batches=False, losses=False)

    def end_step(self) -> None:
        if self._wants_losses:
            self._losses.append([])

    def take(self) -> dict[str, Any]:
        """Since the last call. A loss is text, as JSON has no NaN."""
        ended, batch = self._losses[:-1], self._batch
        self._losses, self._batch = [[]], Counter()
        with torch._C.DisableTorchFunction():
            losses = [repr(sum(map(float, parts))) if parts else "" for parts in ended]
        return {"losses": losses, "precision": self._precision, "batch": batch}

    def before_scale(self, outputs: Any) -> None:
        self._unscaled = _copy_scalars(outputs)

    def before_backward(self, outputs: Any) -> None:
        if not in_backward():  # or it is a checkpoint's
            self._losses[-1] += self._unscaled or _copy_scalars(outputs)
            self._unscaled = []
            self._precision = self._precision or _precision(_tensors(outputs))

    def _before_module(self, module: Any, _: FrameType, arguments: tuple[Any, Any]) -> None:
        if torch.is_grad_enabled() and self._first_module in (0, id(module)) and not in_backward():
            guard.attempt(lambda: self._count(module, [*arguments[0], *arguments[1].values()]))

    def _count(self, module: Any, given: list[Any]) -> None:
        with torch._C.DisableTorchFunction():
            for first in [each for each in _tensors(given) if each.dim()][:1]:
                self._first_module = id(module)
                self._batch["samples"] += len(first) if first.dim() > 1 else 1
                self._batch["values"] += first.numel()
                if first.dtype in (torch.int64, torch.int32) and first.dim() == 2:
                    self._batch["tokens"] += first.numel()


@cache
def _probes() -> tuple[Probe, ...]:
    """They take milliseconds to make, so a forked worker keeps its parent's."""
    return (
        Probe(torch.autograd.backward, lambda outputs: _watching.before_backward(outputs)),
        Probe(torch.amp.GradScaler.scale, lambda _, outputs: _watching.before_scale(outputs), 2),
    )


def _tensors(given: Any) -> list[Any]:
    return list(filter(is_plain, given if type(given) in (list, tuple) else [given]))


def _copy_scalars(outputs: Any) -> list[Any]:
    """A graph's next replay overwrites its outputs, and to read one now would wait for it."""
    found: list[Any] = []

    def copy() -> None:
        with torch._C.DisableTorchFunction():
            for each in _tensors(outputs):
                if each.numel() == 1 and each.is_floating_point():
                    if each.is_cpu:
                        found.append(each.detach().item())
                    elif each.is_cuda and not torch.cuda.is_current_stream_capturing():
                        found.append(each.detach().clone())

    guard.attempt(copy)
    return found


def _precision(outputs: list[Any]) -> str:
    """The coarsest arithmetic that the loss may have come from: "half", "tf32" or "float"."""
    nodes = list(filter(None, (each.grad_fn for each in outputs)))
    on_device = any(each.is_cuda for each in outputs)
    for node in nodes:  # it grows
        types = {each.dtype for each in getattr(node, "_input_metadata", ())}
        is_opaque = on_device and node.name().startswith("Compiled")
        if is_opaque or types & {torch.float16, torch.bfloat16}:
            return "half"
        if len(nodes) < _NODES_SEARCHED:
            nodes += [edge[0] for edge in node.next_functions if edge[0] and edge[0] not in nodes]
    return "tf32" if on_device else "float"
