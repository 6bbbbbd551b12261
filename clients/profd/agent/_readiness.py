"""Tells the daemon what this process is, and whether it can be captured now."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from profd.agent._link.link import Message
from profd.agent._plan.request import Request
from profd.agent._process import guard, identity
from profd.agent._shared import reasons
from profd.agent._steps.history import History

if TYPE_CHECKING:
    from profd.agent._capture.controller import CaptureController
    from profd.agent._checks.startup import Startup
    from profd.agent._recorders.ring.backend import RingBackend

_NO_TORCH = "it has not imported torch. If it is still starting, try again"
_NO_MEMORY = "it is too close to its memory limit. Use --sample, which takes none of its memory"
_FORKED_MID_CAPTURE = (
    "it was forked in the middle of a capture, and the profiler could hang in it. "
    "Capture its parent, or a child that is forked later"
)


class Readiness:
    def __init__(self, options: Mapping[str, Any], history: History) -> None:
        self.parts: tuple[CaptureController, RingBackend, Startup] | None = None
        """None until the job has imported torch."""
        self.forked_mid_capture = False
        self._options = options
        self._history = history

    def role(self) -> str:
        if identity.worker_id() is not None:
            return "ROLE_WORKER"
        return "ROLE_TRAINER" if self._history.count else "ROLE_PROCESS"

    def checking(self) -> reasons.Reason | None:
        return None if self.parts is None else self.parts[2].busy()

    def status(self) -> Message:
        """A `Process` message."""
        rank, world_size = identity.rank_and_world()
        (captures, backend, startup), refusal = self.parts or (None, None, None), self._refusal()
        capture = captures.current if captures else None
        busy = self.checking() or (captures.busy() if captures and not capture else None)
        return {
            "role": self.role(),
            "rank": self._options.get("rank", rank),
            "world_size": world_size,
            "job": self._options.get("job") or identity.job(),
            "attached": identity.attached,
            "command": identity.command(),
            **self._history.status(),
            "python_version": sys.version.split()[0],
            "torch_version": str(sys.modules["torch"].__version__) if captures else "",
            "inline_reason": backend.kineto.inline_reason() if backend else "",
            **(backend.flight.status() if backend else {"recorder_reason": _NO_TORCH}),
            **(startup.status() if startup else {}),
            "refusal": refusal[1] if refusal else "",
            "capture_id": capture.request.id if capture else "",
            "busy": busy[1] if busy else "",
        }

    def why_not(self, request: Request) -> Message | None:
        """The answer to a request that cannot be armed now."""
        if (refusal := self._refusal()) or self.parts is None:
            return _not_armed("refusal", refusal or (reasons.UNSUPPORTED, _NO_TORCH))
        if checking := self.checking():
            return _not_armed("busy", checking)
        captures, backend, _ = self.parts
        if request.recorder and identity.worker_id() is None:
            backend.flight.start()  # in a child that has taken no step
        if problem := backend.lacks(request):
            return _not_armed("refusal", (reasons.UNSUPPORTED, problem))
        return _not_armed("busy", busy) if (busy := captures.busy(request)) else None

    def arm(self, request: Request) -> Message:
        """For one that `why_not` has let pass."""
        assert self.parts is not None
        try:
            self.parts[0].arm(request)
        except MemoryError:
            return _not_armed("refusal", (reasons.MEMORY_BUDGET, _NO_MEMORY))
        except OSError as error:
            problem = (
                f"its agent cannot open a file or start a thread ({error.strerror}). Try again"
            )
            return _not_armed("refusal", (reasons.AGENT_ERROR, problem))
        except Exception as error:
            guard.fail(error)
            return _not_armed("refusal", switched_off())
        return {"armed": {}}

    def _refusal(self) -> reasons.Reason | None:
        """Why this process can never be captured."""
        if guard.failure:
            return switched_off()
        if self.forked_mid_capture:
            return reasons.UNSUPPORTED, _FORKED_MID_CAPTURE
        if self.parts is not None and (refusal := self.parts[0].backend.refusal()):
            return reasons.UNSUPPORTED, refusal
        return None


def switched_off() -> reasons.Reason:
    return reasons.AGENT_ERROR, f"its agent switched itself off after an error ({guard.failure})"


def _not_armed(field: str, reason: reasons.Reason) -> Message:
    return {"armed": {"reason_code": reason[0], field: reason[1]}}
