"""Starting a daemon in the background, and finding one that is stopped."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from profd.config import daemon_is_up, ensure_daemon, make_directory, stopped_daemon
from profd.model import Unreachable
from tests.support.site import eventually


@pytest.fixture
def held_lock(site):
    """The socket directory's lock, held as by a daemon that is still stopping."""
    make_directory(site.settings)
    with site.settings.lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock


def test_a_client_tries_again_while_another_daemon_holds_the_lock(site, held_lock):
    settings = site.settings
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(ensure_daemon, settings)
        eventually(lambda: settings.log.exists() and "already running" in settings.log.read_text())
        held_lock.close()
        starting.result()
    assert daemon_is_up(settings)


def test_a_port_that_is_taken_is_reported_and_not_mistaken_for_the_lock(site, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("PROFD_METRICS", str(taken.getsockname()[1]))
        with pytest.raises(Unreachable, match=r"did not start\. Cannot serve .* --metrics\.$"):
            ensure_daemon(site.settings)


def test_a_stopped_daemon_is_found_by_its_socket(site):
    assert stopped_daemon(site.settings) is None
    pid = site.client.info().pid
    assert stopped_daemon(site.settings) is None
    os.kill(pid, signal.SIGSTOP)
    try:
        assert eventually(lambda: stopped_daemon(site.settings)) == pid
    finally:
        os.kill(pid, signal.SIGCONT)


def test_importing_the_settings_does_not_load_psutil():
    code = "import sys, profd.config; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "profd.config._launch" in loaded and "psutil" not in loaded
