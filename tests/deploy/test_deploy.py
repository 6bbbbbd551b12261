"""The files in deploy/ that need no cluster."""

import os
import re
import socket
import subprocess
import sys

import pytest

from profd.client._hosts.discovery import _job_ports
from profd.config import load_settings
from tests.support.cluster import needs_root, program
from tests.support.site import ROOT

DEPLOY = ROOT / "deploy"


@pytest.fixture
def unit(tmp_path):
    """A copy of the systemd unit, with the program's path changed to one that exists."""
    text = (DEPLOY / "systemd/profd.service").read_text()
    (copy := tmp_path / "profd.service").write_text(text.replace("/opt/profd", sys.prefix))
    return copy


def test_systemd_accepts_the_unit_and_rates_it_as_hardened(unit):
    analyze = program("systemd-analyze")
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and "profd.service" not in verified.stderr, verified.stderr
    rating = [analyze, "security", "--offline=true", "--threshold=30", unit]
    assert subprocess.run(rating, capture_output=True).returncode == 0


def test_the_example_configuration_writes_only_where_the_unit_allows(unit, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    settings = load_settings(config=str(DEPLOY / "config.toml"))
    given = dict(re.findall(r"^(\w+)=(.*)$", unit.read_text(), re.MULTILINE))
    runtime = {f"/run/{name}" for name in given["RuntimeDirectory"].split()}
    assert {str(settings.directory), str(settings.control_dir)} == runtime
    assert str(settings.store) == f"/var/lib/{given['StateDirectory']}"
    assert settings.agent_group == given["Group"] and settings.metrics.is_loopback


def test_the_wrapper_runs_the_job_even_outside_slurm(site):
    job = ["sh", "-c", 'printf "%s" "$1"; exit 5', "sh", "a  $b"]
    command = [DEPLOY / "slurm/profd-wrap", *job]
    env = {**site.env, "SLURM_JOB_ID": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (5, "a  $b") and "cannot be captured" in done.stderr


@pytest.fixture
def wrapper_port(tmp_path):
    """The port that the wrapper would have its daemon listen on."""
    (profctl := tmp_path / "profctl").write_text('#!/bin/sh\necho "$PROFD_LISTEN"\n')
    profctl.chmod(0o755)

    def port(job, *arguments, prefix=(), **env):
        env |= {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": str(job)}
        command = [*prefix, DEPLOY / "slurm/profd-wrap", "true", *arguments]
        address = subprocess.check_output(command, env=env, text=True).strip()
        return None if address == "off" else int(address.removeprefix("0.0.0.0:"))

    return port


@pytest.mark.parametrize("job", [7, 1234, 987_654])
def test_the_wrapper_listens_where_profctl_dials_and_below_the_recipes(wrapper_port, job):
    assert wrapper_port(job) in _job_ports(job) and _job_ports(job)[-1] < 8000


def test_the_wrapper_leaves_a_port_that_the_job_names_or_that_is_taken(wrapper_port):
    first, second, third, fourth = _job_ports(1234)
    named = {"MASTER_PORT": str(first)}
    with socket.create_server(("127.0.0.1", third)):
        assert wrapper_port(1234, f"--rdzv-endpoint=a:{second}", **named) == fourth
        assert wrapper_port(1234, f"{second},{fourth}", **named) is None
    assert wrapper_port(1234, PROFD_LISTEN="0.0.0.0:9") == 9


@needs_root
@pytest.mark.parametrize("start", [7500, 7501])
def test_the_wrapper_takes_no_port_that_the_kernel_hands_out(wrapper_port, start):
    widen = f'echo {start} 7699 >/proc/sys/net/ipv4/ip_local_port_range && exec "$@"'
    host = ["unshare", "--net", "sh", "-c", widen, "sh"]
    ask = (
        "import socket\nfor _ in range(3000): print(socket.create_server(('', 0)).getsockname()[1])"
    )
    handed = set(map(int, subprocess.check_output([*host, sys.executable, "-c", ask]).split()))
    assert handed & set(_job_ports(1234))
    assert wrapper_port(1234, prefix=host) in set(_job_ports(1234)) - handed
