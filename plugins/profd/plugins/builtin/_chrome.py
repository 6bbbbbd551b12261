"""Writes the Chrome trace event format, with one event to a line."""

from __future__ import annotations

import gzip
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from profd.plugins.builtin._tracks import (
    ViewerThread,
    batches,
    group_rows,
    viewer_threads,
)
from profd.trace import Trace, lay_out, printable
from profd.trace._exported import KEY, MERGED_KEY, ExportedRank, ExportedSample
from profd.trace._model import METADATA, SPAN, Frame, Ints, Sample, finite_or_text
from profd.trace._queries import distributed_info
from profd.trace._span_table import sorted_by_time

_SURROGATE = re.compile("[\ud800-\udfff]")
_SUFFIX = re.compile(r"(\.json)?(\.gz)?$", re.IGNORECASE)


def write_merged(trace: Trace, destination: Path) -> list[Path]:
    writer = _Writer(trace, merged=len(trace.ranks) > 1)
    writer.write(range(len(trace.ranks)), np.arange(len(trace.events)), destination)
    return [destination]


def write_per_rank(trace: Trace, destination: Path) -> list[Path]:
    writer = _Writer(trace, merged=False)
    stem = _SUFFIX.sub("", destination.name, count=1)
    files = []
    by_rank = group_rows(np.arange(len(trace.events)), trace.event_ranks, len(trace.ranks))
    for rank, rows in enumerate(by_rank):
        label = trace.rank_label(rank).replace(" ", "")
        files.append(destination.with_name(f"{stem}.{label}{destination.name[len(stem) :]}"))
        writer.write([rank], rows, files[-1])
    return files


class _Writer:
    """Writes one trace's files. It encodes the text that they share only once."""

    def __init__(self, trace: Trace, *, merged: bool) -> None:
        self._trace, self._merged = trace, merged
        self._threads, self._thread = viewer_threads(
            trace, lay_out(trace), separate_files=not merged
        )
        self._quoted = [_json(name) for name in trace.names]
        self._categories = [b"" if text == b'""' else b'"cat":%b,' % text for text in self._quoted]
        self._extras = {
            at: b"," + _one_line_json(b"{%b}" % trace.names[at].encode())[1:-1]
            for at in np.unique(trace.events.extra).tolist()
        }
        self._places = [b'"pid":%b,"tid":%b' % (_json(t.pid), _json(t.tid)) for t in self._threads]
        self._samples: list[list[tuple[ViewerThread, Sample, str]]] = [[] for _ in trace.ranks]
        threads = {thread.track: thread for thread in reversed(self._threads)}
        for sample, state in zip(
            trace.samples, chain(trace.sample_states, repeat("")), strict=False
        ):
            own = self._samples[trace.tracks[sample.track].rank]
            own.append((threads[sample.track], sample, state))

    def write(self, ranks: Sequence[int], rows: Ints, path: Path) -> None:
        trace = self._trace
        threads = [self._threads[at] for at in np.unique(self._thread[rows])]
        is_metadata = trace.events.phase[rows] == METADATA
        metadata = rows[is_metadata]
        if self._merged:  # `_added_names` writes the processes' names, with the rank in them
            named = [trace.names[name] == "process_name" for name in trace.events.name[metadata]]
            metadata = metadata[~np.array(named, np.bool_)]
        rows = np.concatenate((metadata, sorted_by_time(trace, rows[~is_metadata])))
        zipped = path.suffix.lower() == ".gz"
        with gzip.GzipFile(path, "wb", 3, mtime=0) if zipped else path.open("wb") as file:
            # Separators matter here: HolisticTraceAnalysis looks for `"rank": 1`, space included.
            file.write(_json(self._header(ranks))[:-1] + b',\n"traceEvents": [\n')
            separator = b""
            added = _added_names(threads, merged=self._merged)
            for lines in filter(None, chain([added], self._events(rows))):
                file.write(separator + b",\n".join(lines))
                separator = b",\n"
            file.write(b"\n]}\n")

    def _header(self, ranks: Sequence[int]) -> dict[str, Any]:
        trace = self._trace
        header: dict[str, Any] = {"schemaVersion": 1}
        if len(ranks) > 1:
            header[MERGED_KEY] = {trace.rank_label(r): self._keys(r) for r in ranks}
        else:
            header.update(self._keys(ranks[0]))
            if (number := trace.ranks[ranks[0]].number) is not None:
                header["distributedInfo"] = {**distributed_info(header), "rank": number}
        header.pop("traceEvents", None)
        return {**header, "baseTimeNanoseconds": trace.base_ns}

    def _keys(self, index: int) -> dict[str, Any]:
        rank, stacks = self._trace.ranks[index], dict[tuple[Frame, ...], int]()
        if not (self._merged or rank.options):
            return dict(rank.metadata)
        samples = [
            ExportedSample(t.pid, t.tid, s.time, stacks.setdefault(s.stack, len(stacks)), state)
            for t, s, state in self._samples[index]
        ]
        noted = ExportedRank(
            number=rank.number,
            pid=rank.pid,
            host=rank.host,
            options=rank.options,
            normal_step_ms=rank.normal_step_ms,
            scopes=sorted(rank.scopes),
            sample_interval_ns=rank.sample_interval_ns,
            stacks=list(stacks),
            samples=samples,
        )
        return {**rank.metadata, KEY: msgspec.to_builtins(noted)}

    def _events(self, rows: Ints) -> Iterator[list[bytes]]:
        trace = self._trace
        for batch in batches(len(rows)):
            events = trace.events.take(rows[batch])
            start = events.start - trace.base_ns
            start[(events.phase == METADATA) & (start < 0)] = 0
            links = events.link.tolist()
            if self._merged:  # every rank numbers its flows from 1
                ranks = trace.event_ranks[rows[batch]].tolist()
                links = [
                    link * len(trace.ranks) + rank if link >= 0 else link
                    for link, rank in zip(links, ranks, strict=True)
                ]
            lines = []
            for phase, name, category, place, time, duration, link, extra, at, size in zip(
                events.phase.tolist(),
                events.name.tolist(),
                events.category.tolist(),
                self._thread[rows[batch]].tolist(),
                start.tolist(),
                events.duration.tolist(),
                links,
                events.extra.tolist(),
                events.args_at.tolist(),
                events.args_size.tolist(),
                strict=True,
            ):
                line = b'{"ph":"%c",%b"name":%b,%b,"ts":%b' % (
                    phase,
                    self._categories[category],
                    self._quoted[name],
                    self._places[place],
                    _microseconds(time),
                )
                if phase == SPAN or duration:
                    line += b',"dur":' + _microseconds(duration)
                if link >= 0:
                    line += b',"id":%d' % link
                if trace.names[extra]:
                    line += self._extras[extra]
                if size:
                    line += b',"args":' + _one_line_json(trace.arguments[at : at + size])
                lines.append(line + b"}")
            yield lines


def _added_names(threads: list[ViewerThread], *, merged: bool) -> list[bytes]:
    """Metadata for what the export itself adds: lanes, and ranks in the names of processes."""
    named = [("thread_name", t.pid, t.tid, t.name) for t in threads if t.lane]
    if merged:
        named += {t.pid: ("process_name", t.pid, t.tid, t.process_name) for t in threads}.values()
    return [
        _json({"ph": "M", "name": what, "pid": pid, "tid": tid, "ts": 0, "args": {"name": name}})
        for what, pid, tid, name in named
    ]


def _json(value: Any) -> bytes:
    """Encode as JSON in UTF-8, with each lone surrogate spelled out as `printable` does.

    Perfetto refuses a whole file over one escaped surrogate, even in a valid pair.
    """
    text = json.dumps(value, ensure_ascii=False)
    return _SURROGATE.sub(lambda lone: "\\" + printable(lone[0]), text).encode()


def _one_line_json(raw: bytes | bytearray) -> bytes | bytearray:
    """Rewrite JSON from a trace so that it is on one line, and has no escaped surrogates."""
    if b"\\u" in raw:
        with suppress(ValueError, RecursionError):
            return _json(json.loads(raw, parse_float=finite_or_text))
    # A JSON string cannot hold a raw line break, so removing them changes no value.
    return raw.replace(b"\n", b"")


def _microseconds(nanoseconds: int) -> bytes:
    if nanoseconds < 0:
        return b"-" + _microseconds(-nanoseconds)
    whole, rest = divmod(nanoseconds, 1000)
    return b"%d.%03d" % (whole, rest) if rest else b"%d" % whole
