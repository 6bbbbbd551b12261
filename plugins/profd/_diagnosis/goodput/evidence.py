"""Reads what one stack shows of the job's activity, and which place to name for it."""

import re
from functools import lru_cache
from typing import NamedTuple

from profd._diagnosis import libraries, places
from profd._diagnosis.frames import Frame, Stack
from profd._diagnosis.goodput.kinds import (
    CHECKPOINT,
    COMPILATION,
    EVALUATION,
    INPUT,
    LOGGING,
    ROLLOUT,
)
from profd.agent._shared import samples

LOADER = "loader"
UPDATE = "update"
"""A backward pass, or an optimizer's step."""
FORWARD = "forward"
_FUNCTION = "function"
_TRACKER = "tracker"

_SIGNS = (  # the strongest comes first
    (COMPILATION, f"{libraries.COMPILES}|{libraries.SCRIPTS}"),
    (LOADER, libraries.LOADER),
    (CHECKPOINT, libraries.SAVES),
    (EVALUATION, libraries.EVALUATES),
    (LOGGING, libraries.LOGS),
    (_TRACKER, libraries.TRACKER),
    (UPDATE, libraries.UPDATE),
    (_FUNCTION, libraries.CUSTOM_FUNCTION),
    (FORWARD, libraries.FORWARD),
)
_NAMES = (  # the job's own function names, which count only where nothing else tells
    (CHECKPOINT, r"^(?!.*(\bload_|resume|restore))(.*_)?(save|checkpoint|ckpt|snapshot)(_|$)"),
    (EVALUATION, r"^(?!.*train)(.*_)?(eval|evaluate|evaluation|validate|validation)(_|$)|^test$"),
    (ROLLOUT, r"^(.*_)?(rollouts?|generate|play|episodes?|trajector(y|ies)|experience)(_|$)"),
    (LOGGING, r"^_?log_(metrics?|stats|scalars?|images?|step|progress|results?)$"),
    (INPUT, r"^_?(get|next|load|fetch|read)_batch$"),
)


class Evidence(NamedTuple):
    sign: str
    """A kind of activity, or LOADER, UPDATE or FORWARD. Empty if the stack shows none."""
    place: Frame
    callers: Stack
    """The job's own frames that are outside any model, loader or backward pass."""
    site: int
    """Equal for the samples that come from one line of the job, reached in one way."""
    turns_grad_off: bool
    """Whether gradients are off here even in training."""
    generates: bool
    """Whether it draws from a model's output, generates text or steps an environment."""


@lru_cache(maxsize=1024)
def read(sampled: samples.Stack) -> Evidence:
    stack = tuple(map(Frame._make, sampled))
    signs, own = list(map(_sign, stack)), places.own_frames(stack)
    if not own:  # the job itself is an installed package
        own = [at for at, frame in enumerate(stack) if not signs[at] and _may_be_job(frame)]
    if _TRACKER in signs:
        work = [at for at, each in enumerate(signs) if each not in ("", _TRACKER, LOGGING)]
        below = max(own + work, default=-1)
        for at, each in enumerate(signs):
            signs[at] = each if each != _TRACKER else LOGGING if at > below else ""
    shown = set(signs)
    sign = next((each for each, _ in _SIGNS if each in shown), "")
    if sign == LOADER and EVALUATION in shown:
        sign = EVALUATION
    inner = next((at for at, each in enumerate(signs) if each in (LOADER, FORWARD)), len(stack))
    lines, outer = places.Places(), stack[:inner]
    return Evidence(
        sign=FORWARD if sign == _FUNCTION else sign,
        place=_place(lines, outer if sign in (EVALUATION, COMPILATION) else stack, signs, sign)
        or stack[-1],
        callers=places.tidy([stack[at] for at in own if at < inner]),
        site=hash(outer[: len(outer) - len(lines.below(outer))]),
        turns_grad_off=sign in (UPDATE, _FUNCTION),
        generates=libraries.shows(stack, libraries.GENERATES),
    )


@lru_cache(maxsize=256)
def named_kind(function: str) -> str:
    """The kind that the name of one of the job's functions suggests, if any."""
    name = function.rpartition(".")[2]
    return next((kind for kind, pattern in _NAMES if re.search(pattern, name)), "")


def _place(lines: places.Places, stack: Stack, signs: list[str], sign: str) -> Frame | None:
    """Under a framework, its function that shows the activity."""
    asked = stack[: signs.index(sign) + 1] if sign in (EVALUATION, CHECKPOINT, LOGGING) else stack
    if sign == EVALUATION and any(map(places.is_own, stack[len(asked) :])):
        asked = stack  # unlike the file that a checkpoint goes to, `validation_step` is its place
    return lines.line(places.outside_model(asked))


@lru_cache(maxsize=2048)
def _sign(frame: Frame) -> str:
    return next((sign for sign, row in _SIGNS if libraries.matches(frame, row)), "")


def _may_be_job(frame: Frame) -> bool:
    return places.in_package(frame) and not libraries.matches(frame, libraries.FRAMEWORK)
