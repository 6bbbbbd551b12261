"""Chooses between the ring and Kineto for each capture."""

from __future__ import annotations

from profd.agent._plan.request import Request
from profd.agent._process.pytorch import destructors, features
from profd.agent._recorders.kineto import gpu
from profd.agent._recorders.kineto.recorder import KinetoBackend
from profd.agent._recorders.recorder import Recorder
from profd.agent._recorders.ring.flight_recorder import FlightRecorder
from profd.agent._recorders.ring.recorder import KinetoWithRing, RingRecorder
from profd.agent._recorders.sampling import gil
from profd.agent._recorders.sampling.sampler import Sampler
from profd.agent._spans.span_log import SpanLog
from profd.agent._steps.history import History


class RingBackend:
    def __init__(self, kineto: KinetoBackend, history: History) -> None:
        self.kineto = kineto
        self.flight = FlightRecorder(history)
        self._history = history

    def load(self) -> None:
        """Bind the native library, once it is known which features may be used."""
        self.flight.load()
        bound = gil.bind()  # whatever the mode, since that also protects a fork in C
        if self.flight.mode != "off" and gil.can_sample():
            Sampler.gil = bound

    def tick(self) -> None:
        destructors.suspend()

    def on_exit(self, is_idle: bool) -> None:
        """`is_idle` says that no profiler runs, and no thread of the agent's is inside torch."""
        self.flight.stop()
        if Sampler.gil is not None:
            Sampler.gil.stop()
        if is_idle:
            destructors.restore()
        else:
            destructors.suspend_for_good()

    def refusal(self) -> str:
        return self.kineto.refusal()

    def lacks(self, request: Request) -> str:
        """Why the recorder that this request needs is not there; empty if it is."""
        if request.recorder == "ring" and self.flight.ring is None:
            return f"it has no flight recorder, as {self.flight.reason}. Leave --recorder out"
        if (why := features.problem(features.KINETO)) and not self.takes_ring(request):
            return f"Kineto is switched off, as {why}. Leave out what needs it, or use --sample"
        return ""

    def user_profiler_clashes(self, request: Request | None) -> bool:
        return self.kineto.user_profiler.active and (
            not self.takes_ring(request) or (request is not None and request.stacks)
        )

    def new_recorder(self, request: Request, log: SpanLog) -> Recorder:
        ring, kineto = self.flight.ring, self.kineto
        if ring is None or not request.recorder:  # whoever names none may not read a ring
            return kineto.new_recorder(request, log)
        if self.takes_ring(request):
            return RingRecorder(request, log, ring)
        return KinetoWithRing(request, log, kineto, ring)

    def after_fork(self) -> None:
        self.flight.after_fork()
        self.kineto.after_fork()

    def takes_ring(self, request: Request | None) -> bool:
        """Whether the ring alone records this request. None stands for one with no options."""
        if self.flight.ring is None:
            return False
        if request is not None and request.recorder != "auto":
            return request.recorder == "ring"
        activities = request.activities if request else ()
        if request and (request.shapes or request.memory or request.inline_finish):
            return False
        # A job that is still starting may be about to use its GPU.
        on_gpu = gpu.runtime_in_use() or (gpu.is_built_in() and not self._history.count)
        wants_gpu = "cuda" in activities if activities else on_gpu
        prefers_kineto = wants_gpu or self.kineto.inline_was_chosen()
        return not prefers_kineto or bool(features.problem(features.KINETO))
