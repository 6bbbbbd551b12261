from __future__ import annotations

from contextlib import suppress
from typing import Any

import click

from profd.agent._shared.protocol import RECORDERS
from profd.cli._args import completion
from profd.cli._args.exports import Exports, export_options
from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import (
    COUNT,
    DURATION,
    NAMES,
    SIZE,
    json_option,
    parsed,
    selector_from,
    selector_options,
)
from profd.cli._render.progress import capture_on_hosts, follow
from profd.cli._render.result import report
from profd.cli._terminal.output import note
from profd.client import Client
from profd.client._outside.checks import SAMPLE_OPTIONS, select_by_pid
from profd.config import parse_duration
from profd.model import Invalid, Options, Selector, check_options, check_selector

_HOST_FLAGS = ("hosts", "slurm_job", "k8s_selector")


def _parse_last(text: str) -> dict[str, float]:
    """A bare number counts steps."""
    with suppress(ValueError):
        return {"last_steps": int(text)}
    if text.strip()[-1:].isalpha():
        with suppress(Invalid):
            return {"last_s": parse_duration(text)}
    raise Invalid(f"{text!r} is neither a number of steps nor a time. Write it like 20 or 5s.")


@click.command("trigger")
@selector_options
@host_options
@click.option(
    "--attach", is_flag=True, help="Inject the agent into a job that was started without it."
)
@click.option(
    "--sample", is_flag=True, help="Sample Python stacks with py-spy, which needs no agent."
)
@click.option("--active-iters", "--pa", "active_iters", help="Record this many steps.", **COUNT)
@click.option("--duration", "duration_s", help="Record whole steps for this long [2s].", **DURATION)
@click.option("--until-stopped", is_flag=True, help="Record until Ctrl-C or `profctl stop`.")
@click.option(
    "--last",
    type=parsed(_parse_last),
    metavar="N|TIME",
    help="Take steps that are already past from the flight recorder: 20 steps, or those of 5s.",
)
@click.option(
    "--recorder",
    type=click.Choice(RECORDERS),
    default="auto",
    help="What records the window [auto: the ring, or Kineto for CUDA, --shapes and --memory].",
)
@click.option("--wait", default=0, help="Let this many steps pass first.", **COUNT)
@click.option(
    "--warmup", help="Steps to run with the profiler on before recording starts.", **COUNT
)
@click.option("--repeat", help="Number of cycles of waiting, warm-up and recording.", **COUNT)
@click.option("--start-step", help="Number of the first step to record.", **COUNT)
@click.option(
    "--timeout",
    "timeout_s",
    help="End the capture after this long, even if it is incomplete.",
    **DURATION,
)
@click.option(
    "--scopes", help="Kinds of scope to record: any of user, function, backward.", **NAMES
)
@click.option(
    "--scope-filter",
    "scope_filters",
    multiple=True,
    metavar="GLOB",
    help="Record only the named scopes that match. Repeatable.",
)
@click.option(
    "--activities", help="Devices to record: cpu, or cpu,cuda [those that the job uses].", **NAMES
)
@click.option("--shapes", is_flag=True, help="Record the shapes of operators' inputs.")
@click.option("--stacks", is_flag=True, help="Record every Python call.")
@click.option("--memory", is_flag=True, help="Record tensor allocations.")
@click.option(
    "--flops", is_flag=True, help="Count operators' floating-point operations. Implies --shapes."
)
@click.option("--modules", is_flag=True, help="Record a span for each nn.Module call.")
@click.option(
    "--workers", is_flag=True, help="Record DataLoader workers' spans, besides their stacks."
)
@click.option(
    "--max-memory",
    "max_memory_bytes",
    help="Memory limit for the capture, in each process.",
    **SIZE,
)
@click.option(
    "--inline-finish",
    is_flag=True,
    help="Stop the profiler on the training thread, which pauses the job.",
)
@click.option(
    "--export",
    "specs",
    multiple=True,
    metavar="NAME[:K=V]",
    shell_complete=completion.formats,
    help="Exporter to run on the capture, with its options. Repeatable.",
)
@click.option("--export-chrome-trace", is_flag=True, help="The same as --export chrome.")
@export_options
@click.option(
    "--detach", is_flag=True, help="Print the capture's id and exit, without waiting for it."
)
@json_option
def command(
    specs: tuple[str, ...],
    export_chrome_trace: bool,
    attach: bool,
    sample: bool,
    detach: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Capture steps of a running job, and show where their time goes.

    The capture is kept in the store. Files are written only if you ask for an export.

    \b
    Example:
      profctl trigger --pid 1234 --pa 5 -o trace.json.gz
      profctl trigger --pid 1234 --last 20
      profctl trigger --pid 1234 --attach
      profctl trigger --hosts 'node[01-04]' --ranks 0,8-9 --pa 5
    """
    exports = Exports((*specs, *["chrome"] * export_chrome_trace), flags)
    if detach and exports.wanted:
        raise Invalid("--detach does not wait to write files. Run `profctl export ID` afterwards.")
    selector = selector_from(flags)
    if attach or sample:
        _check_attach_or_sample(attach, sample, detach, selector, flags)
    fleet = fleet_from(flags)
    last = flags.pop("last") or {}
    check_options(options := Options(**flags, **last))
    if fleet is not None:
        if detach:
            raise Invalid("profctl itself collects from other hosts, so it cannot --detach.")
        with fleet:
            capture = capture_on_hosts(fleet, selector, options)
        with Client() as client:
            raise SystemExit(report(client, capture, as_json, exports))
    check_selector(selector)
    with Client() as client:
        if sample:
            from profd.client import sample as sample_job

            capture = sample_job(client, selector, options, on_message=note)
            raise SystemExit(report(client, capture, as_json, exports))
        if attach:
            from profd.client import attach as attach_agents

            attach_agents(client, selector, options, on_message=note)
        try:
            capture = client.trigger(selector, options)
            if detach and not as_json:
                click.echo(capture.id)
                note(f"`profctl show {capture.id} --wait` follows it, and `profctl stop` ends it.")
                return
            capture = capture if detach else follow(client, capture)
        except KeyboardInterrupt:  # too early for `follow`, which would have ended the window
            client._withdraw()
            raise
        raise SystemExit(report(client, capture, as_json, exports))


def _check_attach_or_sample(
    attach: bool, sample: bool, detach: bool, selector: Selector, flags: dict[str, Any]
) -> None:
    if attach and sample:
        raise Invalid("--attach loads the agent, and --sample does without it. Give one of them.")
    has_hosts = any(flags[name] is not None for name in _HOST_FLAGS)
    select_by_pid(selector, "--attach" if attach else "--sample", has_hosts)
    if sample and detach:
        raise Invalid("profctl itself takes the samples, so it cannot --detach.")
    context = click.get_current_context()
    for option in command.params if sample else ():
        name = option.name or ""
        given = context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        if given and name in (*Options.__struct_fields__, "last") and name not in SAMPLE_OPTIONS:
            raise Invalid(
                f"{option.opts[0]} does not go with --sample, which sees only Python stacks, of "
                "every child, for a --duration. Leave it out, or use --attach."
            )
