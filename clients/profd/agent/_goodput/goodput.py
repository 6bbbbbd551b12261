"""Where the wall time has gone since the agent started. docs/stalls.md gives the rules."""

from __future__ import annotations

from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from profd.agent._process.threads import main_ident

if TYPE_CHECKING:
    from profd.agent._goodput.account import Account
    from profd.agent._process.pytorch.grad_mode import GradMode
    from profd.agent._recorders.sampling.sampler import Round
    from profd.agent._steps.history import History


class Goodput:
    def __init__(self, history: History) -> None:
        self._history = history
        self._began = monotonic_ns()
        self._account: Account | None = None
        self._grad_mode: GradMode | None = None
        self.takes_samples = self.wants_step = False
        """Whether `on_step` must be called for the next step."""

    # Calls from the job's threads.

    def on_torch_import(self) -> None:
        from profd.agent._goodput.account import Account
        from profd.agent._process.pytorch.grad_mode import grad_mode

        self._account = Account(self._history, self._began)
        self._grad_mode = grad_mode()

    def take_samples(self) -> None:
        """The flight recorder may sample this process's stacks. The link thread may say so too."""
        self.takes_samples = True
        self.on_step()
        self.wants_step = True

    def on_step(self) -> None:
        """Needs to hear of only one step from each thread that takes them."""
        if self._grad_mode is not None and self.takes_samples:
            self._grad_mode.expose()
            self.wants_step = False

    # Calls from the link thread.

    def tick(self) -> None:
        if self._account is not None:
            self._account.tick()

    def snapshot(self) -> dict[str, Any]:
        """A `Goodput` message. The activities' seconds add up to `wall_s`."""
        if self._account is None:
            wall_s = (monotonic_ns() - self._began) / 1e9
            starting = {"kind": "startup", "seconds": wall_s, "where": ""}
            return {"wall_s": wall_s, "activities": [{**starting, "stretches": 1, "last_end_s": 0}]}
        now, activities = self._account.snapshot()
        return {"wall_s": (now - self._began) / 1e9, "activities": activities}

    def take(self, found: Round) -> None:
        assert self._account is not None and self._grad_mode is not None
        for ident, _, _, stack, _ in found.samples:
            if ident != (self._history.thread or main_ident()):
                self._account.add_other_thread(stack)
            elif stack:
                step, no_grad = self._history.count, self._grad_mode.is_off(ident)
                self._account.add_sample(stack, step, monotonic_ns(), found.held, no_grad)
                self._account.savers.look(ident, stack)
