"""Runs one seeded fault, and asks profd and torch's analyser who caused it."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from profd.client import diagnose_dumps
from profd.model import ProfdError
from tests.simulator.site import PROMPT_WATCHDOG, SimulatedSite


class Result(NamedTuple):
    fault: dict
    answer: dict
    """The JSON of `profctl stacks`, or of `profctl postmortem` if no rank is left."""
    seconds: float
    dumps: Path

    @property
    def is_right(self):
        return self.answer["culprits"] == [self.fault["rank"]]


def start_server(site):
    """Its jobs use NCCL if the site is simulated."""
    site.client.info()
    command, env = [sys.executable, Path(__file__).with_name("job.py")], {}
    if isinstance(site, SimulatedSite):
        command, env = [*command, "--nccl"], site.job_env | PROMPT_WATCHDOG
    server = site.start(command, env=env)
    server.expect("ready")
    return server


def run(site, server, seed, with_dumps=True):
    fault, name = server.ask(f"start {seed}"), f"fault-{seed}"
    living = [process for process in site.client.processes() if process.job == name]
    began = time.monotonic()
    # The status says whether a rank is missing, and the last one may exit meanwhile.
    printed = living and site.profctl("stacks", "--job", name, "--json", status=None).stdout
    answer = json.loads(printed) if printed else site.json("postmortem", "--job", name)
    seconds, dumps = time.monotonic() - began, Path(tempfile.mkdtemp(dir=site.root))
    if with_dumps:
        server.ask(f"dump {dumps}")
    server.ask("stop")
    return Result(fault, answer, seconds, dumps)


def from_dumps(folder):
    try:
        return list(diagnose_dumps(folder).culprits)
    except ProfdError:
        return []
