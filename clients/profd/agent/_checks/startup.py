"""Starts one process's recorders: at once, or on a new torch when its check has ended."""

from __future__ import annotations

import sys
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING, Any

import torch

from profd.agent._process import identity
from profd.agent._process.pytorch import features, symbols
from profd.agent._process.pytorch.grad_mode import grad_mode
from profd.agent._recorders.ring.backend import RingBackend
from profd.agent._recorders.ring.flight_recorder import CHILD_DELAY_S
from profd.agent._recorders.sampling import gil
from profd.agent._run_log.run_log import RunLog
from profd.agent._shared import reasons

if TYPE_CHECKING:
    from profd.agent._checks.build_check import BuildCheck

_POLL_S = 0.2


@cache
def _build_check() -> BuildCheck | None:
    """The process's one check, if it needs any. Its forked children inherit that."""
    new_torch = not symbols.is_tested(torch.__version__)
    wanted = [
        feature
        for feature in features.ALL
        if (not gil.is_tested() if feature == features.TIMED_SAMPLES else new_torch)
    ]
    if not wanted:
        return None
    from profd.agent._checks.build_check import BuildCheck  # as torch is imported, like the rest

    subject = f"torch {torch.__version__}" if new_torch else f"Python {sys.version.split()[0]}"
    return BuildCheck(wanted, subject)


class Startup:
    def __init__(self, backend: RingBackend, log: RunLog, is_child: bool) -> None:
        self._backend = backend
        self._log = log
        self._grad_mode = grad_mode()
        self._is_child = is_child
        # Most children soon turn out to be loader workers, which need no check.
        self._check_from = monotonic() + (CHILD_DELAY_S if is_child else 0)
        self._check = _build_check()
        self._is_waiting = self._check is not None and self._check.is_running
        if not self._is_waiting:
            self._start()

    def tick(self) -> float:
        """Runs on the link thread. Returns the seconds until it is next due."""
        is_due = monotonic() >= self._check_from and identity.worker_id() is None
        if self._check is None or not is_due:
            return float("inf")
        self._check.tick()
        if self._is_waiting and not self._check.is_running:
            self._is_waiting = False
            self._start()
        return _POLL_S if self._is_waiting else float("inf")

    def busy(self) -> reasons.Reason | None:
        """No capture may start until it is known what it can use."""
        check = self._check
        return (reasons.CHECKING, check.waiting_for) if check and self._is_waiting else None

    def status(self) -> dict[str, Any]:
        """The fields of a `Process` message that describe the check."""
        if self._is_waiting:
            return {"build_check": "running"}
        state, own_fields = "done" if self._check else "", (features.RING, features.HAND_OFF)
        return {"build_check": state, "switched_off": features.switched_off(own_fields)}

    def _start(self) -> None:
        self._backend.load()
        flight = self._backend.flight
        if flight.mode != "off":
            self._log.start_sampling(self._grad_mode)
        if self._is_child:
            flight.start_at_first_step()
        else:
            flight.start()
