"""A trial for each feature. It drives the agent's own code through work whose result is known.

Each runs in a process of its own, so it may crash, and need not clean up.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, c_char
from typing import Any, TypeVar

import torch
from torch.autograd.profiler import record_function

from profd.agent._plan.request import parse_request
from profd.agent._process.patches import Patches
from profd.agent._process.pytorch import collective_dump, features
from profd.agent._process.pytorch.grad_mode import GradMode
from profd.agent._recorders import module_calls
from profd.agent._recorders.kineto.native import LIBRARY
from profd.agent._recorders.kineto.recorder import KinetoBackend
from profd.agent._recorders.recorder import Recorder
from profd.agent._recorders.ring import layout
from profd.agent._recorders.ring.compiler_spans import record_compiler_spans
from profd.agent._recorders.ring.memory import SharedMemory
from profd.agent._recorders.ring.native import Native
from profd.agent._recorders.sampling import gil
from profd.agent._spans.span_log import SpanLog
from profd.agent._steps import input_wait, loaders

T = TypeVar("T")

_SCOPE, _FORWARD, _BACKWARD = "profd's trial", "aten::sin", "SinBackward0"


def run(feature: str) -> str:
    """Raises if the feature does not work. Only it, and what it cannot do without, is on."""
    trial, *needs = _TRIALS[feature]
    features.problems = {each: "off" for each in features.ALL if each not in (feature, *needs)}
    trial()
    return ""


def _expect(is_so: object, otherwise: str) -> None:
    if not is_so:
        raise AssertionError(otherwise)


def _on_another_thread(function: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _train() -> int:
    """A scope, an operator and its backward. Returns the sequence number that joins those two."""
    with record_function(_SCOPE):
        result = torch.ones(1, requires_grad=True).sin()
    result.backward()
    return int(result.grad_fn._sequence_nr())


def _ring() -> None:
    native, block = Native(), mmap.mmap(-1, layout.SIZE)
    native.start(addressof(c_char.from_buffer(block)))
    torch.ones(1).cos()
    number = _train()
    native.switch(False)
    torch.ones(1).tan()
    native.stop()
    memory = SharedMemory(lambda size, at: block[at : at + size])
    spans = [span for ring in layout.RINGS for span in _spans(memory, ring)]
    kinds = {name: kind for name, kind, _ in spans}
    expected = {_SCOPE: layout.USER, _FORWARD: layout.FUNCTION, _BACKWARD: layout.BACKWARD}
    _expect(expected.items() <= kinds.items(), "operators or scopes were recorded wrongly")
    _expect("aten::tan" not in kinds, "operators could not be switched off")
    links = {name: link for name, _, link in spans}
    forward, backward = links[_FORWARD], links[_BACKWARD]
    is_linked = forward >> 24 == number and backward == forward | 1 << 3 != forward
    _expect(is_linked, "backward was not linked to its forward")


def _spans(memory: SharedMemory, ring: layout.Ring) -> list[tuple[str, int, int]]:
    """Each span's name, kind and sequence record. docs/dev/formats.md has the format."""
    first = layout.SECTION.size + layout.CHUNK_HEADER.size
    [chunk] = memory.sections(ring, 1, memory.next_chunk(ring))
    words = [word for time, word in struct.iter_unpack("<QQ", chunk[first:]) if time]
    names: dict[int, str] = {}
    spans = []
    for at, word in enumerate(words):
        kind, rest = word & 7, words[at + 1 :]
        if kind == layout.NAME:
            text = b"".join(each.to_bytes(8, "little")[1:] for each in rest)
            names[word >> 32] = text[: word >> 4 & 0xFFFFFFF].decode()
        elif kind in (layout.FUNCTION, layout.BACKWARD, layout.USER):
            _expect(word & 0xFFFFFFF8 in rest, "a span's end was not recorded")
            link = rest[0] if rest[0] & 7 == layout.SEQUENCE else 0
            spans.append((names[word >> 32], kind, link))
    return spans


def _compiler_spans() -> None:
    native: Any = None  # no span is opened, so no ring is needed
    record_compiler_spans(Patches(), native)
    torch._C._profiler._RecordFunctionFast("name")


def _start_kineto(**options: object) -> tuple[KinetoBackend, Recorder]:
    backend = KinetoBackend({}, lambda: False)
    request = parse_request({"capture_id": "", "timeout_s": 1, "options": options})
    recorder = backend.new_recorder(request, SpanLog())
    recorder.arm(Patches())
    _expect(recorder.start(), "the profiler did not start")
    return backend, recorder


def _finish_kineto(recorder: Recorder) -> Counter[str]:
    """The calls of each name in the trace."""
    recorder.leave(lambda: True)
    _expect(not torch.autograd._profiler_enabled(), "the profiler stayed on")
    result = _on_another_thread(lambda: recorder.finish(lambda: True))
    _expect(result.files, result.failure[1] if result.failure else "there was no trace")
    is_inline = bool(features.problem(features.HAND_OFF))
    _expect(bool(result.inline_reason) == is_inline, result.inline_reason)
    [file] = result.files
    events = json.loads(os.pread(file.fileno(), 1 << 24, 0))["traceEvents"]
    return Counter(event["name"] for event in events if event["ph"] == "X")


def _capture_with_kineto() -> KinetoBackend:
    """Twice, since what one capture leaves behind crashes the next."""
    for options in ({}, {"shapes": True, "memory": True}):
        backend, recorder = _start_kineto(**options)
        for kind in ("user", "function"):
            recorder.close_span(recorder.open_span(1, kind))
        _train()
        recorder.pause()
        _train()
        calls = _finish_kineto(recorder)
        counts = [calls[name] for name in ("profd#1", _SCOPE, _FORWARD, _BACKWARD)]
        _expect(counts == [2, 1, 1, 1], "the trace did not hold what had run")
    return backend


def _kineto() -> None:
    backend = _capture_with_kineto()
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)):
        _expect(backend.user_profiler.active, "the job's own profiler would go unnoticed")
    if torch.version.cuda or torch.version.hip:  # there is no GPU here to call it on
        _expect(hasattr(torch._C, "_cuda_hasPrimaryContext"), "it cannot tell the GPUs in use")


def _hand_off() -> None:
    _capture_with_kineto()
    # Work on another thread must count as holding the events, or they would be freed under it.
    state: list[Any] = []
    future: Any = torch.futures.Future()
    _, recorder = _start_kineto()
    with record_function(_SCOPE) as scope:
        scope._call_end_callbacks_on_future(future)
    LIBRARY.hold_state(state)
    recorder.leave(lambda: False)
    known = 2  # the recorder's reference, and this one
    _expect(LIBRARY.state_is_shared(state[0], known), "pending work would go unnoticed")
    future.set_result(None)
    _expect(not LIBRARY.state_is_shared(state[0], known), "finished work would be waited for")


def _shared_callback() -> None:
    _, recorder = _start_kineto()
    _train()
    _expect(_on_another_thread(recorder.halt), "the profiler's callback was not found")
    _train()
    _expect(_finish_kineto(recorder)[_FORWARD] == 1, "the recording did not stop")
    # Scopes across either edge of a window would raise, or write to freed events.
    early, late = map(torch._C._profiler._RecordFunctionFast, ("early", "late"))
    early.__enter__()
    _, recorder = _start_kineto()
    early.__exit__(None, None, None)
    late.__enter__()
    _finish_kineto(recorder)
    _, recorder = _start_kineto()
    late.__exit__(None, None, None)
    with late:
        _train()
    _expect(_finish_kineto(recorder)["late"] == 1, "a scope that outlived a window was lost")


def _collectives() -> None:
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    distributed.all_reduce(torch.ones(2, 3))
    for _ in range(100):  # gloo's thread notes that it has finished only after the call returns
        record = collective_dump.read(quiet_s=0.05)
        _expect("problem" not in record, record.get("problem", ""))
        calls = [
            (c["name"], c["shape"], c["sequence"], c["finished"]) for c in record.get("calls", ())
        ]
        if calls == [("all_reduce", "2x3", 1, True)]:
            return
    raise AssertionError("a collective was read wrongly")


def _grad_mode() -> None:
    mode, ident = GradMode(), threading.get_ident()
    mode.expose()
    for enabled in (False, True):
        with torch.set_grad_enabled(enabled):
            is_off = _on_another_thread(lambda: mode.is_off(ident))
        _expect(is_off != enabled, "the mode was read wrongly")


def _module_calls() -> None:
    seen: list[object] = []
    problem = module_calls.observe(Patches(), lambda module, *_: seen.append(module))
    (layer := torch.nn.Identity())(0)
    _expect(seen == [layer], problem or "a call went unnoticed")


def _loader_waits() -> None:
    loaders.time_waits()
    input_wait.thread = threading.get_ident()
    batches = iter(torch.utils.data.DataLoader([0.05], collate_fn=lambda each: time.sleep(each[0])))
    before = input_wait.total_ns
    next(batches)
    _expect(input_wait.total_ns - before >= 0.05e9, "a wait went unnoticed")


def _timed_samples() -> None:
    bound, holders = gil.bind(), []
    _expect(bound, "the GIL is laid out in an unknown way")

    def sample(bound: gil.Gil) -> None:
        holder = 0
        while not holder:
            holder = (bound.wait(-1, 10_000_000, None) or (0, 0))[1]
        holders.append(holder)

    sys.setswitchinterval(1000)  # so that this thread drops the GIL only if it is asked to
    threading.Thread(target=sample, args=(bound,)).start()
    while not holders:
        pass
    _expect(holders == [threading.get_ident()], "the GIL's holder was read wrongly")


_TRIALS: dict[str, tuple[Any, ...]] = {
    features.RING: (_ring,),
    features.COMPILER_SPANS: (_compiler_spans,),
    features.KINETO: (_kineto,),
    features.HAND_OFF: (_hand_off,),
    features.SHARED_CALLBACK: (_shared_callback, features.HAND_OFF),
    features.COLLECTIVES: (_collectives,),
    features.GRAD_MODE: (_grad_mode,),
    features.MODULE_CALLS: (_module_calls,),
    features.LOADER_WAITS: (_loader_waits,),
    features.TIMED_SAMPLES: (_timed_samples,),
}
"""Each feature's trial, and the other features that it needs."""
