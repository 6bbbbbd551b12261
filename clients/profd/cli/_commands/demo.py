from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import click

from profd.cli._args import completion
from profd.cli._args.options import json_option
from profd.cli._commands import trigger
from profd.cli._terminal.output import note
from profd.client import Client
from profd.config import daemon_is_up, load_settings
from profd.model import ProfdError

_JOB = Path(__file__).parent.parent / "_demo_job.py"
_BOTH_FILES = ("-o", "profd-demo", "--export", "chrome:gzip", "--export", "html")


@click.command("demo")
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    shell_complete=completion.files,
    help="The only file to write [profd-demo.json.gz and profd-demo.html].",
)
@json_option
def command(output: str | None, as_json: bool) -> None:
    """Start a slow sample job, find its mistakes, and write its trace and report.

    \b
    Example:
      profctl demo
    """
    if find_spec("torch") is None:
        raise ProfdError("The demo's job needs torch. Install it with `pip install torch`.")
    if not daemon_is_up(settings := load_settings()):
        note("Starting the daemon, which keeps running until `profctl daemon stop`.")
    with Client(settings) as client:
        environment = client.job_environment()
    note("Starting a sample job with three mistakes, as `profctl run -- python train.py` would.")
    arguments = ["--pa", "5", *(_BOTH_FILES if output is None else ["-o", output])]
    # In profd's own folder, the job's code would count as a library's, and would not be blamed.
    with tempfile.TemporaryDirectory(prefix="profd-demo-") as folder:
        shutil.copy(_JOB, script := Path(folder, "train.py"))
        _capture(script, environment, [*arguments, *["--json"] * as_json])


def _capture(script: Path, environment: dict[str, str], arguments: list[str]) -> None:
    # The job ends when its stdin does, so it cannot outlive this command. It has a session of its
    # own, so that Ctrl-C reaches only profctl.
    with subprocess.Popen(
        [sys.executable, script],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as job:
        try:
            if not (job.stdout and job.stdout.readline()):
                raise ProfdError("The sample job did not start; its error is above.")
            arguments = ["--pid", str(job.pid), *arguments]
            note(f"profctl trigger {' '.join(arguments)}")
            with trigger.command.make_context("trigger", arguments) as context:
                trigger.command.invoke(context)
        except KeyboardInterrupt:
            job.kill()  # it may be importing torch, and not yet looking at its stdin
            raise
