"""The options that say what to record and which files to write, for `trigger` and `profile`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import click

from profd.agent._shared.protocol import RECORDERS
from profd.cli._args import completion
from profd.cli._args.exports import Exports, export_options
from profd.cli._args.options import COUNT, DURATION, NAMES, SIZE, parsed, together
from profd.config import parse_duration
from profd.model import Invalid, Options, check_options


def _parse_last(text: str) -> dict[str, float]:
    """A bare number counts steps."""
    with suppress(ValueError):
        return {"last_steps": int(text)}
    if text.strip()[-1:].isalpha():
        with suppress(Invalid):
            return {"last_s": parse_duration(text)}
    raise Invalid(f"{text!r} is neither a number of steps nor a time. Write it like 20 or 5s.")


capture_options = together(
    click.option("--active-iters", "--pa", "active_iters", help="Record this many steps.", **COUNT),
    click.option(
        "--duration", "duration_s", help="Record whole steps for this long [2s].", **DURATION
    ),
    click.option("--until-stopped", is_flag=True, help="Record until Ctrl-C or `profctl stop`."),
    click.option(
        "--last",
        type=parsed(_parse_last),
        metavar="N|TIME",
        help="Take steps that are already past from the flight recorder: 20 steps, or those of 5s.",
    ),
    click.option(
        "--recorder",
        type=click.Choice(RECORDERS),
        default="auto",
        help="What records the window [auto: the ring, or Kineto for CUDA, --shapes and --memory].",
    ),
    click.option("--wait", default=0, help="Let this many steps pass first.", **COUNT),
    click.option(
        "--warmup", help="Steps to run with the profiler on before recording starts.", **COUNT
    ),
    click.option("--repeat", help="Number of cycles of waiting, warm-up and recording.", **COUNT),
    click.option("--start-step", help="Number of the first step to record.", **COUNT),
    click.option(
        "--timeout",
        "timeout_s",
        help="End the capture after this long, even if it is incomplete.",
        **DURATION,
    ),
    click.option(
        "--scopes", help="Kinds of scope to record: any of user, function, backward.", **NAMES
    ),
    click.option(
        "--scope-filter",
        "scope_filters",
        multiple=True,
        metavar="GLOB",
        help="Record only the named scopes that match. Repeatable.",
    ),
    click.option(
        "--activities",
        help="Devices to record: cpu, or cpu,cuda [those that the job uses].",
        **NAMES,
    ),
    click.option("--shapes", is_flag=True, help="Record the shapes of operators' inputs."),
    click.option("--stacks", is_flag=True, help="Record every Python call."),
    click.option("--memory", is_flag=True, help="Record tensor allocations."),
    click.option(
        "--flops",
        is_flag=True,
        help="Count operators' floating-point operations. Implies --shapes.",
    ),
    click.option("--modules", is_flag=True, help="Record a span for each nn.Module call."),
    click.option(
        "--workers", is_flag=True, help="Record DataLoader workers' spans, besides their stacks."
    ),
    click.option(
        "--max-memory",
        "max_memory_bytes",
        help="Memory limit for the capture, in each process.",
        **SIZE,
    ),
    click.option(
        "--inline-finish",
        is_flag=True,
        help="Stop the profiler on the training thread, which pauses the job.",
    ),
    click.option(
        "--export",
        "specs",
        multiple=True,
        metavar="NAME[:K=V]",
        shell_complete=completion.formats,
        help="Exporter to run on the capture, with its options. Repeatable.",
    ),
    click.option("--export-chrome-trace", is_flag=True, help="The same as --export chrome."),
    export_options,
)


def exports_from(flags: dict[str, Any]) -> Exports:
    """Takes the values of the options for files out of `flags`."""
    chrome = ["chrome"] if flags.pop("export_chrome_trace") else []
    return Exports((*flags.pop("specs"), *chrome), flags)


def options_from(flags: dict[str, Any]) -> Options:
    """`flags` must hold only the rest of `capture_options`."""
    last = flags.pop("last") or {}
    check_options(options := Options(**flags, **last))
    return options
