"""Reads what one stack shows of the job's activity, and which place to name for it."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from profd._diagnosis.goodput.kinds import (
    CHECKPOINT,
    COMPILATION,
    EVALUATION,
    INPUT,
    LOGGING,
    ROLLOUT,
)
from profd.agent._shared.paths import is_library
from profd.agent._shared.samples import Stack

Frame = tuple[str, str, int]

LOADER = "loader"
UPDATE = "update"
"""A backward pass, or an optimizer's step."""
FORWARD = "forward"
_FUNCTION = "function"
"""A custom autograd function, whose forward runs with gradients off even in training."""
_FRAMEWORK = "framework"
_TRACKER = "tracker"
"""A library that logs, but may also run the whole job, as `wandb.agent` does."""

_LIGHTNING = r"/(pytorch_)?lightning(_fabric)?/"
_SIGNS = (  # a pattern for "file:function" of a library's frame; the strongest comes first
    (
        COMPILATION,
        r"/torch/_dynamo/convert_frame\.py:|/torch/_inductor/(compile_fx|async_compile)\.py:.*compile"
        r"|/triton_heuristics\.py:.*(autotune|precompile)|/triton/compiler/compiler\.py:compile$"
        r"|/torch/jit/_(script|trace)\.py:(script|trace)$|/cpp_extension\.py:_jit_compile$",
    ),
    (LOADER, r"/torch/utils/data/dataloader\.py:|/(torchdata|webdataset)/.*:__(next|iter)__$"),
    (
        CHECKPOINT,
        r"/torch/serialization\.py:save$|/safetensors/.*:save|/pickle\.py:_?dump$|:save_pretrained$"
        r"|/torch/distributed/checkpoint/.*:(\w*save|get_\w*state_dict)$"
        r"|/torch/(_tensor|storage)\.py:__reduce|/numpy/lib/.*:savez?(_compressed)?$"
        r"|/(joblib|dill|cloudpickle)/.*:dump$|/accelerate/.*:save(_state|_model)?$"
        r"|:_?save_checkpoint$|/transformers/trainer\.py:save_model$|/model_checkpoint\.py:_save_",
    ),
    (
        EVALUATION,
        rf"/transformers/trainer\w*\.py:evaluate$|{_LIGHTNING}.*loops/evaluation_loop\.py:run$",
    ),
    (
        LOGGING,
        r"/logging/(__init__|handlers)\.py:|/tqdm/.*:(update|refresh|display|write|close|set_\w+)$"
        rf"|/transformers/trainer\.py:log$|{_LIGHTNING}.*(/loggers/|/progress/|:log(_dict|_metrics)?$)",
    ),
    (
        _TRACKER,
        r"/(tensorboardX?|wandb|mlflow|comet_ml|neptune|clearml|aim|loguru|structlog|rich)/",
    ),
    (
        UPDATE,
        r"/torch/autograd/\w+\.py:(backward|grad|_engine_run_backward)$|/clip_grad\.py:"
        r"|/torch/optim/(?!swa_utils).*:(step|wrapper|zero_grad)$|/grad_scaler\.py:",
    ),
    (_FUNCTION, r"/torch/autograd/function\.py:apply$"),
    (
        FORWARD,
        r"/torch/nn/modules/module\.py:_(wrapped_)?call_impl$|/eval_frame\.py:compile_wrapper$",
    ),
    (
        _FRAMEWORK,
        rf"/transformers/trainer\w*\.py:|{_LIGHTNING}|/(trl|ignite|composer|fastai|mmengine|torchtnt)/",
    ),
)
_NAMES = (  # the job's own function names, which count only where nothing else tells
    (CHECKPOINT, r"^(?!.*(\bload_|resume|restore))(.*_)?(save|checkpoint|ckpt|snapshot)(_|$)"),
    (EVALUATION, r"^(?!.*train)(.*_)?(eval|evaluate|evaluation|validate|validation)(_|$)|^test$"),
    (ROLLOUT, r"^(.*_)?(rollouts?|generate|play|episodes?|trajector(y|ies)|experience)(_|$)"),
    (LOGGING, r"^_?log_(metrics?|stats|scalars?|images?|step|progress|results?)$"),
    (INPUT, r"^_?(get|next|load|fetch|read)_batch$"),
)
_GENERATES = re.compile(  # a model's output is drawn from, or acted on, to make its next input
    r"/torch/distributions/((categorical|bernoulli)\.py:|.*:sample$)|/transformers/generation/"
    r"|/(gym|gymnasium|pettingzoo|dm_env|envpool|vllm|sglang)/|/torchrl/(envs|collectors)/"
    r"|/stable_baselines3/.*:collect_rollouts$"
)
_NOT_A_JOB = r"/torch/|^<frozen|/lib/python[0-9.]+t?/(?!.*-packages/)"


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
def read(stack: Stack) -> Evidence:
    signs = [_sign(function, file) for function, file, _ in stack]
    own = [at for at, frame in enumerate(stack) if not is_library(frame[1])]
    if not own:  # the job itself is an installed package
        own = [at for at in range(len(stack)) if not signs[at] and _may_be_job(stack[at][1])]
    if _TRACKER in signs:
        work = [at for at, each in enumerate(signs) if each not in ("", _TRACKER, LOGGING)]
        below = max(own + work, default=-1)
        for at, each in enumerate(signs):
            signs[at] = each if each != _TRACKER else LOGGING if at > below else ""
    shown = set(signs)
    sign = next((each for each, _ in _SIGNS[:-1] if each in shown), "")
    if sign == LOADER and EVALUATION in shown:
        sign = EVALUATION
    inner = next((at for at, each in enumerate(signs) if each in (LOADER, FORWARD)), len(stack))
    outer = [at for at in own if at < inner]
    chosen = outer if sign in (EVALUATION, COMPILATION) else own
    if sign in (CHECKPOINT, LOGGING):  # who asked for it, and not the file that it writes to
        chosen = [at for at in own if at < signs.index(sign)] or own
    chosen = chosen or [len(stack) - 1]
    at = _in_framework(signs, sign, chosen[-1])
    return Evidence(
        sign=FORWARD if sign == _FUNCTION else sign,
        place=stack[at],
        callers=tuple(stack[at] for at in outer),
        site=hash(stack[: _in_framework(signs[:inner], "", outer[-1] if outer else 0) + 1]),
        turns_grad_off=sign in (UPDATE, _FUNCTION),
        generates=any(_generates(function, file) for function, file, _ in stack),
    )


@lru_cache(maxsize=256)
def named_kind(function: str) -> str:
    """The kind that the name of one of the job's functions suggests, if any."""
    name = function.rpartition(".")[2]
    return next((kind for kind, pattern in _compiled(_NAMES) if pattern.search(name)), "")


def _in_framework(signs: list[str], sign: str, own: int) -> int:
    """The job's frame, unless that only hands over to a framework, as `trainer.train()` does."""
    below = signs[own + 1 :]
    if _FRAMEWORK not in below or _FRAMEWORK in signs[:own]:
        return own
    if sign in (EVALUATION, CHECKPOINT, LOGGING) and sign in below:
        return own + 1 + below.index(sign)
    return len(signs) - 1 - below[::-1].index(_FRAMEWORK)


@lru_cache(maxsize=2048)
def _sign(function: str, file: str) -> str:
    if function == "<module>" or not is_library(file):  # importing a library is not using it
        return ""
    text = f"{file}:{function.rpartition('.')[2]}"
    return next((sign for sign, pattern in _compiled(_SIGNS) if pattern.search(text)), "")


@lru_cache(maxsize=2048)
def _generates(function: str, file: str) -> bool:
    text = f"{file}:{function.rpartition('.')[2]}"
    return function != "<module>" and is_library(file) and bool(_GENERATES.search(text))


@lru_cache(maxsize=256)
def _may_be_job(file: str) -> bool:
    return re.search(_NOT_A_JOB, file) is None


@cache
def _compiled(table: tuple[tuple[str, str], ...]) -> list[tuple[str, re.Pattern[str]]]:
    return [(name, re.compile(pattern)) for name, pattern in table]
