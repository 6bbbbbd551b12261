"""Compares the stacks of a hung job's ranks, to find the rank that the others are waiting for."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct, field

from profd._diagnosis.hangs.explanation import Hang, Waiting
from profd._diagnosis.hangs.frames import (
    collective_in,
    describe_stack,
    in_backward,
    may_wait_for_ranks,
)
from profd._diagnosis.hangs.ranks import STOPPED
from profd.model import Frame, Process, Thread, jobs
from profd.model._text import duration

# The values of `ProcessSnapshot.source`.
FROM_AGENT, FROM_PY_SPY = "agent", "py-spy"

_GROUPS_DESCRIBED = 4
_NO_HANG = Hang()


class ProcessSnapshot(Struct, frozen=True, kw_only=True):
    """What one process was running when it was read. A rank that is missing has pid 0."""

    pid: int
    rank: int | None
    host: str
    step: int | None = None
    """None, like `since_step_s`, unless the process's agent answered."""
    since_step_s: float | None = None
    stepping: bool = False
    source: str = ""
    """What read the threads: "agent" or "py-spy"."""
    unresponsive: str = field(default="", name="silence")
    """Why the agent could not answer: "gil" or "stopped". Its JSON key is the released one."""
    problem: str = ""
    """Why the process could not be read at all."""
    threads: tuple[Thread, ...] = ()

    @property
    def label(self) -> str:
        """How messages name this process."""
        return Process(pid=self.pid, rank=self.rank).label

    @property
    def frames(self) -> tuple[Frame, ...]:
        """The training thread's stack, outermost frame first."""
        return next((thread.frames for thread in self.threads if thread.training), ())


class HangDiagnosis(Struct, frozen=True, kw_only=True):
    finding: str
    """A few sentences on where the ranks are. Empty if no process could be read."""
    differs: tuple[ProcessSnapshot, ...] = ()
    """The processes that stand out from the rest, and so probably hold the job up."""
    processes: tuple[ProcessSnapshot, ...] = ()
    culprits: tuple[int, ...] = ()
    """The ranks at the root of the hang, including any that have died. Empty if none is known."""
    kind: str = ""
    """Of the hang, if the ranks' collectives show it. docs/hangs.md lists the kinds."""
    waits: tuple[Waiting, ...] = ()
    """Who is blocked in which collective."""


Group = list[ProcessSnapshot]
"""Processes whose training threads have the same stack."""


def compare(processes: Sequence[ProcessSnapshot], hang: Hang = _NO_HANG) -> HangDiagnosis:
    """`hang` is what the ranks' collectives show. The stacks decide only if that names nobody."""
    if hang.culprits:
        sentences = [_time_since_step(processes), hang.finding]
        outliers = [process for process in processes if process.rank in hang.culprits]
        sentences += [_resume(process) for process in outliers if process.unresponsive == STOPPED]
    else:
        sentences, outliers = _explain(processes)
        if hang.finding and not outliers:
            sentences = [_time_since_step(processes), hang.finding]
    ranks = sorted(process.rank for process in outliers if process.rank is not None)
    return HangDiagnosis(
        finding=" ".join(filter(None, sentences)),
        differs=tuple(outliers),
        processes=tuple(processes),
        culprits=hang.culprits or tuple(ranks),
        kind=hang.kind,
        waits=hang.waits,
    )


def stack_key(frames: Sequence[Frame]) -> tuple[tuple[str, str, int], ...]:
    """A key that is equal for equal stacks. It drops class names, which py-spy does not give."""
    return tuple((frame.function.rpartition(".")[2], frame.file, frame.line) for frame in frames)


def name_processes(processes: Sequence[ProcessSnapshot]) -> str:
    if len(processes) == 1:
        return processes[0].label
    if all(process.rank is not None for process in processes):
        return f"ranks {jobs.format_ranks(process.rank or 0 for process in processes)}"
    return f"pids {', '.join(str(process.pid) for process in processes)}"


def _explain(processes: Sequence[ProcessSnapshot]) -> tuple[list[str], list[ProcessSnapshot]]:
    """The sentences of the finding, and the processes that differ."""
    if any(p.stepping for p in processes) and not any(map(_is_stuck, processes)):
        return ["The job is taking steps, so these stacks are only a snapshot."], []
    by_stack: dict[object, Group] = {}
    for process in processes:
        if process.frames or process.unresponsive:
            by_stack.setdefault((stack_key(process.frames), process.unresponsive), []).append(
                process
            )
    groups = sorted(by_stack.values(), key=len)
    if not groups:
        return [], []
    sentences = [_time_since_step(processes)]
    if len(groups) == 1:
        sentences.append(_describe_group(groups[0]))
        if len(groups[0]) > 1 and collective_in(groups[0][0].frames):
            sentences.append(
                "No rank differs. They may be waiting for one that is not shown here, or for the "
                "network, or have called it with different arguments."
            )
        return sentences, []
    outliers = _outliers(groups)
    if outliers:
        sentences.append(
            f"{name_processes(outliers).capitalize()} differ{'s' * (len(outliers) == 1)}."
        )
    first = [group for group in groups if group[0] in outliers]
    rest = [group for group in reversed(groups) if group not in first]
    sentences += map(_describe_group, [*first, *rest][:_GROUPS_DESCRIBED])
    if all(_is_waiting(g[0]) for g in groups) and any(collective_in(g[0].frames) for g in groups):
        sentences.append("They all wait, in different places, so their collectives may not match.")
    return sentences, outliers


def _outliers(groups: list[Group]) -> list[ProcessSnapshot]:
    """Tries the signs of a culprit, strongest first, until one fits at most half of the ranks."""
    steps = [process.step for group in groups for process in group if process.step is not None]
    largest = len(groups[-1])
    for suspects in (
        [group for group in groups if group[0].unresponsive],
        [group for group in groups if not _is_waiting(group[0])],
        [group for group in groups if len(group) < largest],
        [group for group in groups if all(p.step == min(steps, default=-1) for p in group)],
    ):
        processes = [process for group in suspects for process in group]
        if 0 < len(processes) <= sum(map(len, groups)) / 2:
            return processes
    return []


def _is_stuck(process: ProcessSnapshot) -> bool:
    return bool(process.unresponsive or (process.step and not process.stepping))


def _is_waiting(process: ProcessSnapshot) -> bool:
    return not process.unresponsive and may_wait_for_ranks(process.frames)


def _time_since_step(processes: Sequence[ProcessSnapshot]) -> str:
    times = [process.since_step_s for process in processes if process.since_step_s is not None]
    if times and not any(process.stepping for process in processes):
        return f"No step has ended for {duration(min(times) * 1e3)}."
    return ""


def _resume(process: ProcessSnapshot) -> str:
    return f"`kill -CONT {process.pid}` resumes it."


def _describe_group(group: Group) -> str:
    process = group[0]
    subject = f"{name_processes(group).capitalize()} {'is' if len(group) == 1 else 'are'}"
    where = f" in {describe_stack(process.frames)}" if process.frames else ""
    if process.unresponsive == STOPPED:
        return f"{subject} stopped{where}. {_resume(process)}"
    if process.unresponsive:
        return f"{subject} {'stuck' if where else 'probably stuck'} with the GIL held{where}."
    if call := collective_in(process.frames):
        return f"{subject} waiting for {call}{where}."
    return f"{subject}{' in backward, called' if in_backward(process.frames) else ''}{where}."
