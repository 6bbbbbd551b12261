"""`Client`, with the local daemon and with one at an address."""

import os
import signal
import sys

import pytest

import profd.client
from profd.client import Client, Rule, attach, sample
from profd.config import daemon_is_up
from profd.model import (
    Denied,
    Invalid,
    Unreachable,
)
from profd.v1 import daemon_pb2 as pb
from tests.support.cluster import SLOW_LOOP, free_port, settings_of
from tests.support.site import eventually


@pytest.fixture(scope="module")
def host(shared_cluster):
    return shared_cluster.host()


def test_every_public_name_can_be_imported_and_no_other():
    assert [getattr(profd.client, name).__name__ for name in profd.client.__all__] == (
        profd.client.__all__
    )
    assert not hasattr(profd.client, "nonesuch")


def test_a_client_with_an_address_calls_that_daemon_and_starts_none(shared_cluster, host):
    job = host.start([sys.executable, "-c", SLOW_LOOP])
    settings = settings_of(shared_cluster.home)
    with Client(settings, address=host.address) as client:
        assert client.info().pid == host.daemon.pid
        eventually(lambda: [process for process in client.processes() if process.step > 9])
        assert client.steps(job.pid, first_step=7)[0].steps[0].step == 7
        for bad in (-1, 2**64):
            with pytest.raises(Invalid, match="first_step"):
                client.steps(job.pid, first_step=bad)
        assert [client.add_rule(Rule(hang_s=60))] == host.client.rules()
        with pytest.raises(Denied):
            client.shutdown(wait=True)
    assert not daemon_is_up(settings)
    job.kill()


def test_an_address_needs_the_clusters_certificates(shared_cluster, host):
    stranger = shared_cluster.site()
    stranger.env["PROFD_TLS_DIR"] = str(stranger.root / "tls")
    stranger.profctl("certs")
    with Client(settings_of(stranger), address=host.address) as client, pytest.raises(Denied):
        client.info()


def test_a_bad_address_gives_a_clear_error(shared_cluster):
    settings = settings_of(shared_cluster.home)
    for text in ("", "a b", "127.0.0.1:70000"):
        with pytest.raises(Invalid, match="not an address"):
            Client(settings, address=text)
    closed = Client(settings, address=f"127.0.0.1:{free_port()}")
    with closed, pytest.raises(Unreachable, match="No daemon listens"):
        closed.info()


@pytest.mark.parametrize("function", [attach, sample])
def test_a_remote_pid_is_never_taken_for_a_local_one(shared_cluster, host, function):
    local = shared_cluster.home.start(["cat"], agent=False)
    client = Client(settings_of(shared_cluster.home), address=host.address)
    with client, pytest.raises(Invalid, match="own host"):
        function(client, local.pid)


def test_a_job_started_with_the_clients_environment_connects_to_its_daemon(site):
    environment = site.client.job_environment({**site.env, "PROFD_DIR": "/elsewhere"})
    job = site.start([sys.executable, "-c", "input()"], agent=False, env=environment)
    assert [process.pid for process in eventually(site.client.processes)] == [job.pid]


def test_shutdown_can_wait_until_the_daemon_has_exited(site):
    site.client.shutdown(wait=True)
    assert not daemon_is_up(site.settings)


def test_a_stopped_daemon_is_not_said_to_have_gone(site):
    pid = site.client.info().pid
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(Unreachable, match=f"kill -CONT {pid}"):
            site.client._channel.call("GetInfo", pb.GetInfoRequest(), timeout=1)
    finally:
        os.kill(pid, signal.SIGCONT)
