"""Ctrl-C, at moments that each test chooses exactly."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from profd.model import State
from tests.support.cluster import Cluster, simulate
from tests.support.site import PROFCTL, eventually

START = "import atexit, os, signal, sys\npress = lambda: os.kill(os.getpid(), signal.SIGINT)\n"
AT_IMPORT = "sys.addaudithook(lambda event, a: event == 'import' and a[0] == {!r} and press())\n"
IN_COMMAND = """
from profd.cli._commands import plugins
class Finalized:
    def __del__(self):
        press()
        while True: pass
def in_a_finalizer(**_):
    Finalized()
    for _ in range(10**8): pass
def as_another_error(**_):
    try:
        press()
        while True: pass
    except KeyboardInterrupt:
        raise ImportError from None
plugins.command.callback = {}
"""


def run(site, setup, *arguments, program="from profd.cli import main"):
    command = [sys.executable, "-c", f"{START}{setup}\n{program}\nmain()", *arguments]
    done = subprocess.run(command, env=site.env, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    ("setup", "argument"),
    [
        (AT_IMPORT.format("profd.cli._terminal"), "list"),
        (AT_IMPORT.format("click"), "list"),
        (AT_IMPORT.format("grpc"), "--help"),
        (IN_COMMAND.format("in_a_finalizer"), "plugins"),
        (IN_COMMAND.format("as_another_error"), "plugins"),
        ("atexit.register(lambda: [press(), *range(10**5)])", "--version"),
    ],
    ids=["first import", "click", "help", "finalizer", "another error", "exit"],
)
def test_ctrl_c_ends_profctl_quietly(site, setup, argument):
    assert run(site, setup, argument) == (130, "")


def test_ctrl_c_ends_a_starting_daemon_quietly(site):
    program = "from profd.daemon.main import main"
    assert run(site, AT_IMPORT.format("click"), program=program) == (130, "")


def test_a_job_inherits_an_ignored_ctrl_c(site):
    ignore = "signal.signal(signal.SIGINT, signal.SIG_IGN); os.environ['PROFD_DISABLE'] = '1'"
    assert run(site, ignore, "run", "--", "sh", "-c", "kill -INT $$") == (0, "")


def test_an_interrupted_demo_leaves_no_job_and_has_announced_its_daemon(site):
    demo = site.start([*PROFCTL, "demo"], agent=False, cwd=site.root)
    eventually(lambda: "sample job" in demo.stderr and site.client.info().agents)
    [job] = psutil.Process(demo.pid).children()
    os.killpg(demo.pid, signal.SIGINT)  # as a terminal does
    assert demo.process.wait() == 130
    eventually(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)
    first, _ = demo.stderr.splitlines()
    assert "profctl daemon stop" in first


AFTER = """
from {module} import {kind} as kind
real = kind.{method}
def then_press(self, *arguments):
    answer = real(self, *arguments)
    if kind.__name__ != "Channel" or arguments[0] == "Trigger":
        press()
        __import__("time").sleep(0.3)
    return answer
kind.{method} = then_press
"""


@pytest.mark.parametrize(
    ("module", "kind", "method", "is_remote"),
    [
        ("profd.client._channel", "Channel", "call", False),
        pytest.param("profd.client", "Client", "trigger", False, marks=pytest.mark.long),
        pytest.param("profd.client._channel", "Channel", "call", True, marks=pytest.mark.long),
        pytest.param("profd.client.fleet", "Fleet", "trigger", True, marks=pytest.mark.long),
    ],
)
def test_ctrl_c_just_as_a_trigger_is_accepted_cancels_it(module, kind, method, is_remote):
    with Cluster(tls=False) as cluster:
        host = cluster.host()
        [pid] = simulate(host).pids
        who = ("--hosts", host.address) if is_remote else ("--pid", str(pid))
        setup = AFTER.format(module=module, kind=kind, method=method)
        assert run(host, setup, "trigger", *who, "--until-stopped") == (130, "")
        eventually(lambda: [c.state for c in host.client.captures()] == [State.CANCELLED], 10)
