"""The interface between a capture and whatever records its operators: the ring, or Kineto.

link thread:       arm
recording thread:   └─ start ─ resume/pause ─ leave
finisher thread:                                └─ finish

The capture decides when to record, and the recorder knows how. The recording thread is the job's
own, so the methods that run on it must be quick. A signal handler of the job may raise inside any
of them, and the capture then repeats the call at the next step boundary.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from profd.agent._plan.request import Request
    from profd.agent._process.descriptors import Descriptor
    from profd.agent._process.patches import Patches
    from profd.agent._shared.reasons import Reason
    from profd.agent._spans.span_log import SpanLog


class RecorderResult:
    """What a recorder delivers at the end of a capture."""

    def __init__(self) -> None:
        self.files: dict[Descriptor, str] = {}
        """Each file with its artifact kind, by which `profd.trace` chooses a reader."""
        self.abandoned = False
        """The job's own profiler took over, so there is no trace."""
        self.failure: Reason | None = None
        """Any other reason why there is no trace."""
        self.gap: Reason | None = None
        """Why the trace lacks some events of the window."""
        self.inline_reason = ""
        """Why `leave` had to do the slow work, which paused the job."""
        self.empty = False
        """It is known that no operator ran."""
        self.slowdown_advice = ""
        """What to tell the user if the job stays slower after the capture."""
        self.notes: list[str] = []


class Recorder:
    """Records the operators of one capture. The defaults suit one that any thread may drive."""

    name: str
    """As `--recorder` has it."""
    uses_profiler = False
    """Whether it runs torch's profiler. If so, it belongs to the thread that started it, gives way
    to the job's own profiler, and grows with the window. If not, any thread may drive it, and the
    link thread finishes it."""
    growth_factor = 0
    """What finishing takes for each byte that the process grows by, or 0 if `memory` knows."""

    def arm(self, patches: Patches) -> None:
        """Prepare. The capture undoes `patches` when it ends."""

    def default_warmup(self) -> int:
        """Steps to run between `start` and the first recorded step, unless the user chose."""
        return 0

    def start(self) -> bool:
        """Start on this thread. Returns False if the job's own profiler is in the way."""
        return True

    def resume(self) -> None: ...

    def pause(self) -> None: ...

    def halt(self) -> bool:
        """From a thread that may not `leave`: stop recording for good. Returns whether it did."""
        return False

    def can_switch(self) -> bool:
        """Whether it may start, pause, resume or leave now. If not, the boundary is skipped."""
        return True

    def can_leave(self, overdue: bool) -> bool:
        """Whether it has drained. If not, it stays paused for another step.

        Once it is `overdue`, it should agree unless leaving would hurt the job.
        """
        return True

    def open_span(self, name: int, kind: str) -> object | None:
        """Begin a span that operators nest in. If this returns None, it is timed in Python.

        Any thread may call this. `name` is an id from the span log, and `kind` may be empty.
        """
        return None

    def close_span(self, span: Any) -> None: ...

    def leave(self, keep: Callable[[], bool]) -> None:
        """Stop recording on this thread. `keep` says whether the trace should be finished."""

    def finish(self, keep: Callable[[], bool]) -> RecorderResult:
        """Do the slow work without holding the GIL. It runs even if `start` never did."""
        raise NotImplementedError

    def memory(self) -> tuple[int, int]:
        """The bytes that the events take, and what finishing will add. Any thread may ask."""
        raise NotImplementedError

    def is_full(self) -> bool:
        """Whether the window holds as many events as can be read back."""
        return False

    def first_chunks(self) -> list[int]:
        """Where the window begins in the shared memory, if the daemon should copy it from there."""
        return []

    def can_interrupt(self, frame: FrameType) -> bool:
        """Whether it is safe to start or leave at this frame, which is no step boundary."""
        return True

    def abandon(self) -> None:
        """Give the trace up, because the job's own profiler cannot wait any longer."""

    def remove_files(self) -> None:
        """Delete temporary files, because the process exits before `finish` has returned."""

    def after_fork(self) -> None:
        """In a new child, switch off what it has inherited."""


class Backend(Protocol):
    """Makes a recorder for each capture. A process has one."""

    def refusal(self) -> str:
        """Why this process can never be recorded; empty if it can."""

    def user_profiler_clashes(self, request: Request | None) -> bool:
        """Whether the job's own profiler is in the way of this request, or of a plain one."""

    def new_recorder(self, request: Request, log: SpanLog) -> Recorder: ...

    def after_fork(self) -> None:
        """In a new child, whether or not a capture is running."""
