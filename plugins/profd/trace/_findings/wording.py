"""Formats the times, names and advice that findings share."""

from __future__ import annotations

from collections.abc import Sequence

from profd._diagnosis.frames import name_of as name_of
from profd.model._records import is_past
from profd.trace._analysis.account import Account
from profd.trace._analysis.operators import is_compiled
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


def how_to_record(rank: RankTime, wanted: str) -> str:
    """Advice on how to record `wanted`, for whichever profiler recorded this rank."""
    options = rank.rank.options
    if rank.is_etdump:
        return "Record more runs in the ETDump"
    if rank.only_sampled and wanted != "longer":
        return "Record steps and operators, with `profctl trigger --attach`"
    if wanted == "operators" and not rank.has_operators.all():
        return "Capture without --last, or start the job with PROFD_RECORDER=always"
    if wanted == "device" and options and is_past(options):
        return "To see the device's kernels, capture without --last"
    return _HOW_TO_RECORD[wanted][options is None]


def fewer_calls(rank: RankTime) -> str:
    if rank.is_etdump:
        return "Lower more of the model to a delegate, which runs many operators in one call."
    ways, optimizers = ["use a larger batch"], rank.facts.optimizers
    if any(each.can_fuse and not each.fused for each in optimizers):
        ways.append("give the optimizer fused=True")
    if not is_compiled(rank):
        ways.append("use torch.compile")
    ways.append("replace Python loops with tensor operations")
    return f"Do more in each operator: {listed(ways, 'or')}."


def listed(items: Sequence[str], conjunction: str) -> str:
    """As in "a, b or c"."""
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}" if items[1:] else "".join(items)


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def time_text(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= 0.9995 * size:
            return f"{nanoseconds / size:.{2 if nanoseconds < 10 * size else 1}f} {unit}"
    return f"{nanoseconds / 1e3:.{1 if nanoseconds < 1e4 else 0}f} µs"


def share_text(account: Account, time: float) -> str:
    """A part of the mean step, as in "50.0 ms of the 62.5 ms step (80%)"."""
    whole = f"the {time_text(account.step)} {'step' if account.rank.numbers else 'trace'}"
    if account.rank.by_clock:
        whole = f"every {time_text(account.step)}"
    return f"{time_text(time)} of {whole} ({time / account.step:.0%})"


def count_text(account: Account, count: int, noun: str) -> str:
    """As in "A step has 1,200 kernels"."""
    each = account.per_step(count)
    if round(each if each >= 1 else count) == 1:
        noun = noun.removesuffix("s")
    if each < 1:
        return f"The {account.rank.has_operators.sum():,} steps have {count:,} {noun}"
    subject = "A step" if account.rank.numbers else "The trace"
    if account.rank.by_clock:
        subject = f"Every {time_text(account.step)}"
    return f"{subject} has {each:,.0f} {noun}"


def short_name(name: str) -> str:
    """Cut a name to 80 characters. A kernel's name can have thousands."""
    return name if len(name) <= 80 else name[:79] + "…"
