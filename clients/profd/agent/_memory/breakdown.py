"""Adds up the parameters, gradients and optimizer state, each storage once."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

from profd.agent._memory import objects, sizes, skipping
from profd.agent._process import guard

_PARTS = ("parameters", "gradients", "optimizer")
_TURN_S = 0.005
_MAX_ITEMS = 200


class Breakdown:
    """Only the training thread may read gradients: backward replaces them without the GIL."""

    def __init__(self) -> None:
        self.is_done = False
        self._found: dict[str, dict[int, sizes.Storage]] = {part: {} for part in _PARTS}
        self._parameters = 0

    def on_step(self) -> None:
        """At the end of a step, while its gradients are there. A large model takes several."""
        if self.is_done:
            return
        deadline = monotonic() + _TURN_S
        with sizes.plain_torch():
            for at, (state, parameter) in enumerate(_parameters()):
                if at < self._parameters:
                    continue
                self._add("parameters", parameter)
                if sizes.tensor_field(parameter, "is_leaf"):  # or torch would warn
                    self._add("gradients", sizes.tensor_field(parameter, "grad"))
                self._add("optimizer", state.get(id(parameter)))
                self._parameters = at + 1
                if monotonic() > deadline:
                    return
        self.is_done = True

    def fields(self, parameters: dict[int, sizes.Storage]) -> dict[str, Any]:
        """For a `MemoryReport`. `parameters` are those that a walk found, frozen ones too."""
        found = self._found if self.is_done and self._parameters else {"parameters": {}}
        seen: dict[int, sizes.Storage] = {}
        totals = {}
        for part, storages in found.items():
            every = {**parameters, **storages} if part == "parameters" else storages
            totals[part] = sum(each[1] for key, each in every.items() if key not in seen)
            seen.update(every)
        on_host = sum(size for _, size, is_host in seen.values() if is_host)
        return {"tensors": totals, "host_tensor_bytes": on_host}

    def _add(self, part: str, value: object, depth: int = 2) -> None:
        if objects.base_of(value, sizes.types_of("torch._C", "TensorBase")):
            found = ((each[0], each) for each in sizes.storages(value))
            if not guard.attempt(partial(self._found[part].update, found)):
                skipping.skip(value)
        elif depth and (base := objects.base_of(value, (dict, list, tuple))):
            for _, item in objects.newest(value, base, _MAX_ITEMS):
                self._add(part, item, depth - 1)


def _parameters() -> Iterator[tuple[dict[int, Any], Any]]:
    """Each optimizer's, with its state by id: hashing a tensor runs Python."""
    hooks = sys.modules.get("profd.agent._steps.optimizers")  # it needs torch
    tensors = sizes.types_of("torch._C", "TensorBase")
    for optimizer in hooks.living() if hooks else ():
        fields = objects.namespace(optimizer)
        states, groups = fields.get("state"), fields.get("param_groups")
        if objects.base_of(states, (dict,)) and type(groups) is list:
            state = dict(zip(map(id, dict.keys(states)), dict.values(states), strict=True))  # type: ignore[arg-type]
            lists = (each.get("params") for each in groups if type(each) is dict)
            for parameter in (p for each in lists if type(each) is list for p in each):
                if objects.base_of(parameter, tensors):
                    yield state, parameter
