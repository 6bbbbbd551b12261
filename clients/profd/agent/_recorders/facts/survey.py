"""Gathers one capture's facts, which become one line of its span log. See docs/dev/formats.md."""

from __future__ import annotations

import os
import sys
from itertools import pairwise
from time import monotonic_ns
from typing import Any

import torch

from profd.agent._process import limits
from profd.agent._process.patches import Patches
from profd.agent._process.pytorch import compilations
from profd.agent._recorders import module_calls
from profd.agent._recorders.facts.code import Code
from profd.agent._recorders.facts.model import Model
from profd.agent._recorders.facts.usage import Usage
from profd.agent._recorders.sampling.sampler import Sampler
from profd.agent._steps import gauges, loaders
from profd.agent._steps.cpu_curve import CpuCurve
from profd.agent._steps.history import History

_HISTORY_STEPS = 1000
_MAX_GRAPH_BREAKS = 5


class Survey:
    """The link thread calls all of this, except for `model.on_boundary` and `finish`."""

    def __init__(self) -> None:
        self.model = Model()
        self.facts: dict[str, Any] = {}
        self.of_the_model: dict[str, Any] = {}
        """The part of the last `finish` that takes a step to see."""
        self._usage: Usage | None = None
        self._cpu, self._began = CpuCurve(), 0
        self._probe = Patches()
        self._code = Code()

    def note_history(self, history: History) -> None:
        self._cpu = history.cpu
        self.facts["memory_curve"] = history.memory.columns()
        marks = history.marks(history.count, _HISTORY_STEPS + 1)  # `steps` makes many objects
        self.facts["history"] = {
            "last_step": marks[-2][0] if len(marks) > 1 else 0,
            "duration_us": [(b[1] - a[1]) // 1000 for a, b in pairwise(marks)],
            "gc_us": [(b[3] - a[3]) // 1000 for a, b in pairwise(marks)],
        }

    def install(self, patches: Patches) -> None:
        patches.on_undo(self._probe.undo)
        loaders.note_settings(patches, self.facts.setdefault("loaders", {}))
        # Compiled code must not be given any reason to recompile.
        if not compilations.recent():
            module_calls.observe(self._probe, self.model.before_call)
            module_calls.observe_loss(self._probe, self.model.before_loss)

    def measure(self, tid: int) -> None:
        """Count what the job gets from its machine from now on. `tid` is the recording thread's."""
        self._usage = self._usage or Usage(tid)
        self._began = self._began or monotonic_ns()
        self._cpu.add(tid, monotonic_ns() - self._began)

    def poll(self) -> None:
        """While the window is open."""
        if torch.is_anomaly_enabled():  # it is global, and may be on for only a part of the step
            self.facts["anomaly_mode"] = True
        self._code.note_running(self.model.thread)
        if self.model.done:
            self._probe.undo()

    def finish(self, counted_steps: bool) -> dict[str, Any]:
        """Without `counted_steps`, the window's steps cannot be compared with the history's."""
        if not counted_steps and "history" in self.facts:
            self.facts["history"].update(duration_us=[], gc_us=[], interrupted=True)
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        breaks = list(dict(counters.get("graph_break", {})))[:_MAX_GRAPH_BREAKS]
        seen_loaders = list(self.facts.get("loaders", {}).values())
        self.of_the_model = {**self.model.facts(), "loaders": seen_loaders}
        return {
            **self.facts,
            **self.of_the_model,
            "code": self._code.facts(),
            "usage": self._usage.lap() if self._usage else {},
            "cpu_curve": self._cpu.columns(),
            "timed_samples": Sampler.gil is not None,
            "local_ranks": limits.ranks_on_host(os.environ),
            "memory_bytes": gauges.resident_bytes(),
            "compilations": compilations.recent(with_backward=True),
            "graph_breaks": [str(reason).strip().partition("\n")[0][:200] for reason in breaks],
        }
