"""A temporary folder with a daemon of its own, so that frozen and killed jobs alarm nobody."""

from __future__ import annotations

import os
import select
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from profd.client._client import Client
from profd.client._compare.family import Family
from profd.client._environment import with_agent
from profd.config import daemon_is_up, load_settings
from profd.model import Unreachable

_POLL_S = 0.02


class Workshop:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._flags = {"dir": str(folder), "control_dir": str(folder), "store": f"{folder}/store"}
        self.settings = load_settings(os.devnull, **self._flags)

    def environment(self) -> dict[str, str]:
        """For one launch. Two torchruns would otherwise want the same port."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = {"PET_MASTER_PORT": str(probe.getsockname()[1])}
        return {**port, **with_agent(os.environ), "PROFD_DIR": str(self.folder)}

    def start_daemon(self) -> Family:
        """It is given none of the user's settings, such as a port, nor their folder's modules."""
        argv = [sys.executable, "-m", "profd.daemon.main", f"--config={os.devnull}"]
        argv += [f"--{name.replace('_', '-')}={value}" for name, value in self._flags.items()]
        kept = {name: value for name, value in os.environ.items() if not name.startswith("PROFD_")}
        environment = {**kept, "PROFD_DISABLE": "1", "PROFD_HISTORY": "off"}
        return Family(argv, environment, self.folder / "daemon.out", [self.folder], cwd="/")


@contextmanager
def workshop() -> Iterator[tuple[Workshop, Client]]:
    shop = Workshop(Path(tempfile.mkdtemp(prefix="profd-compare-")))
    with closing(shop.start_daemon()) as daemon:
        while not daemon_is_up(shop.settings):
            if select.select([daemon.status_pipe], [], [], _POLL_S)[0]:
                raise Unreachable(
                    f"The comparison's daemon did not start. {daemon.end_of_output()}"
                )
        with Client(shop.settings, start=False) as client:
            yield shop, client
