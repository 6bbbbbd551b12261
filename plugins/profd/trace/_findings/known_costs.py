"""Costs that are known by the library frames or the operators that they run in, with remedies.

The account finds the time without these. They only make the advice specific.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from profd._diagnosis import libraries, places
from profd.trace._analysis.account import Account
from profd.trace._analysis.slices import Slice, Stack, total, totals
from profd.trace._analysis.thresholds import DOMINANT
from profd.trace._findings.rule import Wording
from profd.trace._model import Frame

Callees = Sequence[tuple[Stack, float]]
"""The library frames that a line has called, each time with a weight."""

_NODE = "autograd::engine::evaluate_function: "


class Known(NamedTuple):
    wording: Wording
    frames: str = ""
    """A row of `libraries`."""
    operators: str = ""

    def among(self, account: Account, slices: Sequence[Slice]) -> list[Slice]:
        if self.operators:
            return account.during(self.operators, slices)
        return [each for each in slices if self.is_in(account.places.below(each.stack))]

    def is_in(self, stack: Stack) -> bool:
        return bool(self.frames) and libraries.shows(stack, self.frames)


def _in_library(frames: str, headline: str, advice: str, cause: str = "python-code") -> Known:
    return Known(Wording(cause, "host-code", 0.9, headline, advice), frames)


def _operator(operators: str, headline: str, advice: str, cause: str = "heavy-operator") -> Known:
    return Known(Wording(cause, "compute-bound", 0.75, headline, advice), "", operators)


CHECKPOINT = Wording(
    "checkpoint",
    "host-code",
    0.9,
    "Saving checkpoints in {} takes much of the job's time.",
    "Save less often (save_steps, every_n_train_steps), save less, or write asynchronously.",
    ("save_steps", "every_n_train_steps"),
)
LOGGING = Wording(
    "logging",
    "host-code",
    0.9,
    "Logging in {} takes much of the job's time.",
    "Log less often, as every hundredth step, and log summaries instead of whole tensors.",
    ("logging_steps", "log_every_n_steps"),
)
EVALUATION = Wording(
    "evaluation",
    "host-code",
    0.9,
    "Evaluation in {} takes much of the job's time.",
    "Evaluate less often, or on fewer samples, in eval() mode and under torch.no_grad(). The "
    "setting is eval_steps for a Trainer, and val_check_interval for Lightning.",
    ("eval_steps", "val_check_interval"),
)
PERIODIC = Wording(
    "periodic",
    "host-code",
    0.9,
    "{} stalls the job from time to time.",
    "Run {} less often, make it cheaper, or move it to another thread or process.",
)
KEEP_ON_DEVICE = (
    "Keep values on the device: sum losses and metrics there, and call .item(), .cpu() or print "
    "only every so many steps. Drop any synchronize(), make constants there once, and avoid "
    "`if tensor`, nonzero and boolean masks in the step."
)

IN_FUNCTIONS = (
    _in_library(
        libraries.BUILDS_MODEL,
        "{} builds or loads a model again and again.",
        "Make the model once, outside the loop or the request, and reuse it.",
        "rebuilding",
    ),
    Known(
        Wording(
            "slow-sample",
            "input-bound",
            0.9,
            "{} reads files again and again.",
            "Load them once and cache them, map them into memory, or load them in DataLoader "
            "workers.",
        ),
        libraries.READS_FILE,
    ),
    Known(CHECKPOINT, libraries.SAVES),
    Known(LOGGING, f"{libraries.LOGS}|{libraries.TRACKER}"),
    _in_library(
        libraries.COPIES,
        "{} makes deep copies again and again.",
        "Make the copy once, and then update it in place, as with copy_ or torch._foreach_lerp_.",
        "copies",
    ),
    _in_library(
        libraries.EMPTIES_CACHE,
        "{} empties the device's cache of memory, which must then be allocated again.",
        "Take empty_cache() out of the loop.",
        "allocator",
    ),
    _in_library(
        libraries.PANDAS,
        "{} spends its time in pandas, where each call is slow.",
        "Convert the columns once with to_numpy(), and index those. Collect new rows in a list.",
    ),
    _in_library(
        libraries.INSPECTS_STACK,
        "{} inspects the call stack again and again.",
        "Look the caller up once, or with sys._getframe(), which reads no source files.",
    ),
    _in_library(
        libraries.COMPILES_PATTERN,
        "{} compiles regular expressions again and again.",
        "Compile them once with re.compile, and keep them.",
    ),
    _in_library(
        libraries.STARTS_PROCESS,
        "{} starts other processes again and again, and waits for them.",
        "Start them once and keep them, or do so less often, or from a background thread.",
        "blocking-call",
    ),
    _operator(
        r"aten::(linalg_)?p?inv(erse|_ex)?$",
        "{} inverts matrices.",
        "Use torch.linalg.solve or cholesky_solve instead. Or factorise the matrix once, if it "
        "does not change.",
    ),
    _operator(
        r"aten::_?(linalg_)?(svd|eig)",
        "{} computes a whole SVD or eigendecomposition.",
        "Compute it less often, or only the part that is needed: svdvals, svd_lowrank or a few "
        "power iterations.",
    ),
    _operator(
        r"aten::(arg)?sort$",
        "{} sorts large tensors.",
        "Use topk or kthvalue if only some of the values are needed. Or sort once, or less often.",
    ),
)
"""For a function that is blamed anyway. The first that holds much of its time gives the words."""

IN_MODEL = (
    _operator(
        _NODE + "(Select|Slice)Backward|" + _NODE + "torch::autograd::CopySlices",
        "{} indexes a large tensor piece by piece, and backward fills a whole gradient for each.",
        "Vectorise the loop. Or take all the pieces at once, with unbind or split, and stack the "
        "results once instead of assigning to slices.",
        "slow-path",
    ),
    _operator(
        _NODE + "IndexBackward",
        "The backward of {}'s indexing with a tensor is slow.",
        "Use index_select, gather or F.embedding instead, or torch.where in place of a mask.",
        "slow-path",
    ),
    _in_library(
        libraries.PARAMETRIZES,
        "Each call of a layer computes its weight anew, from a parametrization.",
        "Call the model under torch.nn.utils.parametrize.cached(), or remove the "
        "parametrizations for inference.",
        "slow-path",
    ),
    _in_library(
        libraries.JACOBIAN,
        "{} computes a Jacobian or Hessian with one backward for each row.",
        "Pass vectorize=True, or use torch.func.jacrev or jacfwd under vmap.",
        "slow-path",
    ),
    _in_library(
        libraries.VALIDATES,
        "torch.distributions checks its arguments in every call.",
        "Pass validate_args=False, or call Distribution.set_default_validate_args(False).",
        "slow-path",
    ),
)
"""These are blamed wherever they run."""

COLLECTIVES = (
    Known(
        Wording(
            "communication",
            "communication-bound",
            0.95,
            "DistributedDataParallel broadcasts the model's buffers before every forward.",
            "If they do not change, give it forward_sync_buffers=False, which older versions of "
            "torch call broadcast_buffers.",
        ),
        libraries.SYNCS_BUFFERS,
    ),
)


def recognise(account: Account, slices: Sequence[Slice], table: Sequence[Known]) -> Wording | None:
    enough = DOMINANT * total(slices)
    return next((k.wording for k in table if total(k.among(account, slices)) > enough), None)


def advice_before(advice: str, callees: Callees, function: str) -> str:
    """For code of which there are only samples, as a loader's workers."""
    enough = DOMINANT * sum(weight for _, weight in callees)
    for known in IN_FUNCTIONS:
        if sum(weight for stack, weight in callees if known.is_in(stack)) > enough:
            words = known.wording
            return f"{words.headline} {words.advice}".format(function) + f" {advice}"
    return advice


def library_call(callees: Callees) -> tuple[str, float]:
    """The library function that takes much of the time, with its owner, and its share."""
    whole = sum(weight for _, weight in callees)
    calls = ((s[0], weight) for s, weight in callees if s and not places.is_module_call(s[0]))
    for (function, file), time in totals((places.function_of(f), w) for f, w in calls).items():
        owner = places.package_of(Frame(function, file, 0)) or PurePath(file).name
        if time > DOMINANT * whole:
            return f"{function}, of {owner}", time / whole
    return "", 0.0


def library_evidence(callees: Callees) -> list[str]:
    call, share = library_call(callees)
    return [f"{share:.0%} of it is in {call}."] if call else []
