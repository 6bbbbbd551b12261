from __future__ import annotations

import os
import signal
from collections.abc import Sequence

import click

from profd.agent._process import identity
from profd.cli._args.options import command_argument
from profd.cli._render.settings import warn_of_mistakes
from profd.cli._terminal.output import note
from profd.client._environment import cannot_run, with_agent
from profd.config import ensure_daemon, load_settings
from profd.model import ProfdError


@click.command("run", context_settings={"allow_interspersed_args": False})
@command_argument
def command(argv: Sequence[str]) -> None:
    """Run a job with the agent in every Python process under it.

    The job replaces this process, and keeps its pid. profd need not be installed in its Python.

    \b
    Example:
      profctl run -- python train.py
      profctl run -- torchrun --nproc-per-node 8 train.py
    """
    environment = with_agent(os.environ)
    try:
        if not identity.disabled(os.environ):
            settings = load_settings()
            environment["PROFD_DIR"] = str(settings.directory)
            ensure_daemon(settings, wait=False)
            warn_of_mistakes(settings)
    except (ProfdError, OSError) as error:
        note(f"Warning: the job will run, but cannot be captured yet. {error}")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), environment)
    except (OSError, ValueError) as error:
        problem, status = cannot_run(argv[0], error)
        note(f"Error: {problem}")
        raise SystemExit(status) from None
