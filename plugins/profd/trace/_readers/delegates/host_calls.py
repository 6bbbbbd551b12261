"""Finds the host call of each delegate event: in an ETDump, or among a live job's spans."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from profd.trace._clocks import Clocks
from profd.trace._errors import NotATrace
from profd.trace._model import Events, Ints, Kind, Rank, classify
from profd.trace._nesting import enclosing
from profd.trace._queries import rows_by
from profd.trace._readers import limits
from profd.trace._readers.builder import (
    MAX_NS,
    Builder,
    Row,
    process_name_row,
    step_row,
    thread_name_row,
)
from profd.trace._readers.capture.spans import DelegateLine
from profd.trace._readers.delegates.align import Aligner, HostCall, Ticks
from profd.trace._readers.delegates.etdump import Run, read_etdump
from profd.trace._readers.stream import Warn

# An ETDump does not say which back end ran a delegated event.
_DUMP_BACKEND = "executorch"
_EXECUTE = "Method::execute"


def add_etdump(path: Path, builder: Builder, clocks: Clocks) -> None:
    """Add a dump as a rank of its own, with each execution as a step."""

    def warn(message: str) -> None:
        builder.warn(f"{path.name}: {message}")

    aligner = Aligner(builder, clocks, warn)
    track = builder.track(1, 1)
    rows: list[Row] = []
    steps = 0
    for run in read_etdump(path, warn):
        hosts = _place_run(run, None, builder, aligner)
        if hosts and _is_execution(run):
            start = min(row.start for row in hosts)
            end = max(row.start + row.duration for row in hosts)
            rows.append(step_row(track, steps, start, end))
            steps += 1
        rows += hosts
    rows += aligner.finish()
    if not rows:
        raise NotATrace(f"{path} holds no profile events. Run the program with ETDump tracing on.")
    rows += [process_name_row(track, path.name), thread_name_row(track, "ExecuTorch")]
    builder.add_rank(Rank(), builder.table(rows))


def place_captured(
    events: Events,
    reported: Sequence[DelegateLine],
    dumps: Sequence[list[Run]],
    pid: int,
    builder: Builder,
    clocks: Clocks,
    warn: Warn,
) -> list[Row]:
    """Place a capture's `delegate` lines and ETDumps under the host's spans in `events`."""
    aligner = Aligner(builder, clocks, warn)
    _place_reported(events, reported, pid, builder, aligner)
    executions: dict[int, dict[int, HostCall]] = defaultdict(dict)
    for row in np.flatnonzero(events.category == builder.names["executorch"]).tolist():
        args = builder.args(events, row)
        if isinstance(dump := args.get("etdump"), int) and isinstance(run := args.get("run"), int):
            executions[dump][run] = _host_call(events, row, pid, builder)
    rows = []
    for index, all_runs in enumerate(dumps):
        runs = [run for run in all_runs if _is_execution(run)]
        for number, call in executions[index].items():
            if 0 <= number < len(runs):
                rows += _place_run(runs[number], call, builder, aligner)
            else:
                warn(f"an ETDump holds only {len(runs)} runs, so later executions have no events")
    return rows + aligner.finish()


def _is_execution(run: Run) -> bool:
    return run.name == "Execute" or any(event.name == _EXECUTE for event in run.events)


def _place_run(run: Run, within: HostCall | None, builder: Builder, aligner: Aligner) -> list[Row]:
    """Pass a run's delegated events to the aligner, and return the rows of its other events.

    `within` is the Python call that made the run, if the dump is from a live program.
    """
    clocks = aligner.clocks
    unit = clocks.nanoseconds(clocks.source_unit)
    pid, tid = (within.pid, within.tid) if within else (1, 1)
    timed = [(event, Ticks(event.name, event.start, event.end)) for event in run.events]
    hosts = [
        (index, round(ticks.start * unit), round(ticks.unwrapped_end * unit))
        for index, (event, ticks) in enumerate(timed)
        if not event.delegated and aligner.validate(ticks)
    ]
    origin = 0
    if within and hosts:
        # The dump has no wall clock. Python's overhead on either side of the run is taken as equal.
        first, last = min(host[1] for host in hosts), max(host[2] for host in hosts)
        origin = within.start - first + max(within.end - within.start - (last - first), 0) // 2

    rows = []
    calls: dict[int, list[tuple[int, HostCall]]] = defaultdict(list)
    outermost = within
    for index, start, end in hosts:
        event, ticks = timed[index]
        if origin + end >= MAX_NS:
            aligner.report_out_of_range(ticks, None)
            continue
        args = aligner.args(ticks, clocks.scale(ticks.unwrapped_end - ticks.start))
        args["instruction"] = event.instruction
        track = builder.track(pid, tid)
        rows.append(Row(event.name, "executorch", track, origin + start, end - start, args))
        call = HostCall(event.name, pid, tid, origin + start, origin + end, origin)
        if event.name == "DELEGATE_CALL":
            calls[event.instruction].append((index, call))
        elif event.name == _EXECUTE:
            outermost = call

    groups: dict[HostCall | None, list[Ticks]] = defaultdict(list)
    for index, (event, ticks) in enumerate(timed):
        if event.delegated:
            # ExecuTorch logs a call when it ends, after its events, and a loop runs one instruction
            # many times. So an event belongs to the next call of its instruction.
            own = calls.get(event.instruction)
            position = bisect_left(own, index, key=lambda entry: entry[0]) if own else 0
            groups[own[min(position, len(own) - 1)][1] if own else outermost].append(ticks)
    for host, group in groups.items():
        aligner.place(group, _DUMP_BACKEND, host, pid)
    return rows


def _place_reported(
    events: Events, lines: Sequence[DelegateLine], pid: int, builder: Builder, aligner: Aligner
) -> None:
    """Place each event of `agent.delegate_event` under the innermost span around its report."""
    kinds = classify(events, builder.names.keys_in_order)
    times = np.array([line.time for line in lines], np.int64)
    tracks = np.array([builder.track(pid, line.tid) for line in lines], np.int32)
    host, end = np.full(len(lines), -1, np.int64), events.end

    def find(spans: Ints, asked: Ints) -> None:
        # One nanosecond earlier, so that a time at the very start of a step is inside it.
        around = enclosing(events.start[spans] - 1, end[spans], times[asked], limits.NESTING_DEPTH)
        for index, holders in around.items():
            host[asked[index]] = min(spans[holders], key=lambda row: events.duration[row])

    find(np.flatnonzero(kinds == Kind.STEP), np.arange(len(lines)))
    # A garbage collection can interrupt the report, but it is never the delegate's caller.
    callers = (kinds == Kind.HOST) & (events.category != builder.names["gc"])
    callers_on = rows_by(events.track, callers)
    for track, asked in rows_by(tracks).items():
        if track in callers_on:
            find(callers_on[track], asked)

    groups: dict[tuple[int, int, str], list[Ticks]] = defaultdict(list)
    for line, row in zip(lines, host.tolist(), strict=True):
        groups[row, line.tid, line.backend].append(Ticks(line.name, line.start, line.end))
    for (row, tid, backend), group in groups.items():
        aligner.place(group, backend, _host_call(events, row, pid, builder)._replace(tid=tid), pid)


def _host_call(events: Events, row: int, pid: int, builder: Builder) -> HostCall:
    tid, start = builder.tracks.keys_in_order[events.track[row]][2], int(events.start[row])
    name = builder.names.keys_in_order[events.name[row]]
    end = start + int(events.duration[row])
    return HostCall(name, pid, tid if isinstance(tid, int) else 0, start, end)
