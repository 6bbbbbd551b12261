"""The values that need no capture: recent steps, stacks, rules and incidents."""

from __future__ import annotations

from msgspec import Struct

from profd.model._records import Process, Selector


class Step(Struct, frozen=True, kw_only=True):
    """One training step, measured from the end of the previous step to its own end."""

    step: int
    duration_ms: float
    data_wait_ms: float = 0.0
    gc_ms: float = 0.0
    memory_bytes: int = 0


class Series(Struct, frozen=True, kw_only=True):
    """The readings of one gauge: a value for each step from `first_step` on."""

    name: str
    first_step: int
    values: tuple[float, ...] = ()


class ProcessSteps(Struct, frozen=True, kw_only=True):
    process: Process
    steps: tuple[Step, ...] = ()
    series: tuple[Series, ...] = ()
    ended: float | None = None


class Frame(Struct, frozen=True, kw_only=True):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


class Wait(Struct, frozen=True, kw_only=True):
    """What a thread waits on, and the threads and processes that could end that."""

    type: str = ""
    name: str = ""
    threads: tuple[int, ...] = ()
    pids: tuple[int, ...] = ()


class Thread(Struct, frozen=True, kw_only=True):
    tid: int = 0
    name: str = ""
    training: bool = False
    frames: tuple[Frame, ...] = ()
    wait: Wait | None = None
    state: str = ""
    system_call: str = ""
    file: str = ""
    native_frames: tuple[Frame, ...] = ()
    exception: str = ""
    failed_as: str = ""


class Rule(Struct, frozen=True, kw_only=True):
    """Thresholds for steps, hangs and memory. With no pids, jobs or ranks, it covers every job."""

    id: str = ""
    pids: tuple[int, ...] = ()
    jobs: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    slow_factor: float | None = None
    slow_s: float | None = None
    hang_s: float | None = None
    capture_steps: int | None = None
    cooldown_s: float | None = None
    max_captures: int | None = None
    origin: str = ""
    memory_bytes: int | None = None
    memory_share: float | None = None

    @property
    def selector(self) -> Selector:
        return Selector(pids=self.pids, jobs=self.jobs, ranks=self.ranks)


class Incident(Struct, frozen=True, kw_only=True):
    """A slow step, a hang, a death or another event that triggered a rule."""

    time: float = 0.0
    pid: int = 0
    rank: int | None = None
    job: str = ""
    host: str = ""
    ancestors: tuple[int, ...] = ()
    step: int = 0
    kind: str = ""
    duration_ms: float = 0.0
    normal_ms: float | None = None
    data_wait_ms: float = 0.0
    gc_ms: float = 0.0
    where: str = ""
    frames: tuple[Frame, ...] = ()
    rules: tuple[str, ...] = ()
    capture_id: str = ""
    note: str = ""
    job_ids: tuple[str, ...] = ()
    count: int = 0
    guard: str = ""
    culprits: tuple[int, ...] = ()
    finding: str = ""
    postmortem_id: str = ""
