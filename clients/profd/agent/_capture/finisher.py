"""Finishes a capture's trace and settles its outcome, once no thread of the job is recording.

With Kineto that is slow, so it has a thread of its own, which does the work without the GIL. With
the ring, the link thread does it.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from profd.agent._process import guard, threads

if TYPE_CHECKING:
    from profd.agent._capture.capture import Capture


def start_thread(capture: Capture) -> None:
    """It starts as the capture is armed, because Python 3.12 starts no thread during exit."""
    try:
        guard.spawn(partial(_run, capture))
    except RuntimeError:
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None


def finish_if_due(capture: Capture) -> None:
    """On the link thread, for a capture that has no thread of its own."""
    has_left = capture.left.is_set and not capture.is_entered
    if has_left and not (capture.uses_profiler or capture.done.is_set):
        _finish(capture)


def _run(capture: Capture) -> None:
    with suppress(OSError):  # on a busy machine, the job's threads come first
        tid = threads.get_native_id()
        os.setpriority(os.PRIO_PROCESS, tid, os.getpriority(os.PRIO_PROCESS, tid) + 5)
    capture.left.sleep_until_set()
    for _ in range(100):  # let the recording thread get out of the agent, and note its pause
        if capture.is_entered:
            threads.sleep(0.001)
    _finish(capture)


def _finish(capture: Capture) -> None:
    outcome = capture.outcome
    try:
        try:
            capture.uninstall()
        finally:
            recording = capture.recorder.finish(capture.is_worth_keeping)
            outcome.files.update(recording.files)
        _add_spans(capture)
        outcome.conclude(capture.window, recording, capture.budget)
    except Exception as error:
        guard.fail(error)
    finally:
        if not outcome.has_trace:
            capture.observers.log.close()
            outcome.close_files()
        capture.done.set()


def _add_spans(capture: Capture) -> None:
    outcome, observers, steps = capture.outcome, capture.observers, capture.window.steps
    outcome.files[observers.log.file] = "spans"
    outcome.files.update((dump, "etdump") for dump, _ in observers.log.dumps)
    tid = (steps[0].tid if steps else 0) or capture.tid
    observers.finish(steps, tid, capture.started_at, capture.has_counted_steps)
    on_link_thread_ms = observers.spans.longest_collections.get(capture.link_tid, 0) / 1e6
    outcome.pause_ms = max(outcome.pause_ms, on_link_thread_ms)
