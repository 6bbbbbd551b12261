"""Steps of a loop that has no optimizer, and updates its weights by hand.

Such an update calls nothing that could be watched, but the loop then clears its gradients. So a
step ends with each backward pass that finds them cleared, and accumulation gives one step.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from profd.agent._process import guard
from profd.agent._process.pytorch.autograd import in_backward
from profd.agent._process.pytorch.probes import Probe

_FIRST_CALLED = "_tensor_or_tensors_to_tuple"
"""A helper that `backward` calls before it runs anything of the job's."""
_NODES_SEARCHED = 64
_PATIENCE = 32
"""In backward passes."""


def has_made_optimizer(kind: type = torch.optim.Optimizer) -> bool:
    """torch marks the `step` of an optimizer's class when it makes the first instance."""
    if getattr(vars(kind).get("step"), "hooked", False):
        return True
    return any(map(has_made_optimizer, type.__subclasses__(kind)))


class HandUpdates:
    def __init__(self, end_step: Callable[[], None], is_manual: Callable[[], bool]) -> None:
        self._end_step, self._is_manual = end_step, is_manual
        self._probe: Probe | None = None
        self._weight = 0
        """The id of the one that is followed. `swap_tensors` would refuse it with a weakref."""
        self._gradient: object = None
        """Its state after the last backward pass."""
        self._passes_without_step = 0
        self._sees_clearing = self._is_counting = self._is_stopped = False
        _before_first_backward(guard.shield(self._start))

    def stop(self) -> None:
        """For good, as something else counts the steps."""
        self._is_stopped = True
        if self._probe is not None:
            self._probe.switch(lambda: False)

    def _start(self) -> None:
        if not (self._is_stopped or has_made_optimizer()):
            self._probe = Probe(torch.autograd.graph._engine_run_backward, self._before, 3)
            self._probe.switch(lambda: not self._is_stopped)

    def _before(self, outputs: Any, _: object, options: Any) -> Callable[[bool], None] | None:
        if self._is_stopped or has_made_optimizer() or self._is_manual():
            self.stop()
            return None
        if in_backward() or not options.get("accumulate_grad"):  # a checkpoint, or `autograd.grad`
            return None
        with torch._C.DisableTorchFunction():
            if (weight := _nearest_weight(outputs)) is None:
                return None
            ends_step = self._begins_iteration(id(weight), _gradient_of(weight))
        if ends_step and not self._is_counting:
            self._is_counting = True
            self._end_step()  # the first iteration's: one backward pass alone is no loop
        return partial(self._after, weight, ends_step)

    def _begins_iteration(self, weight: int, gradient: object) -> bool:
        self._passes_without_step += 1
        is_overdue = self._passes_without_step > _PATIENCE
        if weight != self._weight:  # another network of this loop, or one that has replaced it
            if is_overdue or not self._weight:
                self._weight, self._passes_without_step, self._sees_clearing = weight, 0, False
            return False
        if gradient is None or gradient != self._gradient:
            self._passes_without_step, self._sees_clearing = 0, True
            return True
        return is_overdue and not self._sees_clearing  # `grad.data.zero_()` leaves no trace

    def _after(self, weight: Any, ends_step: bool, succeeded: bool) -> None:
        if id(weight) == self._weight:
            with torch._C.DisableTorchFunction():
                self._gradient = _gradient_of(weight)
        if succeeded and ends_step:
            self._end_step()


def _before_first_backward(callback: Callable[[], object]) -> None:
    """A probe takes milliseconds to make, so a job with an optimizer must never get one."""
    names = vars(torch.autograd)
    if (original := names.get(_FIRST_CALLED)) is None:
        return

    @guard.opaque
    def once(*args: Any) -> Any:
        if names[_FIRST_CALLED] is once:
            names[_FIRST_CALLED] = original
            callback()
        return original(*args)

    names[_FIRST_CALLED] = once


def _nearest_weight(outputs: Any) -> Any:
    """A parameter, or a plain tensor that has been changed in place, as an input has not."""
    nodes = [getattr(output, "grad_fn", None) for output in outputs[:1]]
    for node in filter(None, nodes):  # it grows
        if type(node).__name__ == "AccumulateGrad":
            if isinstance(leaf := node.variable, torch.nn.Parameter) or leaf._version:
                return leaf
        elif len(nodes) < _NODES_SEARCHED:
            nodes += [edge[0] for edge in node.next_functions]
    return None


def _gradient_of(weight: Any) -> object:
    """What changes if it is replaced or zeroed. Its values may be on a device, and are not read."""
    gradient = weight.grad if weight.is_leaf else None
    return None if gradient is None else (gradient._cdata, gradient._version)
