"""The agent's features that rest on private parts of torch or Python, and which of them are off.

On a tested version none is. On any other, `_checks` tries each in another process, and says here
which have failed.
"""

from __future__ import annotations

from collections.abc import Collection

RING = "the flight recorder"
COMPILER_SPANS = "torch.compile's spans in the flight recorder"
KINETO = "captures with Kineto"
HAND_OFF = "the stop without a pause"
SHARED_CALLBACK = "the memory budget inside long C++ calls, and the guard for open scopes"
COLLECTIVES = "the reading of collectives"
GRAD_MODE = "the detection of no_grad for goodput"
MODULE_CALLS = "the recording of module calls"
LOADER_WAITS = "the timing of waits for a DataLoader"
TIMED_SAMPLES = "stack samples that do not wait for the GIL"

NATIVE = (RING, HAND_OFF, SHARED_CALLBACK, COLLECTIVES, GRAD_MODE, TIMED_SAMPLES)
"""These could crash the job, so they wait for their check. The others can only raise."""
ALL = (*NATIVE, KINETO, COMPILER_SPANS, MODULE_CALLS, LOADER_WAITS)

problems: dict[str, str] = {}
"""Why a feature is off. It is replaced and never changed, and never during a capture."""


def problem(feature: str) -> str:
    """Empty if the feature may be used."""
    return problems.get(feature, "")


def switched_off(leave_out: Collection[str] = ()) -> list[str]:
    """A sentence for each problem, with the features that it costs."""
    lost: dict[str, list[str]] = {}
    for feature, why in problems.items():
        if feature not in leave_out:
            lost.setdefault(why, []).append(feature)
    return [f"Switched off, as {why}: {'; '.join(names)}." for why, names in lost.items()]
