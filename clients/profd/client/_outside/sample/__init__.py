"""Sampling: profiles a job from outside with py-spy, and stores the result as a capture."""

from __future__ import annotations

import hashlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec
import zstandard

from profd import host
from profd.agent._shared import reasons
from profd.agent._shared.protocol import DEFAULT_DURATION_S
from profd.client._client import Client, require_local
from profd.client._outside.checks import SAMPLED, check_sample_options, select_by_pid
from profd.client._outside.process_tree import HostProcess, possible_trainers, process_tree
from profd.client._outside.ptrace_rights import check_rights
from profd.client._outside.sample.record import Recording
from profd.client._outside.sample.spans import Thread, read_threads, span_records
from profd.client._transfer import upload
from profd.model import Artifact, Capture, NotFound, Options, Selector, State, Target, jobs
from profd.model._checks import check_arguments
from profd.model._text import duration

_UNTIL_STOPPED_S = 600.0
_POLL_S = 0.1
_MAX_ERROR_RATIO = 0.2


@check_arguments
def sample(
    client: Client,
    who: int | Selector,
    options: Options | None = None,
    on_message: Callable[[str], None] = lambda text: None,
) -> Capture:
    """Sample the Python stacks of processes on this host, and of all their descendants.

    No agent is needed, and the job is not paused. `who` gives pids, and optionally ranks.
    `options` may set only `duration_s`, `until_stopped` and `timeout_s`. A KeyboardInterrupt ends
    the window early and keeps it. `on_message` gets sentences of progress. Returns the finished
    capture, which is in the store.
    """
    require_local(client, "Sampling")
    selector = select_by_pid(who, "--sample")
    check_sample_options(options := options or Options())
    limit = options.duration_s or min(DEFAULT_DURATION_S, options.timeout_s or DEFAULT_DURATION_S)
    if options.until_stopped:
        limit = options.timeout_s or _UNTIL_STOPPED_S
    descendants = set()
    for pid in selector.pids:
        descendants |= {process.pid for process in process_tree(pid)[1:]}
        check_rights(pid)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="profd-sample-")))
        recordings = [
            stack.enter_context(closing(Recording(pid, limit, folder / f"{pid}.json")))
            for pid in dict.fromkeys(selector.pids)
            if pid not in descendants
        ]
        _record(recordings, limit, on_message)
        targets = [t for each in recordings for t in _targets(each, selector, folder)]
        if not targets:
            which = f" of rank {jobs.format_ranks(selector.ranks)}" if selector.ranks else ""
            raise NotFound(
                f"py-spy saw no Python code{which} in process {selector.pids[0]} or under it. "
                "Check the pid, or try a longer --duration."
            )
        targets.sort(key=lambda target: target.rank or 0)
        state = State.of_all(target.state for target in targets)
        capture = Capture(id="", state=state, options=options, targets=tuple(targets))
        return upload(client.settings, capture, folder)


def _record(recordings: list[Recording], limit: float, on_message: Callable[[str], None]) -> None:
    for recording in recordings:
        recording.wait_for_start()
    # Wait at least a moment, because py-spy cannot be interrupted while it is starting.
    deadline = time.monotonic() + max(limit, _POLL_S)
    with suppress(KeyboardInterrupt):  # Ctrl-C ends the window and keeps it
        if any(recording.running for recording in recordings):
            on_message(f"Sampling for up to {limit:g} s (Ctrl-C ends it).")
        while (left := deadline - time.monotonic()) > 0 and any(r.running for r in recordings):
            time.sleep(min(left, _POLL_S))
            for recording in recordings:
                recording.poll_processes()
    for recording in recordings:
        recording.end()
    for recording in recordings:
        recording.collect()


def _targets(recording: Recording, selector: Selector, folder: Path) -> Iterator[Target]:
    """A target for each process. Workers go into their trainer's, and launchers are left out."""
    threads = read_threads(recording)
    known = recording.seen.processes
    processes = [known.get(pid) or HostProcess(pid, (recording.pid,)) for pid in threads]
    processes = [process for process in processes if process.pid != os.getpid()]
    trainers = {process.pid: process for process in possible_trainers(processes) or processes}
    for pid, trainer in sorted(trainers.items()):
        rank, world_size = trainer.rank_and_world
        if selector.ranks and rank not in selector.ranks:
            continue
        if any(trainers[above].rank == rank for above in trainer.ancestors if above in trainers):
            rank = world_size = None  # a rank's helper process only inherits these
        workers = [
            process.pid
            for process in processes
            if process.is_worker
            and process.pid not in trainers
            and next((above for above in process.ancestors if above in trainers), None) == pid
        ]
        artifacts, counts = zip(
            *(_write_spans(recording, p, threads[p], folder) for p in (pid, *workers)), strict=True
        )
        if not counts[0]:
            continue
        reason, notes = "", []
        if (pid == recording.pid or rank is not None) and not host.is_alive(pid):
            lived = recording.seen.last_seen.get(pid, 0) - recording.started_ns
            reason = f"It ended after about {duration(max(lived, 0) / 1e6)} of the window."
        if recording.errors > _MAX_ERROR_RATIO * sum(counts):
            notes.append(
                f"py-spy failed to read {recording.errors:,} stacks as they changed, so code whose "
                "stack changes quickly may count for too little."
            )
        yield Target(
            pid=pid,
            rank=rank,
            world_size=world_size,
            host=socket.gethostname(),
            command=trainer.command[:1000].encode(errors="replace").decode(),
            state=State.PARTIAL if reason else State.COMPLETE,
            reason=reason,
            reason_code=reasons.PROCESS_EXITED if reason else "",
            step_source=SAMPLED,
            events=sum(counts),
            notes=tuple(notes),
            artifacts=artifacts,
        )


def _write_spans(
    recording: Recording, pid: int, threads: dict[int, Thread], folder: Path
) -> tuple[Artifact, int]:
    """Write one process's spans file. Returns it as an artifact, with its number of samples."""
    lines = list(span_records(recording, pid, threads))
    content = zstandard.compress(msgspec.json.Encoder().encode_lines(lines))
    (path := folder / f"{pid}-0.spans.zst").write_bytes(content)
    digest = hashlib.sha256(content).hexdigest()
    artifact = Artifact(kind="spans", file=path.name, pid=pid, size=len(content), sha256=digest)
    return artifact, sum(line["t"] == "sample" for line in lines)
