"""The agent of one process: it passes the job's steps to a capture, and answers the daemon."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from profd.agent import _commands
from profd.agent._capture import worker_capture
from profd.agent._capture.worker_capture import WorkerCapture
from profd.agent._exit_note import ExitNote
from profd.agent._link.link import Link, Message
from profd.agent._plan.request import Request
from profd.agent._process import guard, identity, import_hooks, last_thread, limits, stacks
from profd.agent._process.pytorch import allocator
from profd.agent._readiness import Readiness, switched_off
from profd.agent._recorders.sampling.background import BackgroundSamples
from profd.agent._recorders.sampling.sampler import Sampler
from profd.agent._run_log.run_log import RunLog
from profd.agent._shared import address
from profd.agent._shared.protocol import PROFILE_VARIABLE, PROTOCOL, TURN_SAMPLE_S, TURNS
from profd.agent._spans import scopes
from profd.agent._steps import gauges
from profd.agent._steps.history import History
from profd.agent._watch.incident_queue import IncidentQueue
from profd.agent._watch.slow_steps import Rule
from profd.agent._watch.watcher import Watcher

if TYPE_CHECKING:
    from profd.agent._capture.controller import CaptureController
    from profd.agent._checks.startup import Startup
    from profd.agent._device.follower import DeviceFollower
    from profd.agent._memory.inspection import Inspector
    from profd.agent._process.pytorch.collective_dump import CollectiveReader
    from profd.agent._recorders.kineto.recorder import KinetoBackend
    from profd.agent._recorders.ring.always_on import AlwaysOn
    from profd.agent._recorders.ring.backend import RingBackend
    from profd.agent._turns.gate import Gate

_RULES_OUTLIVE_DAEMON_S = 3600.0
_IDLE_TICK_S = 1.0
_SHORT_TICK_S = 0.05
_YOUNG_S = 2.0
"""A child's role and ring come soon after its start. The daemon must have them before it dies."""


class Agent:
    # A later release's `_boot/start_agent.py` may run in this job, and uses `link.up` and
    # `directories`. Keep both names.

    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` are those of `agent.start`, and may change."""
        self._options = options
        self.link = Link(self)
        self.history = History()
        self.log = RunLog(self.history)
        self.exit_note = ExitNote(self.history)
        self.exit_note.read_run_log = self.log.rest
        self._profile_id = os.environ.get(PROFILE_VARIABLE, "")
        if self._profile_id:
            self.exit_note.before_exit = self._finish_profile
        self.wants_step = True
        """Whether the next step must be told to more than the history."""
        self._sampler = Sampler()
        self._background = BackgroundSamples(self.history, self._sampler)
        self._background.is_profiled = bool(self._profile_id)
        self.link.wait = self._sampler.wait
        self.captures: CaptureController | None = None
        """None until the job has imported torch."""
        self._backend: RingBackend | None = None
        self._startup: Startup | None = None
        self._collectives: CollectiveReader | None = None
        self._inspector: Inspector | None = None
        self._device: DeviceFollower | None = None
        self._gate: Gate | None = None
        """With one, the steps are being timed, so nothing is recorded outside a capture."""
        self._list_waits: Callable[[int], Message] | None = None
        self._worker_capture: WorkerCapture | None = None
        self._watcher: Watcher | None = None
        self._incidents = IncidentQueue(self.link)
        self._last_connected = 0.0
        self._young_until = monotonic() + _YOUNG_S
        self._readiness = Readiness(options, self.history)
        self._announced: object = None
        self._sent_ring: AlwaysOn | None = None
        self._told_of_steps = False
        self._directory = self._options.get("directory")

    # Calls from the job's threads.

    def on_torch_import(self, kineto: KinetoBackend, is_child: bool) -> None:
        from profd.agent._capture.controller import CaptureController
        from profd.agent._checks.startup import Startup
        from profd.agent._device.follower import DeviceFollower
        from profd.agent._memory.inspection import Inspector
        from profd.agent._process.pytorch import collective_dump
        from profd.agent._recorders.ring.backend import RingBackend
        from profd.agent._waits import failures, report

        if path := os.environ.get(TURNS):
            from profd.agent._turns.gate import Gate

            self._gate = Gate(path)
        failures.forget()  # they were the parent's
        self._list_waits = report.thread_list
        self.history.memory.restart()  # a slow import would pass for a leak
        self._device = DeviceFollower(self.history, self.log, self.link)
        self._collectives = collective_dump.CollectiveReader(self._device.backlog)
        self._inspector = Inspector(self.history)
        self.exit_note.read_collectives = collective_dump.read_at_exit
        self._backend = backend = RingBackend(kineto, self.history)
        self._startup = Startup(backend, self.log, is_child)
        captures = CaptureController(self.link, self.history, backend)
        self._readiness.parts, self.captures = (captures, backend, self._startup), captures
        if self._worker_capture is not None:
            self._worker_capture.start()

    def inherit(self, parent: Agent) -> None:
        """In a forked child, where the parent's threads are gone and its locks may be held."""
        parent.link.close()
        parent.exit_note.close()
        parent._sampler.close()
        if parent._gate is not None:
            parent._gate.close()
        gauges.close_files()
        gauges.from_daemon.clear()
        self._readiness.forked_mid_capture = parent._readiness.forked_mid_capture
        if parent._worker_capture is not None:
            parent._worker_capture.stop()
            parent._worker_capture.log.file.close()
        if parent.captures is not None and parent._backend is not None:
            capture = parent.captures.current
            if parent.captures.after_fork():
                self._readiness.forked_mid_capture = True
            if capture is not None and capture.request.samples_workers and not capture.left.is_set:
                self._worker_capture = WorkerCapture(capture.request)
            self.on_torch_import(parent._backend.kineto, is_child=True)

    def on_exit(self) -> None:
        """Deliver what there is. The job's safety does not rest on it."""
        guard.shield(self.exit_note.on_python_exit)()
        if self._gate is not None:
            self._gate.on_exit()
        if self.captures is not None:
            self.captures.on_exit()
        if (watcher := self._watcher) is not None and self.link.up and watcher.has_unreported():
            watcher.on_exit()
            self.link.wait_until(lambda: not watcher.has_unreported())

    def _finish_profile(self) -> dict[str, int]:
        """A script may take all its steps between two ticks. Only one that is profiled waits."""

        def is_settled() -> bool:
            if not self.link.up:  # a forked child may have yet to connect
                return monotonic() > self._young_until
            return self._told_of_steps and self._ring() in (None, self._sent_ring)

        self.link.wait_until(is_settled)
        if allocator.ALLOCATOR.is_in_use():
            allocator.read()
        on_device = allocator.total("allocated_bytes", "peak") or 0
        return {"peak_bytes": limits.peak_resident_bytes(), "device_peak_bytes": on_device}

    def shut_down(self) -> None:
        """Get out of torch, whether or not `on_exit` was cut short."""
        if self.captures is not None and self._backend is not None:
            is_idle = self.captures.shut_down()
            has_ended = [reader.on_exit() for reader in self._readers()]
            self._backend.on_exit(is_idle and all(has_ended))

    def options_changed(self) -> None:
        self._announced = None

    def manual_step(self) -> None:
        if self.history.source in ("", "manual"):
            self._end_step("manual")
        self.history.source = "manual"  # otherwise the optimizer has counted this first step

    def automatic_step(self, source: str) -> None:
        # An ExecuTorch program inside a training step, such as a frozen teacher, ends no step.
        nested = source == "executorch" and self.history.source not in ("", source)
        if self.history.source != "manual" and not nested:
            self._end_step(source)

    def _end_step(self, source: str) -> None:
        history = self.history
        history.source = source
        if self._gate is not None and self._gate.before_step(history.count + 1):
            history.forget()
        history.advance()
        self.log.on_step()
        if (ring := self._ring()) is not None:
            ring.facts.on_step()
        if self.captures is not None and (capture := self.captures.current) is not None:
            capture.boundary(source, history.count)

    # Calls from the link thread.

    def directories(self) -> list[str]:
        return [self._directory] if self._directory else address.default_directories()

    def on_connect(self) -> None:
        known = self.captures.pending_ids() if self.captures else []
        hello = {"protocol": PROTOCOL, "process": self._readiness.status(), "known": known}
        self.link.send({"hello": {**hello, "profile_id": self._profile_id}})
        self.log.delivered = 0
        if (file := self.exit_note.open()) is not None:
            self.link.send({"exit_note": {}}, [file])
        self._sent_ring = None
        self._send_ring()
        if self.captures is not None:
            self.captures.redeliver()
        self._send_worker_log()
        self._incidents.redeliver()
        self.set_rules([])
        if self._device is not None:
            self._device.announced = []
        for reader in self._readers():
            reader.requests = []  # their ids were the last daemon's

    def on_message(self, message: Message) -> None:
        if "get_collectives" in message and self._collectives is not None and not guard.failure:
            self._collectives.request(message.get("request_id"))  # `tick` answers it
            return
        command = _commands.parse(message, self)
        reply = command() if command else None
        if message.get("request_id") and reply is not _commands.LATER:
            # An empty reply tells a newer daemon that we do not know the request.
            self.link.send({"request_id": message["request_id"], **(reply or {})})

    def tick(self) -> float:
        self._sampler.takers = ()  # in case this fails
        self._follow_device()
        pause = self._tick_watcher()  # early: a system call would let a hung thread move on
        if self._startup is not None and not guard.failure:
            pause = min(pause, self._startup.tick())
        pause = min(pause, self._tick_ring())
        for reader in self._readers():
            pause = min(pause, _SHORT_TICK_S) if reader.requests else pause
            for answer in reader.answers():
                self.link.send(answer)
        self.history.read_gauges()
        self.log.tick()
        if self._directory != self._options.get("directory"):
            self._directory = self._options.get("directory")
            self.link.close()
        import_hooks.run_missed()
        last_thread.exit_if_alone()
        if self.captures is not None:
            self.captures.tick()
        if self._worker_capture is not None and (guard.failure or not self._worker_capture.tick()):
            self._stop_worker_capture()
        stage = (
            self.captures is None,
            self._ring() is None,
            self._readiness.checking(),
            guard.failure,
        )
        state = (self._readiness.role(), identity.rank_and_world(), stage)
        if monotonic() < self._young_until or (self._profile_id and self.captures is None):
            pause = min(pause, _SHORT_TICK_S)
        if state != self._announced:
            self._announced = state
            self.link.send(status := self.get_status())
            self._told_of_steps = status["status"]["role"] != "ROLE_PROCESS"
        self._choose_takers()
        if self._worker_capture is not None:
            return worker_capture.TICK_S
        return min(self.captures.next_tick_s(), pause) if self.captures else pause

    def _choose_takers(self) -> None:
        ring, listeners = self._ring(), []
        if ring is not None:
            listeners.append(ring.take)
        self._background.needed_ns = self._watcher.sample_interval_ns() if self._watcher else 0
        if self._background.needed_ns or (self.log.is_sampled and identity.worker_id() is None):
            listeners.append(self.log.take)
        if self._watcher is not None and (listeners or "asyncio" in sys.modules):
            listeners.append(self._watcher.loops.take)
        listeners = listeners if self._gate is None else []
        is_new = ring is not None and ring.take not in self._background.listeners
        self._background.listeners = listeners
        if is_new and listeners:  # for the post-mortem of a process that dies at once
            self._sampler.sample_now(self._background)
        capture = self._worker_capture or (self.captures and self.captures.current)
        window = [capture.samples] if capture and capture.samples else []
        self._sampler.takers = [] if guard.failure else [*window, self._background]
        is_surveyed = ring is not None and ring.facts.wants_step
        self.wants_step = self.log.wants_step or is_surveyed or self._gate is not None

    def _is_capturing(self) -> bool:
        return self.captures is not None and self.captures.current is not None

    def _readers(self) -> list[CollectiveReader | Inspector]:
        """Those that answer from a thread of their own."""
        return [each for each in (self._collectives, self._inspector) if each is not None]

    def _ring(self) -> AlwaysOn | None:
        return None if self._backend is None else self._backend.flight.ring

    def _follow_device(self) -> None:
        if self._device is not None and self._gate is None:
            self._device.tick(self._ring())

    def _tick_ring(self) -> float:
        if self._backend is None:
            return _IDLE_TICK_S
        self._backend.tick()
        if (ring := self._ring()) is None:
            if not guard.failure:
                self._backend.flight.start_if_due()
            return _IDLE_TICK_S
        if guard.failure or identity.worker_id() is not None:
            self._backend.flight.stop()
            return _IDLE_TICK_S
        if self._gate is not None and not self._is_capturing():
            ring.hold(False)
        return min(ring.tick(), ring.facts.tick(self._background.thread()[1], self._is_capturing()))

    def _tick_watcher(self) -> float:
        if self.link.up:
            self._last_connected = monotonic()
        if guard.failure or monotonic() - self._last_connected > _RULES_OUTLIVE_DAEMON_S:
            self._watcher = None
        if self._watcher is None:
            return _IDLE_TICK_S
        capture = self.captures.current if self.captures else None
        return self._watcher.tick(capturing=capture is not None and capture.begun)

    # The daemon's commands, also on the link thread.

    def get_status(self) -> Message:
        status = self._readiness.status()
        self._send_ring()  # ahead of a status that tells of it, since the job may die in between
        return {"status": status}

    def get_steps(self, first_step: int) -> Message:
        return {"steps": self.history.columns(first_step)}

    def get_run_log(self, since: int) -> Message:
        self._follow_device()
        self.log.delivered = since
        return {"run_log": self.log.page(since)}

    def survey(self, request_id: object) -> Message:
        if (ring := self._ring()) is None or guard.failure:
            return {}
        answer = partial(self.link.send, {"request_id": request_id})
        try:
            ring.facts.ask(answer, may_probe=not self._is_capturing())
        except (MemoryError, OSError):
            return {}
        return _commands.LATER

    def get_threads(self, with_waits: bool) -> Message:
        self.exit_note.write_if_waiting_to_exit()
        if with_waits and self._list_waits is not None and not guard.failure:
            return {"threads": self._list_waits(self.history.thread)}
        return {"threads": {"threads": list(stacks.threads(self.history.thread).values())}}

    def get_memory(
        self, request: object, seconds: float, snapshot: bool, names: list[str]
    ) -> Message:
        if not seconds:
            return {"memory": self.history.memory.levels()}
        if self._inspector is None or guard.failure:
            problem = switched_off()[1] if guard.failure else "it has not imported torch"
            return {"memory": {**self.history.memory.levels(), "problem": problem}}
        self._inspector.request(request, seconds, snapshot, names)
        return _commands.LATER

    def set_gauges(self, readings: dict[str, float]) -> None:
        gauges.from_daemon.update((n, v) for n, v in readings.items() if n in gauges.GAUGES)

    def switch_scopes(self, changes: list[tuple[str, bool]]) -> Message:
        for pattern, on in changes:
            scopes.switch(pattern, on)
        return {"scopes": {"scopes": scopes.listing()}}

    def set_rules(self, rules: list[Rule]) -> None:
        if not rules:
            self._watcher = None
        else:
            self._watcher = self._watcher or Watcher(self.history, self.log, self._incidents)
            self._watcher.set_rules(rules)

    def incident_stored(self, number: int) -> None:
        self._incidents.forget(number)

    def arm(self, request: Request) -> Message:
        if refusal := self._readiness.why_not(request):
            return refusal
        self._stop_worker_capture()
        if (ring := self._ring()) is not None:
            ring.facts.stop()
        if self._gate is not None:
            request = request._replace(sample_s=TURN_SAMPLE_S)
        return self._readiness.arm(request)

    def stop(self, capture_id: str, discard: bool) -> None:
        if self._worker_capture is not None and self._worker_capture.request.id == capture_id:
            self._stop_worker_capture()
        elif self.captures is not None:
            self.captures.stop(capture_id, discard)

    def capture_stored(self, capture_id: str) -> None:
        if self.captures is not None:
            self.captures.forget(capture_id)

    def record_as_worker(self, request: Request) -> None:
        already = self._worker_capture is not None and self._worker_capture.request.id == request.id
        if not (already or guard.failure or (self.captures and self.captures.current)):
            self._stop_worker_capture()
            self._worker_capture = WorkerCapture(request)
            if self.captures is not None:
                self._worker_capture.start()
            self._send_worker_log()

    def _send_ring(self) -> None:
        if (ring := self._ring()) is not None and ring is not self._sent_ring:
            self._sent_ring = ring
            self.link.send({"ring": {}}, [ring.mapping.file])

    def _send_worker_log(self) -> None:
        capture = self._worker_capture
        if capture is not None and capture.log.file.intact:
            self.link.send({"attach": {"capture_id": capture.request.id}}, [capture.log.file])

    def _stop_worker_capture(self) -> None:
        capture, self._worker_capture = self._worker_capture, None
        if capture is not None:
            capture.stop()
            capture.log.close()
