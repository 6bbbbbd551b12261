"""Tells operators apart: large from small, and arithmetic from moving memory."""

from __future__ import annotations

import re

import numpy as np

from profd.trace._analysis.calls import Calls
from profd.trace._analysis.device import kernels
from profd.trace._analysis.rank import RankTime
from profd.trace._model import Mask

COMPILED_REGION = "Torch-Compiled Region"

MOVES_MEMORY = re.compile(
    r"aten::(copy_|clone|contiguous|_to_copy|to|cat|stack|fill_|zero_|zeros\w*|empty\w*|resize_"
    r"|repeat\w*|index|index_select|gather|roll|flip|constant_pad_nd|_foreach_copy_)$"
)
LAYERS = re.compile(
    r"aten::\w*(mm|mm_|matmul|linear|conv\w*|attention\w*|rnn\w*|lstm\w*|gru\w*|_norm\w*)$"
    r"|CompiledF|## Call|" + COMPILED_REGION
)
"""The operators in which a healthy model is expected to spend its time."""


def is_compiled(rank: RankTime) -> bool:
    """Whether the job uses torch.compile."""
    regions = any(callee.name.startswith(COMPILED_REGION) for callee in rank.callees)
    fused = rank.device is not None and rank.device.named(kernels.COMPILED).any()
    return bool(regions or fused or rank.facts.compilations)


def named(rank: RankTime, pattern: str) -> Calls:
    """The host's calls whose names begin with a match of this pattern."""
    matches = np.array([bool(re.match(pattern, c.name)) for c in rank.callees], np.bool_)
    return rank.host.take(matches[rank.host.callee] if matches.any() else slice(0))


def usually_slow(rank: RankTime, calls: Calls, slow: Mask) -> Mask:
    """Mark the `slow` calls that are slow in most steps. Any one call may have lost its core."""
    at = np.flatnonzero(slow)
    callee = calls.callee[at].astype(np.int64)
    step = rank.steps.holding(calls.start[at])
    position = at - np.searchsorted(calls.start, rank.steps.start)[step]
    _, place, times = np.unique(callee << 32 | position, return_inverse=True, return_counts=True)
    # If steps differ in their operators, positions do not repeat. So a call also counts if a fifth
    # of the calls of its name are slow.
    mostly = 5 * np.bincount(callee)[callee] >= np.bincount(calls.callee)[callee]
    result = np.zeros(len(calls), np.bool_)
    steps = int(rank.has_operators.sum())
    result[at] = mostly | (2 * times[place] > max(steps, 2))
    if steps == 1:  # with no other step to compare, a very long call counts too
        result[at] |= calls.self_time[at] >= rank.recorded.total / 4
    return result
