"""Puts what was read of a job's processes to the diagnosis of hangs, and holds the answer."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from profd._diagnosis.deaths.order import describe_end, with_the_dead
from profd._diagnosis.hangs.chain import with_chains
from profd._diagnosis.hangs.explanation import Hang, Waiting, explain_hang
from profd._diagnosis.hangs.ranks import MISSING, STOPPED, Rank
from profd._diagnosis.hangs.roots import ABSENT
from profd._diagnosis.hangs.waits import Chain
from profd.model import Death, Frame, Process, ProcessStacks, Thread, jobs
from profd.model._collectives import Collectives
from profd.model._text import duration

# The values of `ProcessSnapshot.source`.
FROM_AGENT, FROM_PY_SPY = "agent", "py-spy"

_RESUMED = 4
_NOT_HERE = "it has ended, has no agent, or is on another host (see --hosts)"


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
    children: tuple[ProcessSnapshot, ...] = ()
    """The descendants that its wait leads through."""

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
    """Of the hang, if that can be told. docs/hangs.md lists the kinds."""
    waits: tuple[Waiting, ...] = ()
    """Who is blocked in which collective."""


def diagnose(
    processes: Sequence[ProcessSnapshot],
    found: Sequence[ProcessStacks],
    deaths: Sequence[Death] = (),
) -> HangDiagnosis:
    """`found` is what the agent of each process gave, and `deaths` are those of their run."""
    pairs = list(zip(processes, found, strict=True))
    ranked = {pair[0].rank: pair for pair in pairs if pair[0].rank is not None}
    if ranked and len(ranked) == sum(process.rank is not None for process in processes):
        numbered = {number: process for number, (process, _) in ranked.items()}
        ranks = (_rank(n, process, each) for n, (process, each) in ranked.items())
        hang = explain_hang(with_the_dead(ranks, found, deaths))
        culprits = hang.culprits
        families = {number: each for number, (_, each) in ranked.items()}
    else:  # they are not the ranks of one job
        numbered, families = dict(enumerate(processes)), dict(enumerate(found))
        hang = explain_hang(
            (_rank(number, *pair, is_alone=True) for number, pair in enumerate(pairs)),
            lambda numbers: name_processes([processes[number] for number in numbers]),
        )
        culprits = tuple(sorted(r for n in hang.culprits if (r := processes[n].rank) is not None))
    hang, chains = with_chains(hang, families)
    processes = [_with_children(process, chains) for process in processes]
    numbered = {n: _with_children(process, chains) for n, process in numbered.items()}
    stopped = [process.pid for process in processes if process.unresponsive == STOPPED]
    sentences = [_time_since_step(processes), hang.finding]
    if not hang.finding and any(process.stepping for process in processes):
        sentences = ["The job is taking steps, so these stacks are only a snapshot."]
    sentences += [f"`kill -CONT {pid}` resumes it." for pid in stopped[:_RESUMED]]
    is_told = any(chain.nodes[0].is_exiting for chain in chains)
    sentences += [_exiting(found, hang, is_told), _maybe_slow(found, hang.kind, culprits)]
    return HangDiagnosis(
        finding=" ".join(filter(None, sentences)),
        differs=tuple(numbered[number] for number in hang.culprits if number in numbered),
        processes=tuple(sorted(processes, key=lambda process: process.rank or 0)),
        culprits=culprits,
        kind=hang.kind,
        waits=hang.waits,
    )


def name_processes(processes: Sequence[ProcessSnapshot]) -> str:
    if len(processes) == 1:
        return processes[0].label
    if all(process.rank is not None for process in processes):
        return f"ranks {jobs.format_ranks(process.rank or 0 for process in processes)}"
    return f"pids {', '.join(str(process.pid) for process in processes)}"


def _rank(
    number: int, process: ProcessSnapshot, found: ProcessStacks, is_alone: bool = False
) -> Rank:
    record = found.collectives
    if record and is_alone:  # its collectives are not with these others
        record = Collectives(problem="it is no rank of theirs", backlog=record.backlog)
    if not process.pid:
        return Rank(number, None, (), MISSING, _NOT_HERE)
    return Rank(
        number,
        record,
        process.frames,
        process.unresponsive,
        step=process.step,
        is_stepping=process.stepping,
        gauges=found.process.gauges,
    )


def _time_since_step(processes: Sequence[ProcessSnapshot]) -> str:
    times = [process.since_step_s for process in processes if process.since_step_s is not None]
    if times and not any(process.stepping for process in processes):
        return f"No step has ended for {duration(min(times) * 1e3)}."
    return ""


def _with_children(process: ProcessSnapshot, chains: Sequence[Chain]) -> ProcessSnapshot:
    own = (chain for chain in chains if chain.nodes[0].owner.process.label == process.label)
    below = {node.pid: node.owner for chain in own for node in chain.nodes}
    children = (
        ProcessSnapshot(pid=pid, rank=None, host=process.host, threads=each.threads)
        for pid, each in below.items()
        if pid != process.pid
    )
    return replace(process, children=tuple(children))


def _exiting(found: Sequence[ProcessStacks], hang: Hang, is_told: bool) -> str:
    if not (endings := [each.ending for each in found if each.ending]):
        return ""
    first = min(endings, key=lambda death: death.time)
    subject = first.label.capitalize()
    raised = f"{subject} {describe_end(first).rstrip('.')}, in {first.where}."
    has_news = first.exception and not hang.culprits
    if is_told:
        return raised if has_news else ""
    subject = f"{raised} It" if has_news else subject
    others = f", like {len(endings) - 1} more" if endings[1:] else ""
    return f"{subject} has ended its program, but has yet to exit{others}."


def _maybe_slow(found: Sequence[ProcessStacks], kind: str, culprits: Sequence[int]) -> str:
    process = next((each.process for each in found if each.process.rank in culprits), None)
    longest_ms = (process and process.longest_step_ms) or 0
    if kind != ABSENT or not process or (process.since_step_s or 0) * 1e3 >= longest_ms:
        return ""
    return f"A recent step took {duration(longest_ms)}, so it may only be late."
