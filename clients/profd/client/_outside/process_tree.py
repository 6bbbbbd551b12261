"""Finds a process's descendants, and tells their roles without the help of an agent."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property

from profd import host
from profd.agent._process.identity import launcher_rank
from profd.client._outside.ptrace_rights import no_such_process
from profd.model import NotFound, Process, jobs
from profd.model._command import program
from profd.model._secrets import mask

_LIBRARY_HELPER = re.compile(
    r"\S*_inductor/compile_worker|(import sys; )?from multiprocessing\.resource_tracker import"
)


@dataclass(frozen=True)
class HostProcess:
    """A process on this host. Each property is read once, and is empty if it cannot be read."""

    pid: int
    ancestors: tuple[int, ...] = ()
    """The pids above it within the tree, nearest first."""

    @cached_property
    def name(self) -> str:
        return host.name(self.pid)

    @cached_property
    def command(self) -> str:
        return mask(host.command(self.pid))

    @cached_property
    def environment(self) -> dict[str, str]:
        return host.environment(self.pid)

    @cached_property
    def maps(self) -> str:
        return host.proc_file(self.pid, "maps")

    @cached_property
    def rank_and_world(self) -> tuple[int | None, int | None]:
        return launcher_rank(self.environment)

    @property
    def rank(self) -> int | None:
        return self.rank_and_world[0]

    @property
    def has_torch(self) -> bool:
        return "/libtorch_python.so" in self.maps

    @property
    def is_worker(self) -> bool:
        return self.name == "pt_data_worker"  # torch's name for a DataLoader's workers


def possible_trainers(processes: list[HostProcess]) -> list[HostProcess]:
    """Leaves out workers, launchers and libraries' helpers, which have torch but take no steps."""
    workers = {process.pid for process in processes if process.is_worker}
    rest = [
        process
        for process in processes
        if workers.isdisjoint((process.pid, *process.ancestors))
        and process.name != "pt_elastic"
        and not _LIBRARY_HELPER.match(program(process.command))
    ]
    # A command can look like a launcher's by accident, so it must also have a rank under it.
    parents = {pid for process in rest if process.rank is not None for pid in process.ancestors}
    return [
        p for p in rest if not (p.pid in parents and jobs.is_launcher(Process(command=p.command)))
    ]


def process_tree(pid: int) -> list[HostProcess]:
    """The process and its descendants, with parents before their children.

    The calling process is left out: it may be running under the shell that `pid` names.
    """
    if not host.is_alive(pid):
        raise no_such_process(pid)
    if (leader := host.status_field(pid, "Tgid")) not in ("", str(pid)):
        raise NotFound(f"{pid} is a thread of process {leader}. Use --pid {leader}.")
    children = host.children_by_parent(pid)
    tree = [HostProcess(pid)]
    for parent in tree:
        ancestors = (parent.pid, *parent.ancestors)
        below = (child for child in children.pop(parent.pid, ()) if child != os.getpid())
        tree += [HostProcess(child, ancestors) for child in below]
    return tree
