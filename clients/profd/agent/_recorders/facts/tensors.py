"""Describes a tensor of the job's without running an operator, which the trace would show."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS_READ = 256
_MAX_TOKENS_READ = 1 << 16
_MIN_ROW = 16
_SMALLEST_NORMAL = 2.0**-126


def is_plain(value: object) -> bool:
    """A subclass may run the job's code for any question."""
    return type(value) in _PLAIN and not value.is_nested  # type: ignore[attr-defined]


def describe(tensor: Any) -> dict[str, Any]:
    """Call it on the thread that owns the tensor, with torch functions disabled."""
    found = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
    if tensor.dtype is torch.float32 and (data := _read(tensor, _FLOATS_READ)):
        found["floats"] = data
    elif tensor.dtype is torch.int64 and tensor.dim() == 2 and tensor.shape[1] >= _MIN_ROW:
        found["tokens"] = _read(tensor, _MAX_TOKENS_READ)
    return found


def digest(found: dict[str, Any]) -> dict[str, Any]:
    """Replace the copied values by figures. It takes longer, so the job's thread leaves it."""
    if data := found.pop("floats", b""):
        values = memoryview(data).cast("f")
        found["denormal"] = sum(0 < abs(v) < _SMALLEST_NORMAL for v in values) / len(values)
    if data := found.pop("tokens", b""):
        width = 8 * found["shape"][1]
        rows = [data[at : at + width] for at in range(0, len(data) - width + 1, width)][:64]
        if rows and len({row[-8:] for row in rows}) <= 1 + len(rows) // 4:
            found["lengths"] = [_length_before_padding(row) for row in rows]
    return found


def describe_loss(logits: Any, targets: Any, ignored: Any) -> dict[str, Any]:
    if not (is_plain(logits) and is_plain(targets) and type(ignored) is int):
        return {}
    found: dict[str, Any] = {"values": logits.numel()}
    if targets.dtype is torch.int64:
        found["targets"] = _read(targets, _MAX_TOKENS_READ), ignored
    return found


def digest_loss(found: dict[str, Any]) -> dict[str, Any]:
    data, ignored = found.pop("targets", (b"", 0))
    if data:
        found["ignored"] = memoryview(data).cast("q").tolist().count(ignored) / (len(data) // 8)
    return found


def _length_before_padding(row: bytes) -> int:
    """A row of one value, such as a mask of ones, has no padding."""
    low, high = 0, len(row) // 8
    while low < high:
        middle = (low + high) // 2
        padded = row.endswith(row[-8:] * (len(row) // 8 - middle))
        low, high = (low, middle) if padded else (middle + 1, high)
    return low or len(row) // 8


def _read(tensor: Any, count: int) -> bytes:
    """The first values of a dense tensor in the host's memory, or nothing."""
    if not (tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()):
        return b""
    # A functorch wrapper has no memory, FSDP frees a parameter's, and a lazy clone would be copied.
    if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor):
        return b""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._C._is_cow_tensor(tensor):
        return b""
    size = min(count, tensor.numel()) * tensor.element_size()
    if tensor.storage_offset() * tensor.element_size() + size > tensor.untyped_storage().nbytes():
        return b""
    return ctypes.string_at(tensor.data_ptr(), size) if size else b""
