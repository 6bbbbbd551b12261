"""The order in which the link thread ticks and reads."""

import socket
import time

from profd.agent._link.link import Link
from profd.agent._shared.address import AGENT_SOCKET


class SlowHandler:
    """A handler that the job keeps waiting in every tick."""

    def __init__(self, directory):
        self.directories = lambda: [str(directory)]
        self.on_connect = lambda: None
        self.calls = []

    def tick(self):
        self.calls.append("tick")
        time.sleep(0.06)
        return 0.01

    def on_message(self, message):
        self.calls.append("read")


def test_a_gil_delay_is_sampled_before_a_message_is_read_and_never_starves_it(site):
    link = Link(handler := SlowHandler(site.root))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(site.root / AGENT_SOCKET))
        listener.listen()
        link._run_once(), link._run_once()
        with listener.accept()[0] as daemon:
            daemon.send(b"{}\n")
            link._run_once(), link._run_once()
    link.close()
    assert handler.calls == ["tick"] * 4 + ["read"]
