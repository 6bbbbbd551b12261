"""The values that describe processes, captures and the daemon."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from profd.agent._shared.stall import stall_threshold_s

STORE_FORMAT = 1
MANIFEST = "manifest.json"
ID_OR_LAST = re.compile(r"[0-9a-f]{1,8}|last")
"""How a user names a capture or a post-mortem."""
INCIDENT_CALLER, POSTMORTEM_CALLER = AUTOMATIC_CALLERS = ("incident", "postmortem")
"""The `caller` of a capture that nobody asked for."""


class State(str, Enum):
    """The state of a capture or a target. The members are in the order in which they occur."""

    WAITING = "waiting"
    WARMUP = "warmup"
    RECORDING = "recording"
    FINISHING = "finishing"
    STORING = "storing"
    COMPLETE = "complete"
    PARTIAL = "partial"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self in (State.COMPLETE, State.PARTIAL, State.FAILED, State.CANCELLED)

    @property
    def has_result(self) -> bool:
        return self in (State.COMPLETE, State.PARTIAL)

    @classmethod
    def of_all(cls, states: Iterable[State]) -> State:
        """A capture's state: that of its slowest target, and complete only if every target is."""
        present = set(states)
        if unfinished := [state for state in cls if state in present and not state.final]:
            return unfinished[0]
        if len(present) == 1:
            return present.pop()
        return cls.PARTIAL if any(state.has_result for state in present) else cls.FAILED


class Role(str, Enum):
    TRAINER = "trainer"
    WORKER = "worker"
    PROCESS = "process"


class Options(Struct, frozen=True, kw_only=True):
    """What to record, and when."""

    active_iters: int | None = None
    duration_s: float | None = None
    until_stopped: bool = False
    wait: int = 0
    warmup: int | None = None
    repeat: int | None = None
    start_step: int | None = None
    timeout_s: float | None = None
    scopes: tuple[str, ...] = ()
    scope_filters: tuple[str, ...] = ()
    activities: tuple[str, ...] = ()
    shapes: bool = False
    stacks: bool = False
    memory: bool = False
    flops: bool = False
    modules: bool = False
    workers: bool = False
    max_memory_bytes: int | None = None
    inline_finish: bool = False
    last_steps: int | None = None
    last_s: float | None = None
    recorder: str = "auto"


def is_past(options: Options) -> bool:
    """Whether the steps are taken from the flight recorder, and not from a window to come."""
    return options.last_steps is not None or options.last_s is not None


class Gauge(Struct, frozen=True, kw_only=True):
    """The latest reading of a measurement such as `memory_bytes`. The name ends in the unit."""

    name: str
    value: float


class Process(Struct, frozen=True, kw_only=True):
    """A process that has an agent."""

    pid: int = 0
    parent: int | None = None
    role: Role = Role.PROCESS
    rank: int | None = None
    world_size: int | None = None
    job: str = ""
    host: str = ""
    command: str = ""
    step: int = 0
    step_ms: float | None = None
    since_step_s: float | None = None
    step_source: str = ""
    python_version: str = ""
    torch_version: str = ""
    inline_reason: str = ""
    refusal: str = ""
    capture_id: str = ""
    stale: bool = False
    job_ids: tuple[str, ...] = ()
    asked: float = 0.0
    answered: float = 0.0
    longest_step_ms: float | None = None
    data_wait_share: float | None = None
    gc_share: float | None = None
    memory_bytes: int | None = None
    attached: bool = False
    busy: str = ""
    gauges: tuple[Gauge, ...] = ()
    recorder: str = ""
    recorder_reason: str = ""
    operator_share: float | None = None
    started: float = 0.0
    build_check: str = ""
    switched_off: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """How messages name this process."""
        return Target(pid=self.pid, rank=self.rank, host=self.host).label

    @property
    def _versions(self) -> str:
        named = (("Python", self.python_version), ("torch", self.torch_version))
        return ", ".join(f"{name} {number}" for name, number in named if number)

    @property
    def stalled(self) -> bool:
        """Whether the process's current step has lasted much longer than its usual steps."""
        return (self.since_step_s or 0) > stall_threshold_s((self.step_ms or 0) / 1e3)


class Artifact(Struct, frozen=True, kw_only=True):
    """One zstd-compressed file of a stored capture."""

    kind: str
    file: str
    pid: int
    size: int
    sha256: str


class Target(Struct, frozen=True, kw_only=True):
    """One process's part in a capture."""

    pid: int = 0
    rank: int | None = None
    world_size: int | None = None
    host: str = ""
    command: str = ""
    state: State = State.WAITING
    reason: str = ""
    first_step: int | None = None
    last_step: int | None = None
    steps: int = 0
    step_source: str = ""
    events: int = 0
    pause_ms: float = 0.0
    start_ms: float = 0.0
    stop_ms: float = 0.0
    normal_step_ms: float | None = None
    notes: tuple[str, ...] = ()
    artifacts: tuple[Artifact, ...] = ()
    process_started: float = 0.0
    clock_offset_ns: int = 0
    clock_error_ns: int = 0
    start_step: int | None = None
    reason_code: str = ""
    recorder: str = ""
    operator_steps: int | None = None

    @property
    def label(self) -> str:
        """How messages name this target."""
        if not self.pid:
            return f"host {self.host}" if self.rank is None else f"rank {self.rank}"
        return f"pid {self.pid}" if self.rank is None else f"rank {self.rank} (pid {self.pid})"


class Capture(Struct, frozen=True, kw_only=True):
    id: str
    state: State = State.WAITING
    created: float = 0.0
    options: Options = Options()
    targets: tuple[Target, ...] = ()
    alignment: str = ""
    notes: tuple[str, ...] = ()
    caller: str = ""

    @property
    def artifacts(self) -> list[Artifact]:
        return [artifact for target in self.targets for artifact in target.artifacts]


class Manifest(Struct, frozen=True, kw_only=True):
    """The content of `manifest.json`. A folder in the store is a capture only if it has one."""

    format: int = STORE_FORMAT
    capture: Capture


class Event(Struct, frozen=True, kw_only=True):
    """A change in the daemon, such as an agent joining or a capture ending."""

    time: float
    kind: str
    pid: int | None = None
    capture_id: str = ""
    detail: str = ""


class Scope(Struct, frozen=True, kw_only=True):
    """A name that a job has given to `agent.scope`."""

    name: str
    kind: str
    enabled: bool


class ScopeSwitch(Struct, frozen=True, kw_only=True):
    pattern: str
    enable: bool


class ProcessScopes(Struct, frozen=True, kw_only=True):
    pid: int
    scopes: tuple[Scope, ...] = ()


class Selector(Struct, frozen=True, kw_only=True):
    """Selects the processes that a request is for. A launcher's pid selects its trainers."""

    pids: tuple[int, ...] = ()
    jobs: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()


class DaemonInfo(Struct, frozen=True, kw_only=True):
    pid: int
    version: str
    host: str
    directory: str
    store: str
    store_bytes: int
    store_limit_bytes: int
    agents: int
    uptime_s: float
    listen: str = ""
    metrics: str = ""
