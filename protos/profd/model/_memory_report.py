"""What an agent reports about its memory, before anything is concluded from it."""

from __future__ import annotations

from msgspec import Struct

from profd.model._memory import MemorySnapshot, TensorBytes


class MemoryCurve(Struct, frozen=True, kw_only=True):
    """Columns of readings, oldest first."""

    age_s: tuple[float, ...] = ()
    step: tuple[int, ...] = ()
    own_bytes: tuple[int, ...] = ()
    workers_bytes: tuple[int, ...] = ()
    shared_bytes: tuple[int, ...] = ()
    device_bytes: tuple[int, ...] = ()


class Holder(Struct, frozen=True, kw_only=True):
    """An object that may explain growth."""

    kind: str = ""
    name: str = ""
    owner: str = ""
    type: str = ""
    where: str = ""
    length: int = 0
    items: str = ""
    bytes: int = 0
    bytes_per_s: float = 0.0
    bytes_per_step: float = 0.0
    is_bounded: bool = False
    has_graph: bool = False
    opaque: str = ""
    items_per_s: float = 0.0
    capacity: int = 0
    classes: tuple[str, ...] = ()
    is_near: bool = False


class MemoryReport(Struct, frozen=True, kw_only=True):
    resident_bytes: int = 0
    room_bytes: int | None = None
    device_capacity_bytes: int = 0
    curve: MemoryCurve = MemoryCurve()
    seconds: float = 0.0
    steps: int = 0
    tensors: TensorBytes = TensorBytes()
    host_tensor_bytes: int = 0
    step_peak_bytes: int = 0
    holders: tuple[Holder, ...] = ()
    is_partial: bool = False
    problem: str = ""
    snapshot: MemorySnapshot | None = None
    skipped: tuple[str, ...] = ()

    @property
    def used_bytes(self) -> int:
        """On the host, with its workers."""
        return self.resident_bytes + sum(self.curve.workers_bytes[-1:])
