"""What the agent noted about the job. A fact that is missing or malformed has its default."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from profd.model import PaceChange
from profd.trace._model import FACTS_KEY

Count = Annotated[int, Meta(ge=0, le=2**62)]
Micros = Annotated[int, Meta(ge=0, le=10**14)]
Amount = Annotated[float, Meta(ge=-1e15, le=1e15)]


class Tensor(Struct, frozen=True):
    shape: tuple[Count, ...] = ()
    dtype: str = ""
    denormal: Amount = 0.0
    """The share of its first values that are denormal."""
    lengths: tuple[Count, ...] = ()
    """For a batch of tokens, the length of each of its first rows without padding."""

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Optimizer(Struct, frozen=True):
    name: str = ""
    parameters: Count = 0
    values: dict[str, Count] = {}
    """The number of values of each type."""
    fused: bool = False
    can_fuse: bool = False
    foreach: bool = False
    tensors: tuple[Tensor, ...] = ()
    """Its largest parameters."""


class ModuleCall(Struct, frozen=True):
    module: str = ""
    autocast: str = ""
    """The type that autocast was set to."""
    tensors: tuple[Tensor, ...] = ()
    calls: Count = 1
    stack: tuple[tuple[str, str, int], ...] = ()
    later_shapes: tuple[tuple[Count, ...], ...] = ()
    """Of its first input, in its next few calls."""


class Layer(Struct, frozen=True):
    outputs: Count = 0
    shape: tuple[Count, ...] = ()
    """Of its input."""


class Loss(Struct, frozen=True):
    """The step's first `cross_entropy`."""

    values: Count = 0
    """The number of its logits."""
    ignored: Amount = 0.0
    """The share of its targets that it ignores. Zero if they are on a device."""


class Code(Struct, frozen=True):
    """From the bytecode of the job's own functions. Each row begins with a function and a file."""

    read: frozenset[tuple[str, str]] = frozenset()
    """The functions whose loops are known."""
    loops: tuple[tuple[str, str, Count, Count], ...] = ()
    """The first and the last line of each."""
    mentions: tuple[tuple[str, str, Count, str], ...] = ()
    """A line, and the setting that it names."""


class Loader(Struct, frozen=True):
    dataset: str = ""
    num_workers: Count = 0
    persistent_workers: bool = False


class Usage(Struct, frozen=True):
    """Changes over the window. `running_s` and `runnable_s` are of the training thread."""

    seconds: Amount = 0.0
    cores: Count = 0
    first_core: Amount = 0.0
    """The lowest of those that it may use. Ranks that are pinned apart differ in it."""
    quota: Amount = 0.0
    user_s: Amount = 0.0
    system_s: Amount = 0.0
    minor_faults: Amount = 0.0
    major_faults: Amount = 0.0
    switches: Amount = 0.0
    running_s: Amount = 0.0
    runnable_s: Amount = 0.0
    pool_running_s: Amount = 0.0
    pool_runnable_s: Amount = 0.0
    """The same two, added up over the Python threads that lived through the window."""
    throttled_s: Amount = 0.0
    idle_s: Amount = 0.0
    stolen_s: Amount = 0.0
    children_s: Amount | None = None
    """The CPU time of the processes that it has started. An older agent did not note it."""

    def of_pool(self) -> Usage:
        """For a job whose work is on many threads. One that only wakes to hand it out waits for a
        core nearly whenever it is awake, which says nothing of the others."""
        return replace(self, running_s=self.pool_running_s, runnable_s=self.pool_runnable_s)

    @property
    def unscheduled_share(self) -> float:
        """Of the time for which the training thread could have run, the share with no core."""
        lost = max(self.runnable_s, 0)
        if lost + self.running_s < 0.05 * self.seconds:  # too little to tell
            return 0.0
        return min(lost / (lost + self.running_s), 0.99) if self.running_s > 0 else 0.0

    @property
    def kernel_share(self) -> float:
        """Of the process's CPU time."""
        return min(max(self.system_s, 0) / max(self.user_s + self.system_s, 1e-9), 1)

    def rate(self, amount: float) -> float:
        """For each second of the window."""
        return max(amount, 0) / self.seconds if self.seconds > 1e-3 else 0.0


class History(Struct, frozen=True):
    """The steps before the capture, oldest first."""

    last_step: Count = 0
    duration_us: tuple[Micros, ...] = ()
    gc_us: tuple[Micros, ...] = ()
    interrupted: bool = False
    """The job was taking no such steps, as in a long evaluation, so the window counts others."""


class Compilation(Struct, frozen=True):
    function: str = ""
    file: str = ""
    line: Count = 0
    start: Count = 0
    end: Count = 0
    reason: str = ""
    backward: bool = False


class Activity(Struct, frozen=True):
    kind: str = ""
    seconds: Amount = 0.0
    where: str | None = None
    stretches: Count = 0
    last_end_s: Amount | None = None


class Goodput(Struct, frozen=True):
    wall_s: Amount = 0.0
    activities: tuple[Activity, ...] = ()


class MemoryCurve(Struct, frozen=True):
    """Columns of readings from before the capture, oldest first."""

    age_s: tuple[Amount, ...] = ()
    step: tuple[Count, ...] = ()
    own_bytes: tuple[Count, ...] = ()
    workers_bytes: tuple[Count, ...] = ()
    shared_bytes: tuple[Count, ...] = ()
    device_bytes: tuple[Count, ...] = ()


class CpuCurve(Struct, frozen=True):
    """The training thread's CPU time at these Unix times, in the window and before it."""

    at_us: tuple[Count, ...] = ()
    ran_us: tuple[Count, ...] = ()


class Borrowed(Struct, frozen=True):
    """Stack samples from earlier steps of about the same length."""

    stacks: tuple[tuple[int, tuple[tuple[str, str, Count], ...]], ...] = ()
    samples: tuple[tuple[int, Annotated[int, Meta(ge=0, le=10**15)], int, str], ...] = ()
    """The thread, the nanoseconds since the first step began, the stack's id, and the state."""


class Facts(Struct, frozen=True):
    threads: Count = 0
    """torch's intra-op threads. Zero if the job was not surveyed."""
    local_ranks: Count = 1
    anomaly_mode: bool = False
    deterministic: bool = False
    mkldnn: bool = True
    tracer: str = ""
    """A debugging aid of the job's that is on, such as tracemalloc."""
    hooks: dict[str, Count] = {}
    """Module hooks' functions, each with the most hooks that a module has beside it."""
    emulated_type: str = ""
    """A 16-bit type that the model uses, and that its CPU cannot compute in."""
    updated_values: Count = 0
    stray_values: Count = 0
    """Of the parameters that get gradients, those that no optimizer holds."""
    timed_samples: bool = False
    """Whether samples were taken when due, and not when the job next released the GIL."""
    borrowed: Borrowed = Borrowed()
    optimizers: tuple[Optimizer, ...] = ()
    calls: tuple[ModuleCall, ...] = ()
    """The first module calls of a step."""
    loops: tuple[ModuleCall, ...] = ()
    """Modules that a step calls many times."""
    widest_layer: Layer = Layer()
    loss: Loss = Loss()
    code: Code = Code()
    loaders: tuple[Loader, ...] = ()
    generators: frozenset[str] = frozenset()
    compilations: tuple[Compilation, ...] = ()
    graph_breaks: tuple[str, ...] = ()
    usage: Usage = Usage()
    cpu_curve: CpuCurve = CpuCurve()
    history: History = History()
    goodput: Goodput = Goodput()
    memory_curve: MemoryCurve = MemoryCurve()
    own_work_ns: tuple[Count, ...] = ()
    """In each recent step, its device's time until it first reduced gradients."""
    health: dict[str, Amount] = {}
    """The gauges of its GPU, as the capture ended."""
    versions: str = ""
    change: PaceChange | None = None
    """A slowdown of the last day that has not been undone."""

    @property
    def low_precision(self) -> bool:
        types = {name for optimizer in self.optimizers for name in optimizer.values}
        return any(call.autocast for call in self.calls) or bool(types & {"float16", "bfloat16"})

    @property
    def batch(self) -> tuple[Tensor, ...]:
        """The inputs of the step's first module."""
        return next((call.tensors for call in self.calls if call.tensors), ())


def read_facts(metadata: Mapping[str, Any]) -> Facts:
    given, found = metadata.get(FACTS_KEY), {}
    for field in msgspec.structs.fields(Facts) if isinstance(given, dict) else ():
        with suppress(KeyError, msgspec.ValidationError, UnicodeError):
            found[field.name] = msgspec.convert(given[field.name], field.type)  # type: ignore[index]
    return Facts(**found)
