from __future__ import annotations

from typing import Any

import click

from profd.cli._args.capture import capture_options, exports_from, options_from
from profd.cli._args.hosts import fleet_from, host_options
from profd.cli._args.options import (
    json_option,
    selector_from,
    selector_options,
)
from profd.cli._render.progress import capture_on_hosts, follow
from profd.cli._render.result import report
from profd.cli._terminal.output import note
from profd.client import Client
from profd.client._outside.checks import SAMPLE_OPTIONS, select_by_pid
from profd.model import Invalid, Options, Selector, check_selector

_HOST_FLAGS = ("hosts", "slurm_job", "k8s_selector")


@click.command("trigger")
@selector_options
@host_options
@click.option(
    "--attach", is_flag=True, help="Inject the agent into a job that was started without it."
)
@click.option(
    "--sample", is_flag=True, help="Sample Python stacks with py-spy, which needs no agent."
)
@capture_options
@click.option(
    "--detach", is_flag=True, help="Print the capture's id and exit, without waiting for it."
)
@json_option
def command(attach: bool, sample: bool, detach: bool, as_json: bool, **flags: Any) -> None:
    """Capture steps of a running job, and show where their time goes.

    The capture is kept in the store. Files are written only if you ask for an export.

    \b
    Example:
      profctl trigger --pid 1234 --pa 5 -o trace.json.gz
      profctl trigger --pid 1234 --last 20
      profctl trigger --pid 1234 --attach
      profctl trigger --hosts 'node[01-04]' --ranks 0,8-9 --pa 5
    """
    exports = exports_from(flags)
    if detach and exports.wanted:
        raise Invalid("--detach does not wait to write files. Run `profctl export ID` afterwards.")
    selector = selector_from(flags)
    if attach or sample:
        _check_attach_or_sample(attach, sample, detach, selector, flags)
    fleet = fleet_from(flags)
    options = options_from(flags)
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
