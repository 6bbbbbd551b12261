"""Keeps a capture's objects from bringing on a full garbage collection.

Python collects when 700 more objects have been made than freed. A job in a steady state may never
get there, so the full collection that its start has made due never comes, until a capture adds
objects of its own. The agent therefore collects the youngest generation first, which is quick and
leads to nothing more. A job that brings on collections by itself is left alone, so that the capture
shows them.
"""

from __future__ import annotations

import gc

from profd.agent._steps.history import History

_QUIET_STEPS = 20
_FULLEST = 0.25


class GcRoom:
    def __init__(self, history: History) -> None:
        totals = {total for _, _, _, total, _ in history.marks(history.count, _QUIET_STEPS)}
        self._job_is_quiet = len(totals) == 1

    def make(self) -> None:
        """On the link thread, between any two pieces of work that make many objects."""
        (young, _, old), (young_limit, _, old_limit) = gc.get_count(), gc.get_threshold()
        is_near = 0 < old_limit <= old and 0 < young_limit * _FULLEST < young
        if is_near and self._job_is_quiet and gc.isenabled():
            gc.collect(0)
