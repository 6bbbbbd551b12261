"""The native file under the sanitizers, with no torch, and what the reader makes of its writing."""

import os
import runpy
import subprocess
from functools import partial
from pathlib import Path

import pytest

from profd.agent._recorders.ring import build, layout
from profd.agent._recorders.ring.memory import SharedMemory
from profd.trace._readers.ring.chunks import Chunks
from profd.trace._readers.ring.records import UNFINISHED, read_spans
from tests.support.site import ROOT

FLAGS = runpy.run_path(str(ROOT / "clients/compile_ring.py"))["FLAGS"]
ROUNDS = 40_000  # enough to go round the ring of scopes


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_many_threads_write_whole_records_through_switches_laps_and_a_fork(sanitizer, tmp_path):
    program, dump = tmp_path / "stress", tmp_path / "memory"
    flags = [*FLAGS, f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread", "-g"]
    source = [f"-I{Path(build.SOURCE).parent}", ROOT / "tests/support/ring_stress.cpp"]
    source += [path for path in build.SOURCES if path.endswith("events.cpp")]
    subprocess.run(["g++", *flags, *source, "-o", program], check=True)
    # An older sanitizer cannot run where the kernel randomises many bits of an address.
    command = ["setarch", "-R", program, dump, str(ROUNDS)]
    options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | options)
    assert (done.returncode, done.stderr) == (0, "")

    with dump.open("rb") as file:
        memory = SharedMemory(partial(os.pread, file.fileno()))
        numbers = [mark.step for mark in memory.marks()]
        assert len(numbers) > 10 and numbers == sorted(numbers)
        for ring in layout.RINGS:
            stop, since = memory.next_chunk(ring), memory.complete_since(ring)
            assert stop > ring.chunks
            (tmp_path / "ring").write_bytes(b"".join(memory.sections(ring, 1, stop)))
            chunks = Chunks()
            assert chunks.read(tmp_path / "ring", pytest.fail)
            records, [(_, lost_until)] = chunks.take(ring.id, 1, stop)
            assert lost_until <= since
            spans = read_spans(records, names := [])
            begun = (records.word & 7 <= layout.AGENT_SCOPE) & (records.word & 7 != layout.END)
            assert (spans.start >= since).sum() == (records.time[begun] >= since).sum() > 1000
            check_against_names(spans.take(spans.start >= since), names)


def check_against_names(spans, names):
    kinds = {"outer": layout.FUNCTION, "inner": layout.BACKWARD, "scope": layout.USER}
    assert (spans.start <= spans.end).all() and (spans.end < UNFINISHED).all()
    columns = (spans.name, spans.kind, spans.tid, spans.sequence)
    for index, kind, tid, sequence in set(zip(*(c.tolist() for c in columns), strict=True)):
        if kind == layout.AGENT_SCOPE:
            assert names[index] == '["own","data",null]'
        elif " or " not in (name := names[index]):
            word, own = name.split()[:2]
            assert (kinds[word], int(own)) == (kind, tid)
            assert sequence > 3000 if name.endswith("…") else sequence == len(name)


def test_the_library_needs_only_libc():
    listing = subprocess.check_output(["ldd", build.LIBRARY], text=True)
    assert "libc.so" in listing and "stdc++" not in listing and "torch" not in listing
