"""Tells from a stack whether a rank is waiting for others."""

from __future__ import annotations

from collections.abc import Sequence

from profd.agent._shared.paths import describe, is_library
from profd.model._watching import Frame

_DISTRIBUTED = ("/torch/distributed/", "/torch/nn/parallel/distributed.py")
_BACKWARD = ("_engine_run_backward", "backward")


def describe_stack(frames: Sequence[Frame]) -> str:
    return describe(tuple((frame.function, frame.file, frame.line) for frame in frames))


def abridged(frames: Sequence[Frame], count: int) -> list[Frame | None]:
    """The innermost frames, and the job's own line even if it is above those. None is a gap."""
    own = max((at for at, frame in enumerate(frames) if not is_library(frame.file)), default=-1)
    if 0 <= own < len(frames) - count:
        shown = [frames[own], None, *frames[2 - count :]]
        return [None, *shown] if own else shown
    return [None, *frames[-count:]] if len(frames) > count else list(frames)


def stack_key(frames: Sequence[Frame]) -> tuple[tuple[str, str, int], ...]:
    """A key that is equal for equal stacks. It drops class names, which py-spy does not give."""
    return tuple((frame.function.rpartition(".")[2], frame.file, frame.line) for frame in frames)


def may_wait_for_ranks(frames: Sequence[Frame]) -> bool:
    return bool(collective_in(frames)) or in_backward(frames)


def collective_in(frames: Sequence[Frame]) -> str:
    """The name of the torch.distributed call in which the stack ends, or "" if there is none."""
    if not (frames and any(part in frames[-1].file for part in _DISTRIBUTED)):
        return ""
    calls = [frame for frame in frames if frame.file.endswith("distributed_c10d.py")]
    return (calls[0] if calls else frames[-1]).function


def in_backward(frames: Sequence[Frame]) -> bool:
    """Whether the stack ends in autograd's backward pass, where DDP waits for other ranks."""
    return any(f.function in _BACKWARD and "/torch/autograd/" in f.file for f in frames[-1:])
