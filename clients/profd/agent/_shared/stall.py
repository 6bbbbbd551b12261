"""When a job counts as stalled or as hung, for the agent, the daemon and the client."""

from __future__ import annotations

_MIN_STALL_S = 1.0
_STALL_STEPS = 3
_HANG_STEPS = 2


def stall_threshold_s(typical_step_s: float | None) -> float:
    """A job is stalled once it has ended no step for longer than this."""
    return max(_MIN_STALL_S, _STALL_STEPS * (typical_step_s or 0))


def hang_threshold_s(rule_s: float, typical_step_s: float) -> float:
    """When a step triggers a --hang rule. A job whose every step outlasts the rule is not hung."""
    return max(rule_s, _HANG_STEPS * typical_step_s)
