import pytest

from profd.client._hosts.clock import Offset
from profd.client._hosts.discovery import Host
from profd.client._hosts.node import Node
from profd.config import parse_address
from profd.model import Capture, NoAgent, Target
from tests.support.cluster import Cluster


def test_a_daemons_advice_about_a_pid_names_its_host():
    advice = "`profctl stacks --pid 7`{} shows where. `profctl list` shows more."
    node = Node(Host("node2", ()), settings=None)
    node._offset = Offset.of_exchange(0, 0, 0)
    node.capture = Capture(id="", targets=(Target(pid=7, reason=advice.format("")),))
    assert node.targets()[0].reason == advice.format(" on node2")
    node.error = NoAgent(advice.format(""))
    assert node.targets()[0].reason == advice.format(" on node2")


@pytest.mark.long
def test_another_slurm_jobs_daemon_on_a_shared_port_is_passed_over():
    with Cluster(tls=False) as cluster:
        root = cluster.home.root
        hosts = [cluster.host(f"--dir={root}/profd-0-job{job}", wait=False) for job in (65, 1)]
        addresses = tuple(parse_address(cluster.started(host).address, 0) for host in hosts)
        node = Node(Host("node", addresses, ("1",)), cluster.home.settings)
        node.connect()
        assert node.client.info().pid == hosts[1].daemon.pid
        node.close()
