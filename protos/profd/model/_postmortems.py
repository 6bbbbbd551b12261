"""The values that describe processes that have ended abnormally."""

from __future__ import annotations

from msgspec import Struct

from profd.model._collectives import Collective, Collectives
from profd.model._memory import Usage
from profd.model._records import Gauge
from profd.model._watching import Frame, Step, Thread

# The values of `Death.cause`.
EXCEPTION, STATUS, SIGNAL, OUT_OF_MEMORY, UNKNOWN = CAUSES = (
    "exception",
    "status",
    "signal",
    "out_of_memory",
    "unknown",
)
CLEAN = "clean"
# Two of the values of `Death.role`.
LAUNCHER, WORKER = "launcher", "worker"


class MemoryReading(Struct, frozen=True, kw_only=True):
    age_s: float
    bytes: int


class SampledThread(Struct, frozen=True, kw_only=True):
    thread: Thread
    age_s: float


class Death(Struct, frozen=True, kw_only=True):
    """How one process ended. None stands for what is not known."""

    pid: int = 0
    role: str = ""
    rank: int | None = None
    world_size: int | None = None
    job: str = ""
    job_ids: tuple[str, ...] = ()
    host: str = ""
    command: str = ""
    ancestors: tuple[int, ...] = ()
    restart: int | None = None
    started: float = 0.0
    time: float = 0.0
    ended: float = 0.0
    cause: str = UNKNOWN
    exit_status: int | None = None
    signal: int | None = None
    may_be_clean: bool = False
    exception: str = ""
    first_exception: str = ""
    first_where: str = ""
    step: int | None = None
    since_step_s: float | None = None
    where: str = ""
    frames: tuple[Frame, ...] = ()
    where_age_s: float | None = None
    in_native_thread: bool = False
    last_call: Collective | None = None
    operators: tuple[str, ...] = ()
    threads: tuple[SampledThread, ...] = ()
    steps: tuple[Step, ...] = ()
    memory: tuple[MemoryReading, ...] = ()
    device_memory: tuple[MemoryReading, ...] = ()
    gauges: tuple[Gauge, ...] = ()
    memory_limit_bytes: int | None = None
    resources: tuple[Usage, ...] = ()
    collectives: Collectives | None = None
    capture_id: str = ""
    notes: tuple[str, ...] = ()
    waited: str = ""
    versions: str = ""

    @property
    def label(self) -> str:
        """How messages name this process."""
        if self.role == WORKER:
            owner = "" if self.rank is None else f" of rank {self.rank}"
            return f"a loader worker{owner} (pid {self.pid})"
        if self.role == LAUNCHER:
            return f"the launcher (pid {self.pid})"
        return f"pid {self.pid}" if self.rank is None else f"rank {self.rank} (pid {self.pid})"


class Postmortem(Struct, frozen=True, kw_only=True):
    """The processes of one run of a job that ended together, in the order of their times."""

    id: str
    processes: tuple[Death, ...] = ()
