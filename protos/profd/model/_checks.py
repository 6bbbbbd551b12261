"""Validates requests.

Both the client and the daemon check the values in options, selectors and rules. Only the client
checks types, because protobuf has fixed them by the time that a request reaches the daemon.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, wraps
from types import FunctionType, NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from profd.agent._shared.protocol import RECORDERS
from profd.model._errors import Invalid
from profd.model._records import Options, ScopeSwitch, Selector, is_past
from profd.model._watching import Rule

SCOPES = ("user", "function", "backward")
ACTIVITIES = ("cpu", "cuda")
MAX_STEPS = 1_000_000
MAX_SECONDS = 7 * 24 * 3600
MAX_PATTERNS = 100
MAX_PATTERN_LENGTH = 1000
MAX_PIDS = 4096
MAX_JOBS = 10_000
MAX_RANKS = 1 << 17
MIN_MEMORY = 1 << 20

F = TypeVar("F", bound=Callable[..., Any])

_REQUESTS = (Options, Rule, ScopeSwitch, Selector)
_LISTS = (tuple, Sequence, Collection)
_TYPE_NAMES = {
    NoneType: "None",
    bool: "True or False",
    Callable: "a function",
    os.PathLike: "a path",
}
_annotations = cache(get_type_hints)


def check_options(options: Options) -> None:
    lengths = {
        "--active-iters": options.active_iters is not None,
        "--duration": options.duration_s is not None,
        "--until-stopped": options.until_stopped,
        "--last N": options.last_steps is not None,
        "--last TIME": options.last_s is not None,
    }
    if len(given := [flag for flag, is_set in lengths.items() if is_set]) > 1:
        raise Invalid(f"{' and '.join(given)} each set the window's length. Give one of them.")
    _check_range("--active-iters", options.active_iters, 1, MAX_STEPS)
    _check_range("--wait", options.wait, 0, MAX_STEPS)
    _check_range("--warmup", options.warmup, 0, MAX_STEPS)
    _check_range("--repeat", options.repeat, 1, MAX_STEPS)
    _check_range("--start-step", options.start_step, 1, 2**53)
    _check_range("--last", options.last_steps, 1, MAX_STEPS)
    times = {"--duration": options.duration_s, "--timeout": options.timeout_s}
    for flag, seconds in (*times.items(), ("--last", options.last_s)):
        if seconds is not None and not 0 < seconds <= MAX_SECONDS:
            raise Invalid(f"{flag} must be more than zero and at most 7 days, as in {flag} 2s.")
    if options.max_memory_bytes is not None and not MIN_MEMORY <= options.max_memory_bytes < 2**60:
        raise Invalid("--max-memory must be 1 MB or more, as in --max-memory 500MB.")
    _check_conflicts(options)
    _check_choices("--recorder", (options.recorder or "auto",), RECORDERS)
    _check_ring_conflicts(options)
    _check_choices("--scopes", options.scopes, SCOPES)
    _check_choices("--activities", options.activities, ACTIVITIES)
    check_patterns("--scope-filter", options.scope_filters)


def check_patterns(flag: str, patterns: tuple[str, ...]) -> None:
    if len(patterns) > MAX_PATTERNS or not all(0 < len(p) <= MAX_PATTERN_LENGTH for p in patterns):
        raise Invalid(
            f"{flag} takes up to {MAX_PATTERNS} names or globs, "
            f"each of 1 to {MAX_PATTERN_LENGTH} characters."
        )


def check_selector(selector: Selector) -> None:
    if not (selector.pids or selector.jobs or selector.ranks):
        raise Invalid(
            "Say which process is meant, with --pid, --job or --ranks. `profctl list` shows them."
        )
    if len(selector.jobs) > MAX_JOBS or not all(
        0 < len(job) <= MAX_PATTERN_LENGTH for job in selector.jobs
    ):
        raise Invalid("--job takes a job's name, as `profctl list` shows it.")
    for rank in selector.ranks:
        _check_range("--ranks", rank, 0, MAX_RANKS - 1)
    if len(selector.pids) > MAX_PIDS:
        raise Invalid(f"At most {MAX_PIDS} pids can be given. Give their launcher's instead.")
    for pid in selector.pids:
        _check_range("--pid", pid, 1, 2**31 - 1)


def check_rule(rule: Rule) -> None:
    if rule.selector != Selector():
        check_selector(rule.selector)
    if rule.slow_factor is None and rule.slow_s is None:
        if (rule.hang_s, rule.memory_bytes, rule.memory_share) == (None, None, None):
            raise Invalid("A rule needs --slow, --hang or --memory, as in --slow 3x --hang 60s.")
        if rule.capture_steps is not None:
            raise Invalid("--capture records a lasting slowdown. Add --slow, as in --slow 2x.")
    elif rule.slow_factor is not None and rule.slow_s is not None:
        raise Invalid("--slow takes a factor or a length, and not both. Add a second rule.")
    if rule.slow_factor is not None and not 1 < rule.slow_factor <= MAX_STEPS:
        raise Invalid("--slow needs a factor above 1, as in --slow 3x.")
    times = (("--slow", rule.slow_s, 0.001), ("--hang", rule.hang_s, 1))
    for flag, seconds, least in (*times, ("--cooldown", rule.cooldown_s, 0)):
        if seconds is not None and not least <= seconds <= MAX_SECONDS:
            raise Invalid(f"{flag} must be from {least} s to 7 days, not {seconds:g} s.")
    _check_range("--memory", rule.memory_bytes, 1, 1 << 60)
    if rule.memory_share is not None and not 0 < rule.memory_share < 1:
        raise Invalid("--memory needs a share above 0% and below 100%, as in --memory 90%.")
    _check_range("--capture", rule.capture_steps, 1, MAX_STEPS)
    _check_range("--max-captures", rule.max_captures, 1, MAX_STEPS)
    if rule.capture_steps is None and (rule.cooldown_s, rule.max_captures) != (None, None):
        raise Invalid("--cooldown and --max-captures limit --capture. Add it, as in --capture 5.")


def check_watch_time(seconds: float | None) -> None:
    if seconds is not None and not 0.5 <= seconds <= 600:
        raise Invalid(f"--duration must be from 0.5 s to 10 minutes, not {seconds:g} s.")


def _check_conflicts(options: Options) -> None:
    repeat = options.repeat or 1
    if options.until_stopped and repeat > 1:
        raise Invalid("--until-stopped has no end to --repeat after. Use --active-iters N.")
    if options.start_step is not None and options.wait and repeat == 1:
        raise Invalid("--start-step and --wait both say when to begin. Give one of them.")
    if options.timeout_s is not None and (options.duration_s or 0) * repeat >= options.timeout_s:
        raise Invalid("--timeout would end the window before its --duration. Raise --timeout.")
    if options.activities and "cpu" not in options.activities:
        raise Invalid(
            "Kernels are tied to steps by the calls that launch them. Use --activities cpu,cuda."
        )


def needs_window(options: Options) -> bool:
    """Whether they ask for anything that steps from the flight recorder cannot give."""
    is_narrowed = bool(options.scopes or options.scope_filters)
    flags = {**_for_kineto(options), **_for_window(options)}
    return not is_past(options) and (any(flags.values()) or options.until_stopped or is_narrowed)


def _for_kineto(options: Options) -> dict[str, object]:
    return {
        "--shapes": options.shapes,
        "--flops": options.flops,
        "--memory": options.memory,
        "--activities cuda": "cuda" in options.activities,
        "--inline-finish": options.inline_finish,
    }


def _for_window(options: Options) -> dict[str, object]:
    return {
        "--recorder kineto": options.recorder == "kineto",
        "--wait": options.wait,
        "--warmup": options.warmup,
        "--repeat": (options.repeat or 1) > 1,
        "--start-step": options.start_step,
        "--stacks": options.stacks,
        "--modules": options.modules,
        "--workers": options.workers,
    }


def _check_ring_conflicts(options: Options) -> None:
    needs_kineto = _for_kineto(options)
    for flag, given in {**needs_kineto, **_for_window(options)}.items():
        if given and is_past(options):
            raise Invalid(
                f"--last takes steps that are already recorded, so {flag} cannot apply. "
                "Leave one of them out."
            )
        if given and options.recorder == "ring" and flag in needs_kineto:
            raise Invalid(f"{flag} needs Kineto. Leave it out, or leave out --recorder ring.")


def _check_range(flag: str, number: int | None, low: int, high: int) -> None:
    if number is not None and not low <= number <= high:
        raise Invalid(f"{flag} must be from {low} to {high:,}, not {number}.")


def _check_choices(flag: str, given: tuple[str, ...], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise Invalid(f"{flag} takes any of {', '.join(known)}, not {name[:100]!r}.")


def check_arguments(function: F) -> F:
    """Applies `as_type` to each argument of a function, or of a class's public methods.

    Annotations are read at the first call, so that importing the function costs no more.
    """
    if isinstance(function, type):
        for name, member in list(vars(function).items()):
            if isinstance(member, FunctionType) and (name == "__init__" or name[0] != "_"):
                setattr(function, name, check_arguments(member))
        return cast("F", function)
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    defaults.update(function.__kwdefaults__ or {})

    def convert(name: str, value: object) -> object:
        kind = _annotations(function).get(name, object)
        if value is None and kind is not bool and name in defaults:
            return defaults[name]
        return as_type(name, value, kind)

    @wraps(function)
    def checked(*args: object, **keywords: object) -> object:
        return function(
            *map(convert, positional, args),
            *args[len(positional) :],
            **{name: convert(name, value) for name, value in keywords.items()},
        )

    return cast("F", checked)


def as_type(name: str, value: object, kind: Any) -> Any:
    """The value as the annotation `kind` has it. Raises `Invalid`, with `name`, if it cannot be.

    This takes what protobuf takes, such as numpy's numbers and any iterable for a tuple.
    `msgspec.convert` refuses those, and does not look inside a value that is already a struct.
    """
    choices = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    for choice in choices:
        with suppress(TypeError, ValueError, OverflowError):
            return _convert(name, value, choice)
    is_plain = isinstance(value, str | bytes | float | NoneType)
    given = repr(value)[:100] if is_plain else f"of type {type(value).__name__}"
    raise Invalid(f"{name} must be {' or '.join(map(_type_name, choices))}, and is {given}.")


def _convert(name: str, value: Any, kind: Any) -> object:
    """Raises `TypeError` if the value is not of this type, and `Invalid` if a part of it is not."""
    origin, parts = get_origin(kind) or kind, get_args(kind)
    is_text = isinstance(value, str | bytes)
    if kind is int and not isinstance(value, bool):
        return operator.index(value)
    if kind is float and not is_text:
        return float(value)
    if kind is bool and (value is None or hasattr(value, "__int__")) and not is_text:
        return bool(value)
    if kind is str and is_text:
        return os.fsdecode(value)
    if origin in _LISTS and isinstance(value, Iterable) and not (is_text and value):
        return tuple(as_type(f"{name}[{i}]", item, parts[0]) for i, item in enumerate(value))
    if kind in _REQUESTS and isinstance(value, dict):
        value = kind(**value)
    if kind is int or origin in _LISTS or not isinstance(value, origin):
        raise TypeError
    if origin is Mapping:
        return {
            as_type(f"A key of {name}", key, parts[0]): as_type(f"{name}[{key!r}]", item, parts[1])
            for key, item in value.items()
        }
    if kind in _REQUESTS or issubclass(origin, tuple):
        return _convert_fields(name, value, kind)
    return value


def _convert_fields(name: str, record: object, kind: Any) -> object:
    """A field that is None gets its default, as it does in a protobuf message."""
    return kind(
        **{
            field: as_type(f"{name}.{field}", value, annotation)
            for field, annotation in _annotations(kind).items()
            if (value := getattr(record, field)) is not None
            or kind not in (Options, Rule, Selector)
        }
    )


def _type_name(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin in _LISTS:
        return f"a list of {get_args(kind)[0].__name__}"
    name = origin.__name__
    return _TYPE_NAMES.get(origin) or f"{'an' if name[0] in 'AEIOUi' else 'a'} {name}"
