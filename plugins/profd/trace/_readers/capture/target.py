"""Merges what was read from one target's artifacts into one rank of a trace."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from profd.agent._shared.paths import starts_agent_threads
from profd.model import Options, Target
from profd.trace._clocks import Clocks
from profd.trace._errors import TraceError
from profd.trace._model import (
    CLOCK_STEPS_KEY,
    COMMAND_KEY,
    DEVICE_KEY,
    FACTS_KEY,
    METADATA,
    STEP_ENDED,
    STEP_OPERATORS,
    STEP_THREAD,
    Events,
    Kind,
    Mask,
    Rank,
    Sample,
    classify,
)
from profd.trace._queries import distributed_info
from profd.trace._readers import limits
from profd.trace._readers.builder import MAX_NS, Row, process_name_row, step_row, thread_name_row
from profd.trace._readers.capture import past_steps
from profd.trace._readers.capture.boundaries import fit_steps, snap_edges
from profd.trace._readers.capture.recording import Recording
from profd.trace._readers.capture.ring_events import ring_events
from profd.trace._readers.capture.sample_spans import spans_from_samples
from profd.trace._readers.capture.spans import NameLine, Spans, StepLine
from profd.trace._readers.capture.window import Window, cut_to_window
from profd.trace._readers.delegates.host_calls import place_captured
from profd.trace._readers.kineto.events import host_pid
from profd.trace._readers.ring.events import identifiers

# Kineto garbles some names, so the agent gives it this token, and the spans artifact has the name.
_TOKEN = re.compile(r"profd#([0-9]{1,18})")
_NUMBERED = ("user_annotation", "cpu_op", "nn_module")
_UNFINISHED = re.compile(rb'"finished": ?false')


class TargetMerger:
    def __init__(self, target: Target, recording: Recording, clocks: Clocks) -> None:
        self._target = target
        self._recording = recording
        self._builder = recording.builder
        self._clocks = clocks
        self._argument_bytes = 0

    def add_rank(self, options: Options, died_in_last_step: bool) -> None:
        """Add the target as the next rank, or raise TraceError and add nothing."""
        builder, target, recording = self._builder, self._target, self._recording
        if abs(target.clock_offset_ns) > MAX_NS // 4:
            raise TraceError("The manifest's clock offset is impossible. Capture again.")
        own = recording.spans[target.pid]
        workers = {
            pid: spans
            for pid, spans in recording.spans.items()
            if pid != target.pid and (spans.spans or spans.samples or spans.sample_interval)
        }
        processes = {target.pid: own, **workers}
        if own.sample_interval is not None:
            self._add_sampled_rank(processes, own.sample_interval, options)
            return
        lenders = past_steps.complete(own) if own.ring and own.ring.past and own.steps else ()
        recorded = recording.take_events()
        pid_in_job = own.process.pid if own.process else host_pid(recorded, builder)
        self._use_daemons_pid(recorded, pid_in_job)
        events, steps = self._merge(own, recorded, options)
        window = Window.of(steps)
        timed = [builder.table(self._span_rows(spans, pid)) for pid, spans in workers.items()]
        # A worker runs ahead of the steps, so its spans stay whole where they reach beyond them.
        timed = [spans.take(window.overlaps(spans.start, spans.end)) for spans in timed]
        events = Events.join([cut_to_window(events, window, builder), *timed])

        thread = self._training_track(own)
        step_rows = [
            step_row(thread, step.n, step.start, step.end)._replace(
                args=_step_args(step, ended=not (died_in_last_step and step is steps[-1]))
            )
            for step in steps
        ]
        events = Events.join([builder.table(step_rows), events])
        inside = window.holds([line.time for line in own.delegates])
        reported = [line for line, kept in zip(own.delegates, inside, strict=True) if kept]
        if (dumps := recording.etdumps) or reported:
            placed = place_captured(
                events, reported, dumps, target.pid, builder, self._clocks, recording.warn
            )
            events = Events.join([events, builder.table(placed)])

        found = [s for pid in processes for s in self._samples(processes[pid], pid, window)]
        samples = [sample for sample, _ in found]
        sampled = {s.track for s in samples} | {builder.track(target.pid, tid) for tid in lenders}
        events = self._name_tracks(events, processes, sampled)
        events.start[:] += target.clock_offset_ns
        builder.samples += [s._replace(time=s.time + target.clock_offset_ns) for s in samples]
        builder.sample_states += [state for _, state in found]
        metadata = self._metadata()
        if DEVICE_KEY in metadata and steps:
            metadata[DEVICE_KEY].update(past_steps.device_idle(own, steps[0].start))
        scopes = frozenset(line.name for line in own.names.values() if line.cat == "cpu_op")
        scopes |= recording.function_scopes
        rank = Rank(
            target.rank, target.pid, target.host, metadata, options, target.normal_step_ms, scopes
        )
        builder.add_rank(rank, events)

    def _add_sampled_rank(
        self, processes: dict[int, Spans], interval: int, options: Options
    ) -> None:
        builder, target = self._builder, self._target
        samples = [s for pid in processes for s, _ in self._samples(processes[pid], pid, None)]
        ours = {s.track for s in samples if s.stack and starts_agent_threads(s.stack[0].file)}
        samples = [sample for sample in samples if sample.track not in ours]
        events = builder.table(list(spans_from_samples(samples, interval)))
        events = self._name_tracks(events, processes, {sample.track for sample in samples})
        builder.samples += samples
        metadata = self._metadata()
        rank = Rank(
            target.rank, target.pid, target.host, metadata, options, sample_interval_ns=interval
        )
        builder.add_rank(rank, events)

    def _metadata(self) -> dict[str, Any]:
        metadata, world_size = self._recording.metadata, self._target.world_size
        if self._recording.spans[self._target.pid].ring and not self._recording.has_kineto:
            metadata.update(schemaVersion=1, deviceProperties=[], displayTimeUnit="ms")
            metadata["host_name"] = self._target.host
        if command := self._target.command:
            metadata[COMMAND_KEY] = command
        if self._target.step_source == "clock":
            metadata[CLOCK_STEPS_KEY] = True
        if world_size is not None:
            metadata["distributedInfo"] = {**distributed_info(metadata), "world_size": world_size}
        if device := self._recording.spans[self._target.pid].device:
            metadata[DEVICE_KEY] = {"runtime": device.runtime, "requested": device.requested}
        if (own := self._recording.spans[self._target.pid]).facts:
            metadata[FACTS_KEY] = {**own.facts, "generators": sorted(own.generators)}
        return metadata

    def _training_track(self, own: Spans) -> int:
        pid = self._target.pid
        return self._builder.track(pid, own.process.tid if own.process else pid)

    def _use_daemons_pid(self, events: Events, pid_in_job: int | None) -> None:
        """Move the job's tracks to the pid that the daemon knows the job by.

        In a container the job sees another pid. That pid may equal a GPU's number, which Kineto
        also writes as a pid, so GPU streams stay where they are.
        """
        builder = self._builder
        kinds = classify(events, builder.names.keys_in_order)
        streams = set(events.track[(kinds == Kind.DEVICE) | (kinds == Kind.DEVICE_SCOPE)].tolist())
        tracks = [
            builder.track(self._target.pid, tid)
            if (rank, pid) == (len(builder.ranks), pid_in_job) and track not in streams
            else track
            for track, (rank, pid, tid) in enumerate(list(builder.tracks))
        ]
        events.track[:] = np.array(tracks, np.int32)[events.track]

    def _name_matches(self, events: Events, test: Callable[[str], object]) -> Mask:
        return np.array([bool(test(name)) for name in self._builder.names], np.bool_)[events.name]

    def _merge(
        self, own: Spans, recorded: Events, options: Options
    ) -> tuple[Events, list[StepLine]]:
        """Join the recorder's events and the spans timed in Python, and fit the steps to them."""
        builder, pid = self._builder, self._target.pid
        host = np.isin(classify(recorded, builder.names.keys_in_order), (Kind.HOST, Kind.LAUNCH))
        finished = host & ~self._unfinished(recorded)
        self._replace_tokens(recorded, own)
        if own.ring is not None:
            tracks = np.flatnonzero(np.bincount(recorded.track[host])).tolist()
            tids = {builder.tracks.keys_in_order[track][2] for track in tracks}
            tids.add(own.process.tid if own.process else pid)
            known = {tid for tid in tids if isinstance(tid, int) and 0 <= tid < 2**31}
            beside = known if self._recording.has_kineto else None
            more, ended = ring_events(self._recording, pid, options, beside)
            recorded, finished = Events.join([recorded, more]), np.append(finished, ended)
        rows = self._span_rows(own, pid)
        if own.ring is not None and not self._recording.has_kineto:  # Kineto would have had these
            rows = [
                row._replace(args={**identifiers(number), **(row.args or {})})
                if row.category in _NUMBERED
                else row
                for number, row in enumerate(rows, len(recorded) + 1)
            ]
        timed = builder.table(rows)
        # Python calls have lanes of their own, and need not nest with anything else.
        is_call = timed.category == builder.names["python_function"]
        timed, calls = timed.take(~is_call), timed.take(is_call)
        if len(timed):
            snap_edges(timed, recorded.take(finished))
        events = Events.join([recorded, timed, calls])
        on_thread = np.concatenate(
            (finished, np.ones(len(timed), bool), np.zeros(len(calls), bool))
        )
        on_thread &= events.track == self._training_track(own)
        has_hook = self._name_matches(events, lambda name: name.startswith("Optimizer.step#"))
        return events, fit_steps(
            own.steps, events.start[on_thread], events.end[on_thread], has_hook[on_thread]
        )

    def _unfinished(self, events: Events) -> Mask:
        """Mark the spans that were open when the profiler stopped. Their lengths mean nothing."""
        unfinished = np.zeros(len(events), np.bool_)
        if len(events):
            # Arguments are still in file order, so one search of all of them finds the rows.
            found = _UNFINISHED.finditer(self._builder.arguments, int(events.args_at[0]))
            at = np.array([match.start() for match in found], np.int64)
            rows = np.maximum(np.searchsorted(events.args_at, at, "right") - 1, 0)
            unfinished[rows[at < events.args_at[rows] + events.args_size[rows]]] = True
        return unfinished

    def _replace_tokens(self, events: Events, own: Spans) -> None:
        """Give each `profd#<id>` event the name, category and arguments that the id stands for."""
        builder = self._builder
        names, device_scope = builder.names, builder.names["gpu_user_annotation"]
        rows = np.flatnonzero(self._name_matches(events, _TOKEN.fullmatch)).tolist()
        numbers = [int(names.keys_in_order[events.name[row]].partition("#")[2]) for row in rows]
        self._count_arguments(own, numbers)
        for row, number in zip(rows, numbers, strict=True):
            line = self._name_line(own, number)
            events.name[row] = names[line.name]
            if events.category[row] != device_scope:
                events.category[row] = names[line.cat]
            if line.args:
                builder.add_args(events, row, line.args)

    def _count_arguments(self, spans: Spans, numbers: Iterable[int]) -> None:
        """Refuse a target whose scopes' arguments would be too large once each span has a copy."""
        for number, uses in Counter(numbers).items():
            if (line := spans.names.get(number)) and line.args:
                self._argument_bytes += uses * len(json.dumps(line.args))
        if self._argument_bytes > limits.SCOPE_ARGUMENT_BYTES:
            raise TraceError(limits.TOO_MANY_SCOPE_ARGUMENTS)

    def _name_line(self, spans: Spans, number: int) -> NameLine:
        if number not in spans.names:
            self._recording.warn(
                "the names of some scopes were lost; they appear as profd#<number>"
            )
            return NameLine(number, f"profd#{number}")
        return spans.names[number]

    def _span_rows(self, spans: Spans, pid: int) -> list[Row]:
        self._count_arguments(spans, (span.name for span in spans.spans))
        rows = []
        for span in spans.spans:
            line, track = self._name_line(spans, span.name), self._builder.track(pid, span.tid)
            length = span.end - span.start
            rows.append(Row(line.name, line.cat, track, span.start, length, line.args or {}))
        return rows

    def _samples(self, spans: Spans, pid: int, window: Window | None) -> list[tuple[Sample, str]]:
        """Each with its thread's state."""
        times = [sample.time for sample in spans.samples]
        inside = np.ones(len(times), np.bool_) if window is None else window.holds(times)
        return [
            (Sample(self._builder.track(pid, s.tid), s.time, spans.stacks[s.stack]), s.state)
            for s, kept in zip(spans.samples, inside, strict=True)
            if kept and s.stack in spans.stacks
        ]

    def _name_tracks(
        self, events: Events, processes: dict[int, Spans], sampled: set[int]
    ) -> Events:
        """Add the agent's names for threads and workers, and drop those of empty processes."""
        builder, target = self._builder, self._target
        keys = builder.tracks.keys_in_order
        used = sorted(sampled.union(np.unique(events.track[events.phase != METADATA]).tolist()))
        tracks_of: dict[int | str, list[int]] = {}
        for track in used:
            tracks_of.setdefault(keys[track][1], []).append(track)
        keep = np.array([key[1] in tracks_of for key in keys], np.bool_)[events.track]
        rows = []
        for pid, spans in processes.items():
            tracks = tracks_of.get(pid, [])
            worker = spans.process.worker if spans.process else None
            if pid == target.pid:
                title = target.command[:80] or "python"
            else:
                title = "DataLoader worker" + ("" if worker is None else f" {worker}")
            rows += [process_name_row(track, title) for track in tracks[:1]]
            for track in tracks:
                tid = keys[track][2]
                if isinstance(tid, int) and (tid in spans.threads or track in sampled):
                    rows.append(thread_name_row(track, spans.threads.get(tid, f"thread {tid}")))
        replaced = {(row.name, keys[row.track][1], row.track) for row in rows}
        for row in np.flatnonzero(events.phase == METADATA).tolist():
            what, track = builder.names.keys_in_order[events.name[row]], int(events.track[row])
            owner = keys[track][1]
            if (what, owner, track) in replaced or (what == "process_name" and owner in processes):
                keep[row] = False
        return Events.join([builder.table(rows), events.take(keep)])


def _step_args(step: StepLine, ended: bool) -> dict[str, Any]:
    flags = {STEP_OPERATORS: step.operators, STEP_ENDED: ended}
    args: dict[str, Any] = {key: False for key, value in flags.items() if not value}
    return args if step.tid is None else {**args, STEP_THREAD: step.tid}
