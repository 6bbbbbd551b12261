"""Which processes make up a job, and which of its ranks are missing.

A daemon applies these functions to its own agents, and a client to the agents of many hosts.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from profd.agent._shared import reasons
from profd.model._checks import MAX_RANKS
from profd.model._command import program
from profd.model._errors import Invalid, NotFound
from profd.model._records import Process, Role, Selector, State, Target

_LAUNCHER = re.compile(
    r"""(\S*/)?
    ( torchrun | deepspeed | ds | accelerate-launch | accelerate\s+launch
    # These are run as a module, or by the path of their file.
    | ( torch[./]distributed[./](run|launch)
      | accelerate[./]commands[./]launch
      | deepspeed[./]launcher[./](launch|runner)
      ) (\.py)?
    | accelerate[./]commands[./]accelerate_cli(\.py)?\s+launch
    ) (\s|$)""",
    re.VERBOSE,
)
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_JOBS_SHOWN = 5


def parse_ranks(text: str) -> tuple[int, ...]:
    """Parse a list of ranks such as `0,4-7`."""
    ranks: set[int] = set()
    for part in dict.fromkeys(text.replace(" ", "").split(",")):
        match = _RANGE.fullmatch(part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise Invalid(f"{text[:100]!r} is not a list of ranks. Write it like 0,4-7.")
        if (last := int(match[2] or match[1])) >= MAX_RANKS:
            raise Invalid(f"Ranks go from 0 to {MAX_RANKS - 1:,}, not to {last}.")
        ranks.update(range(int(match[1]), last + 1))
    return tuple(sorted(ranks))


def format_ranks(ranks: Iterable[int]) -> str:
    """Format ranks as a list such as `0,4-7`, which `parse_ranks` reads."""
    runs = groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0])
    spans = ([rank for _, rank in run] for _, run in runs)
    return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)


def is_launcher(process: Process) -> bool:
    return process.role is Role.PROCESS and bool(_LAUNCHER.match(program(process.command)))


def can_train(process: Process) -> bool:
    """Whether the process runs torch, or might, and is neither a launcher nor a loader worker."""
    has_torch = process.torch_version or process.step or process.refusal or process.stale
    return bool(has_torch) and process.role is not Role.WORKER and not is_launcher(process)


def ranks_among(processes: Sequence[Process]) -> list[Process]:
    """The trainers, and one process for each rank that has yet to take a step.

    A rank's child processes inherit its number, so `processes` must list parents before children.
    """
    found = [p for p in processes if p.role is Role.TRAINER]
    seen = {(p.job, p.rank) for p in found}
    for process in filter(can_train, processes):
        if process.rank is not None and (process.job, process.rank) not in seen:
            seen.add((process.job, process.rank))
            found.append(process)
    return found


def is_in_jobs(process: Process, jobs: Collection[str]) -> bool:
    """Whether the process is in one of these jobs, by its job's name or its scheduler's id."""
    return process.job in jobs or any(name in jobs for name in process.job_ids)


def matches(process: Process, selector: Selector) -> bool:
    """Whether the process matches the selector's jobs and ranks. Only a daemon can match pids."""
    return (not selector.jobs or is_in_jobs(process, selector.jobs)) and (
        not selector.ranks or process.rank in selector.ranks
    )


def choose_job(processes: Sequence[Process], jobs: Sequence[str], where: str) -> list[Process]:
    """The ranks of the named jobs. With no names, the ranks of the only running job.

    `where` is a phrase for error messages, such as "on this host".
    """
    wanted = set(jobs)
    named = [p for p in processes if not jobs or is_in_jobs(p, wanted)]
    found = ranks_among(named) or list(filter(can_train, named))
    names = sorted({p.job for p in found or filter(can_train, processes)})
    known = ", ".join(repr(name) if name else "one with no name" for name in names[:_JOBS_SHOWN])
    if len(names) > _JOBS_SHOWN:
        known += ", and more"
    if not found:
        what = f"No process of the job {jobs[0]!r}" if len(jobs) == 1 else "No process of a job"
        hint = f"There are: {known}." if names else "Start it with `profctl run -- COMMAND`."
        raise NotFound(f"{what} has an agent and torch {where}. {hint}")
    if not jobs and len(names) > 1:
        raise Invalid(f"There are {len(names)} jobs {where}: {known}. Choose one with --job.")
    return found


def keep_ranks(processes: Sequence[Process], selector: Selector, where: str) -> list[Process]:
    """The processes that have the selector's ranks, sorted by rank."""
    wanted = set(selector.ranks)
    kept = [p for p in processes if not wanted or p.rank in wanted]
    if not kept:
        there = format_ranks(p.rank for p in processes if p.rank is not None)
        hint = f"It has {there} there." if there else "It has no ranks: leave --ranks out."
        raise NotFound(f"The job has no rank {format_ranks(wanted)} {where}. {hint}")
    return sorted(kept, key=lambda p: (p.rank or 0, p.host, p.pid))


def expected_ranks(processes: Sequence[Process]) -> range:
    """Every rank that the job should have, going by the largest world size reported."""
    return range(min(max(p.world_size or 0 for p in processes), MAX_RANKS))


def missing_targets(
    present: Sequence[Process], expected: Iterable[int], reason: str
) -> list[Target]:
    """A failed target for each expected rank that is not present."""
    missing = sorted(set(expected) - {process.rank for process in present})
    return [
        Target(rank=rank, state=State.FAILED, reason=reason, reason_code=reasons.MISSING)
        for rank in missing
    ]
