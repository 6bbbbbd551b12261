"""What libraries' functions do: the one table for findings, incidents, goodput and hangs.

Each row is a pattern to search for in a frame's `/file:function`, without the function's class.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

from profd._diagnosis.frames import Frame, Stack

# A training step.
MODULE_CALL = r"/nn/modules/module\.py:\w*_call_impl$"
"""A module's other methods, such as `to` and `state_dict`, run no layer."""
FORWARD = rf"{MODULE_CALL}|/eval_frame\.py:compile_wrapper$"
LAYERS = r"/torch/(nn|_dynamo|_inductor|_functorch)/"
BACKWARD = r"/torch/autograd/\w+\.py:(backward|grad|_engine_run_backward)$"
CUSTOM_FUNCTION = r"/torch/autograd/function\.py:apply$"
"""Its forward runs with gradients off, even in training."""
AUTOGRAD = r"/torch/autograd/(__init__|graph|function|functional)\.py:"
OPTIMIZER = r"/torch/optim/|/clip_grad\.py:"
UPDATE = (
    rf"{BACKWARD}|/clip_grad\.py:|/grad_scaler\.py:"
    r"|/torch/optim/(?!swa_utils).*:(step|wrapper|zero_grad)$"
)
"""What only training calls. A job makes and saves its optimizer at other times too."""

# Input.
LOADER = r"/torch/utils/data/dataloader\.py:|/(torchdata|webdataset)/.*:__(next|iter)__$"
FETCH = r"/torch/utils/data/_utils/fetch\.py:"
DATA = rf"{LOADER}|/torch/utils/data/"
"""Also what a loader's workers run, and datasets and samplers."""

# Other ranks.
COLLECTIVE = r"/torch/distributed/distributed_c10d\.py:"
DISTRIBUTED = r"/torch/distributed/"
DDP = r"/torch/nn/parallel/distributed\.py:"
SYNCS_BUFFERS = r":_sync_buffers$"

# Waits and servers.
SYNCHRONIZES = r"/torch/.*:synchronize$"
WAITS_FOR_THREAD = r"/(threading|queue|selectors|futures/(_base|thread))\.py:"
WAITS_FOR_PROCESS = r"/(subprocess|connection|popen_fork)\.py:"
BETWEEN = r"/multiprocessing/(queues|synchronize|connection|managers|pool|process|util)\.py:"
"""These pass work or signals between processes."""
JOINS_THREAD = r"/threading\.py:(join|_wait_for_tstate_lock)$"
JOINS_QUEUE = r"/queues?\.py:join$"
JOINS_PROCESS = r"/popen_\w+\.py:(wait|poll)$|/subprocess\.py:_?(wait|communicate)$"
AWAITS_POOL = r"/futures/_base\.py:(result|exception|wait|as_completed)$|/pool\.py:(wait|next)$"
SHUTS_DOWN = r"/threading\.py:_shutdown$"
ENDS_PROGRAM = rf"{SHUTS_DOWN}|/multiprocessing/util\.py:_exit_function$"
FORKS = r"/multiprocessing/popen_fork\.py:_launch$"
POOL_WORKER = r"/pool\.py:worker$|/futures/(thread|process)\.py:_(process_)?worker$"
PINS_MEMORY = r"/pin_memory\.py:_pin_memory_loop$"
SERVES_WORK = (
    rf"{POOL_WORKER}|{PINS_MEMORY}|/_utils/worker\.py:_worker_loop$|/pin_memory\.py:do_one_step$"
    r"|/queues\.py:_feed$|/(resource_tracker|forkserver)\.py:main$|/pool\.py:_handle_\w+$"
)
RUNS_THREAD = rf"{SERVES_WORK}|/(threading|process|thread)\.py:(run|_bootstrap\w*)$"
SOCKET = r"/(socket|ssl)\.py:"
SELECTOR = r"/selectors\.py:"
SERVER = r"/(socketserver|asyncio/(events|base_events|runners)|uvloop/__init__)\.py:"
DISPATCHER = r"/asyncio/(base_)?events\.py:"

# What a job does besides training.
_LIGHTNING = r"/(pytorch_)?lightning(_fabric)?/"
FRAMEWORK = (
    rf"/transformers/trainer\w*\.py:|{_LIGHTNING}|/(trl|ignite|composer|fastai|mmengine|torchtnt)/"
)
"""These run the job's whole loop."""
COMPILES = (
    r"/torch/_dynamo/(convert_frame|output_graph)\.py:|/torch/_inductor/codecache\.py:"
    r"|/torch/_inductor/(compile_fx|async_compile)\.py:.*compile"
    r"|/triton_heuristics\.py:.*(autotune|precompile)|/triton/compiler/compiler\.py:compile$"
)
SCRIPTS = r"/torch/jit/_\w+\.py:(script|trace)$|/cpp_extension\.py:_jit_compile$"
"""These compile when the job asks for it, and not when it calls the result."""
SAVES = (
    r"/torch/serialization\.py:save$|/safetensors/.*:save|/pickle\.py:_?dump$|:save_pretrained$"
    r"|/torch/distributed/checkpoint/.*:(\w*save|get_\w*state_dict)$"
    r"|/torch/(_tensor|storage)\.py:__reduce|/numpy/lib/.*:savez?(_compressed)?$"
    r"|/(joblib|dill|cloudpickle)/.*:dump$|/accelerate/.*:save(_state|_model)?$"
    r"|:_?save_checkpoint$|/transformers/trainer\.py:save_model$|/model_checkpoint\.py:_save_"
)
EVALUATES = rf"/transformers/trainer\w*\.py:evaluate$|{_LIGHTNING}.*loops/evaluation_loop\.py:run$"
LOGS = (
    r"/logging/(__init__|handlers)\.py:|/tqdm/.*:(update|refresh|display|write|close|set_\w+)$"
    rf"|/transformers/trainer\.py:log$|{_LIGHTNING}.*(/loggers/|/progress/|:log(_dict|_metrics)?$)"
    r"|/matplotlib/|/torch/_tensor_str\.py:"
)
TRACKER = r"/(tensorboard\w*|wandb|mlflow|comet_ml|neptune|clearml|aim|loguru|structlog|rich)/"
"""It logs, but may also run the whole job, as `wandb.agent` does."""
GENERATES = (
    r"/torch/distributions/((categorical|bernoulli)\.py:|.*:sample$)|/transformers/generation/"
    r"|/(gym|gymnasium|pettingzoo|dm_env|envpool|vllm|sglang)/|/torchrl/(envs|collectors)/"
    r"|/stable_baselines3/.*:collect_rollouts$"
)
"""A model's output is drawn from, or acted on, to make its next input."""

# Calls that have a remedy of their own, in `trace/_findings/known_costs.py`.
BUILDS_MODEL = rf"/torch/nn/(init\.py:|.*:__init__$)|from_pretrained$|{SCRIPTS}"
READS_FILE = r":(load|load_file|loadtxt|genfromtxt|read_(csv|parquet|json|array))$"
COPIES = r"/copy\.py:"
EMPTIES_CACHE = r"/torch/\w+/memory\.py:empty_cache$"
PANDAS = r"/pandas/"
INSPECTS_STACK = r"/(inspect|traceback)\.py:"
COMPILES_PATTERN = r"/(re/_compiler|sre_compile)\.py:"
STARTS_PROCESS = r"/subprocess\.py:|/multiprocessing/popen_\w+\.py:"
PARAMETRIZES = r"/torch/nn/utils/(parametrize|weight_norm|spectral_norm|prune)\.py:"
JACOBIAN = r"/torch/autograd/functional\.py:(jacobian|hessian)$"
VALIDATES = r"/torch/distributions/constraints\.py:|:_validate_sample$"


@lru_cache(maxsize=1 << 15)
def matches(frame: Frame, row: str) -> bool:
    if frame.function == "<module>":  # importing a library is not using it
        return False
    text = f"/{frame.file}:{frame.function.rpartition('.')[2]}"
    if frame.in_library or "/torch/" in text:  # torch may run from its own source tree
        return re.search(row, text) is not None
    # The job may call its own files anything. But a path that a tracer cut begins with its package.
    return re.match(row, text) is not None


def shows(stack: Iterable[Frame], row: str) -> bool:
    return any(matches(frame, row) for frame in stack)


def above(stack: Stack, row: str) -> Stack:
    """The frames before the first one that matches."""
    return next((stack[:at] for at, frame in enumerate(stack) if matches(frame, row)), stack)
