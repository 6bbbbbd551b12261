"""Formats the times, names and advice that verdicts share."""

from __future__ import annotations

from typing import NamedTuple

from profd.model.summary import VerdictKind
from profd.trace._analysis.rank import RankTime

# For each thing that a verdict may ask for: the advice for profd, and that for torch.profiler.
_HOW_TO_RECORD = {
    "stacks": ("Capture again with --stacks", "Profile again with with_stack=True"),
    "steps": ("Capture more steps, as with --pa 20,", "Profile at least ten steps"),
    "lighter": ("Capture again without --stacks", "Profile again without with_stack"),
    "longer": ("Capture for longer, as with --duration 30s,", "Profile many more steps"),
    "operators": (
        "Capture again without --scopes and --activities",
        "Profile again with ProfilerActivity.CPU among the activities",
    ),
    "workers": (
        "Capture again with --workers",
        "Profile once with num_workers=0 and with_stack=True",
    ),
    "flops": ("Capture again with --flops", "Profile again with record_shapes=True"),
    "device": (
        "To record the device, capture again without --activities. If you gave none, the notes in "
        "`profctl show` say why it was left out",
        "Profile again with the device's ProfilerActivity among the activities",
    ),
    "kernels": (
        "To record the device, stop any other GPU profiler, such as Nsight, and capture again; "
        "`profctl show` lists the other causes",
        "To record the device, stop any other GPU profiler, such as Nsight, and profile again. "
        "Look for the profiler's warnings, such as CUPTI's, in the job's output",
    ),
    "ranks": ("Capture every rank", "Summarise a folder with the traces of every rank"),
}


class Wording(NamedTuple):
    """`{}` stands for the function's name."""

    cause: str
    kind: VerdictKind
    gain: float
    headline: str
    advice: str


def how_to_record(rank: RankTime, wanted: str) -> str:
    """Advice on how to record `wanted`, for whichever profiler recorded this rank."""
    if rank.is_etdump:
        return "Record more runs in the ETDump"
    return _HOW_TO_RECORD[wanted][rank.rank.options is None]


def time_text(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= 0.9995 * size:
            return f"{nanoseconds / size:.{2 if nanoseconds < 10 * size else 1}f} {unit}"
    return f"{nanoseconds / 1e3:.{1 if nanoseconds < 1e4 else 0}f} µs"


def per_step_text(rank: RankTime, total: float) -> str:
    """A total over the window, as in "50.0 ms a step"."""
    return f"{time_text(total / len(rank.lengths))} {'a step' if rank.numbers else 'in all'}"


def share_text(rank: RankTime, total: float) -> str:
    """A total over the window, as in "50.0 ms of the 62.5 ms step (80%)"."""
    steps = len(rank.lengths)
    whole = f"{time_text(rank.total / steps)} {'step' if rank.numbers else 'trace'}"
    return f"{time_text(total / steps)} of the {whole} ({total / rank.total:.0%})"


def count_text(rank: RankTime, total: int, noun: str) -> str:
    """As in "A step has 1,200 kernels"."""
    each = total / len(rank.lengths)
    if round(each if each >= 1 else total) == 1:
        noun = noun.removesuffix("s")
    if each < 1:
        return f"The {len(rank.lengths):,} steps have {total:,} {noun}"
    return f"{'A step' if rank.numbers else 'The trace'} has {each:,.0f} {noun}"


def short_name(name: str) -> str:
    """Cut a name to 80 characters. A kernel's name can have thousands."""
    return name if len(name) <= 80 else name[:79] + "…"
