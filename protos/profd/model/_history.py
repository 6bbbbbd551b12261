"""A run's pace over time, and its lasting changes."""

from __future__ import annotations

from msgspec import Struct

from profd.model._records import Gauge, Target

RUN_PREFIX = "run-"
SLOWER, DRIFT, RECOVERY, FASTER = "slower", "drift", "recovery", "faster"


class LineTime(Struct, frozen=True, gc=False):
    where: str = ""
    state: str = ""
    seconds: float = 0.0


class Bucket(Struct, frozen=True, kw_only=True):
    """Whole steps in a row."""

    start: float
    seconds: float
    step: int
    steps: int
    typical_ms: float = 0.0
    long_steps: int = 0
    longest_ms: float = 0.0
    input_s: float = 0.0
    core_wait_s: float | None = None
    captured_s: float = 0.0
    samples: int = 0
    lines: tuple[LineTime, ...] = ()
    gauges: tuple[Gauge, ...] = ()

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def step_ms(self) -> float:
        """The mean."""
        return 1e3 * self.seconds / max(self.steps, 1)


class LineShift(Struct, frozen=True, kw_only=True):
    where: str = ""
    state: str = ""
    before_ms: float = 0.0
    after_ms: float = 0.0
    noise_ms: float = 0.0


class PaceChange(Struct, frozen=True, kw_only=True):
    """A lasting shift of the mean step."""

    at: float
    step: int
    kind: str
    before_ms: float
    after_ms: float
    where: str = ""
    cause: str = ""
    finding: str = ""
    advice: str = ""
    lines: tuple[LineShift, ...] = ()
    rank: int | None = None
    capture_id: str = ""
    until: float = 0.0

    @property
    def is_slower(self) -> bool:
        return self.after_ms > self.before_ms


class Gap(Struct, frozen=True, kw_only=True):
    start: float
    end: float
    reason: str = ""


class Run(Struct, frozen=True, kw_only=True):
    """The life of one process that takes steps."""

    id: str
    pid: int = 0
    rank: int | None = None
    world_size: int | None = None
    host: str = ""
    job: str = ""
    job_ids: tuple[str, ...] = ()
    command: str = ""
    ancestors: tuple[int, ...] = ()
    parent_started: float = 0.0
    started: float = 0.0
    ended: float | None = None
    seen: float = 0.0
    steps: int = 0
    first_step_at: float = 0.0
    last_step_at: float = 0.0
    step_ms: float | None = None
    attempt: int | None = None
    story: str = ""
    lost_s: float | None = None
    changes: tuple[PaceChange, ...] = ()
    gaps: tuple[Gap, ...] = ()
    buckets: tuple[Bucket, ...] = ()
    note: str = ""
    versions: str = ""

    @property
    def label(self) -> str:
        """How messages name its process."""
        return Target(pid=self.pid, rank=self.rank, host=self.host).label
