from __future__ import annotations

import click

from profd.cli._examination import examine
from profd.cli._options import json_option, pid_option
from profd.cli._output import COMPLETE, FAILURE, print_json, safe, styled

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command("doctor")
@pid_option
@json_option
def command(pids: tuple[int, ...], as_json: bool) -> None:
    """Explain what stands between you and a capture. Exits with 1 if something does.

    \b
    Example:
      profctl doctor --pid 1234
    """
    findings = list(examine(pids))
    if as_json:
        print_json({"checks": findings})
    for finding in () if as_json else findings:
        status = styled(f"{finding.status:<7}", fg=_COLOURS[finding.status])
        click.echo(f"{status}  {finding.check:<9}  {safe(finding.detail)}")
    raise SystemExit(FAILURE if any(f.status == "problem" for f in findings) else COMPLETE)
