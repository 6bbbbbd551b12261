"""Tells from a stack whether a rank is waiting for others."""

from __future__ import annotations

from collections.abc import Sequence

from profd._diagnosis import libraries, places
from profd._diagnosis.frames import Frame as StackFrame
from profd._diagnosis.frames import Stack, line_label
from profd._diagnosis.libraries import matches, shows
from profd.model._watching import Frame


def as_stack(frames: Sequence[Frame]) -> Stack:
    return tuple(StackFrame(frame.function, frame.file, frame.line) for frame in frames)


def describe_stack(frames: Sequence[Frame]) -> str:
    return line_label(site) if (site := places.site(as_stack(frames))) else ""


def abridged(frames: Sequence[Frame], count: int) -> list[Frame | None]:
    """The innermost frames, and the job's own line even if it is above those. None is a gap."""
    own = max(places.own_frames(as_stack(frames)), default=-1)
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
    if not shows(as_stack(frames[-1:]), f"{libraries.DISTRIBUTED}|{libraries.DDP}"):
        return ""
    stack = as_stack(frames)
    calls = [frame for frame in stack if matches(frame, libraries.COLLECTIVE)]
    return (calls[0] if calls else stack[-1]).function


def in_training_step(frames: Sequence[Frame]) -> bool:
    """Whether the stack is anywhere in a backward pass, or in a call of DDP's."""
    return shows(as_stack(frames), f"{libraries.BACKWARD}|{libraries.DDP}")


def in_ddp_forward(frames: Sequence[Frame]) -> bool:
    stack = as_stack(frames)
    return shows(stack, libraries.DDP) and not shows(stack, libraries.BACKWARD)


def in_backward(frames: Sequence[Frame]) -> bool:
    """Whether the stack ends in autograd's backward pass, where DDP waits for other ranks."""
    return shows(as_stack(frames[-1:]), libraries.BACKWARD)
