"""The values that describe what holds a process's memory."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from profd.model._records import Process

_Count = Annotated[int, Meta(ge=0)]

# The values of `Usage.resource`.
DESCRIPTORS, THREADS, CHILDREN = "descriptors", "threads", "children"
SHARED_MEMORY, MAPPINGS = "shared_memory", "mappings"


class TensorBytes(Struct, frozen=True, kw_only=True):
    parameters: int | None = None
    gradients: int | None = None
    optimizer: int | None = None


class Leak(Struct, frozen=True, kw_only=True):
    pid: int = 0
    kind: str = ""
    where: str = ""
    holder: str = ""
    bytes_per_step: float | None = None
    bytes_per_s: float = 0.0
    description: str = ""
    advice: str = ""
    count_per_step: float | None = None
    count_per_s: float = 0.0


class Usage(Struct, frozen=True, kw_only=True):
    """Of something that a process can run out of, other than memory."""

    resource: str = ""
    pid: int = 0
    age_s: tuple[float, ...] = ()
    used: tuple[_Count, ...] = ()
    limit: _Count | None = None
    limit_name: str = ""
    kind: str = ""
    own_share: float = 0.0

    @property
    def share(self) -> float:
        """Of its limit, at the last reading."""
        return self.used[-1] / self.limit if self.used and self.limit else 0.0


class DeviceMemory(Struct, frozen=True, kw_only=True):
    device: _Count = 0
    reserved_bytes: _Count = 0
    allocated_bytes: _Count = 0
    fragmented_bytes: _Count = 0
    largest_free_bytes: _Count = 0
    segments: _Count = 0
    failed_bytes: _Count = 0
    failures: _Count = 0
    failed_at: str = ""
    device_free_bytes: _Count | None = None
    last_allocated_bytes: _Count | None = None
    pool_free_bytes: _Count = 0
    pending_bytes: _Count = 0


class MemorySite(Struct, frozen=True, kw_only=True):
    where: str = ""
    bytes: _Count = 0
    blocks: _Count = 0
    grown_bytes: _Count = 0
    device: _Count | None = None


class MemorySnapshot(Struct, frozen=True, kw_only=True):
    """The state of CUDA's caching allocator. A device that ran out of memory is as it was then."""

    devices: tuple[DeviceMemory, ...] = ()
    sites: tuple[MemorySite, ...] = ()
    allocations: _Count = 0


class ProcessMemory(Struct, frozen=True, kw_only=True):
    process: Process
    bytes: int = 0
    growth_bytes_per_step: float | None = None
    growth_bytes_per_s: float | None = None
    tensors: TensorBytes = TensorBytes()
    step_peak_bytes: int = 0
    other_bytes: int = 0
    limit_bytes: int | None = None
    seconds_to_limit: float | None = None
    first_limit: str = ""
    resources: tuple[Usage, ...] = ()
    leaks: tuple[Leak, ...] = ()
    finding: str = ""
    notes: tuple[str, ...] = ()
    snapshot: MemorySnapshot | None = None
