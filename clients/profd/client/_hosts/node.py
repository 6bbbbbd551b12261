"""One host of a fleet: its client, its clock offset, and its part of a capture."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path

from msgspec.structs import replace

from profd.agent._shared import reasons
from profd.client._client import Client
from profd.client._hosts.clock import Offset
from profd.client._hosts.discovery import Host
from profd.client._transfer import download
from profd.config import Settings
from profd.model import (
    Artifact,
    Capture,
    Death,
    Denied,
    NotFound,
    Options,
    Postmortem,
    Process,
    ProfdError,
    Selector,
    State,
    Target,
    wire,
)
from profd.v1 import daemon_pb2 as pb

_CONNECT_TIMEOUT_S = 5.0
_FINISHING_S = 1300.0
"""The longest that a daemon allows for finishing and checking, after the window's timeout."""
_CLOCK_EXCHANGES = 8
_CLOCK_BUDGET_S = 0.5
_COMMAND_WITH_PID = re.compile(r"`profctl [^`]*--pid \d[^`]*`")


class _NodeClient(Client):
    """A client with shorter deadlines, and the few calls that only a fleet makes."""

    _timeout_s = 10.0

    def instance(self) -> str:
        """An id of the running daemon, which is the same at all of its addresses."""
        answer = self._channel.call("GetClock", pb.GetClockRequest(), _CONNECT_TIMEOUT_S)
        return str(answer.instance)

    def clock_offset(self) -> Offset:
        offsets: list[Offset] = []
        deadline = time.monotonic() + _CLOCK_BUDGET_S
        while len(offsets) < _CLOCK_EXCHANGES and (len(offsets) < 2 or time.monotonic() < deadline):
            sent_ns = time.time_ns()
            answer = self._call("GetClock", pb.GetClockRequest())
            offsets.append(Offset.of_exchange(sent_ns, answer.unix_ns, time.time_ns()))
        return reduce(Offset.narrowed, offsets)

    def trigger_targets(self, targets: Sequence[Target], options: Options) -> Capture:
        """Arm targets whose start steps the fleet has already planned."""
        request = pb.TriggerRequest(options=wire.fields(options), share=wire.fields(targets))
        return self._trigger(request)

    def watch_with_deadline(self, capture: Capture) -> Iterator[Capture]:
        return self._watch(capture.id, (capture.options.timeout_s or 0) + _FINISHING_S)

    def download_artifact(
        self, capture_id: str, artifact: Artifact, path: Path, on_bytes: Callable[[int], None]
    ) -> None:
        download(self._channel, capture_id, artifact, path, on_bytes)


class Node:
    """The fleet's state for one host. The methods block, so the fleet calls them from threads."""

    client: _NodeClient
    _offset: Offset

    def __init__(self, host: Host, settings: Settings) -> None:
        self.name = host.name
        self.error: ProfdError | None = None
        """Why this host has dropped out."""
        self.instance = ""
        """The id of the host's daemon. Empty until it is connected."""
        self.capture = Capture(id="")
        """This host's part of the fleet's capture, as its daemon last reported it."""
        self._host = host
        self._is_stopped = False
        self._settings = settings

    def connect(self) -> None:
        errors, deadline = [], time.monotonic() + _CONNECT_TIMEOUT_S
        for address in self._host.addresses:
            if time.monotonic() > deadline and address != self._host.addresses[-1]:
                continue  # a host that is down must not cost a timeout for each port
            client = None
            try:
                client = _NodeClient(self._settings, address=str(address))
                instance = client.instance()
                if self._host.slurm_jobs and not self._host.accepts(client.info().directory):
                    raise NotFound(f"The daemon on {address} is another Slurm job's.")
                self.client, self.instance = client, instance
            except ProfdError as error:
                errors.append(error)
                if client is not None:
                    client.close()
            else:
                self._offset = client.clock_offset()
                return
        # A daemon's refusal is more informative than a port where nothing listens.
        raise next((error for error in errors if isinstance(error, Denied)), errors[-1])

    def close(self) -> None:
        if self.instance:
            self.client.close()

    def processes(self, selector: Selector | None) -> list[Process]:
        """The host's processes, with their times converted to the local clock."""
        shift, error = self._offset.ns / 1e9, self._offset.error_ns / 1e9
        return [
            replace(
                process,
                host=self.name,
                started=process.started and process.started + shift,
                asked=process.asked + shift - error,
                answered=process.answered + shift + error,
            )
            for process in self.client.processes(selector)
        ]

    def postmortems(self, selector: Selector | None, limit: int, prefix: str) -> list[Postmortem]:
        """Its own deaths get its name and the local clock. A shared store has others' too."""
        hostname, shift = self.client.info().host, self._offset.ns / 1e9

        def converted(death: Death) -> Death:
            times = {name: getattr(death, name) + shift for name in ("started", "time", "ended")}
            return replace(death, host=self.name, **times) if death.host == hostname else death

        found = self.client.postmortems(selector, limit=limit, id_prefix=prefix)
        return [replace(each, processes=tuple(map(converted, each.processes))) for each in found]

    def trigger(self, options: Options) -> None:
        """Arm the targets that the fleet has put in `self.capture`."""
        self.capture = self.client.trigger_targets(self.capture.targets, options)

    def follow(self, on_change: Callable[[], None]) -> None:
        """Keep `self.capture` up to date until it has ended."""
        for capture in self.client.watch_with_deadline(self.capture):
            self.capture = capture
            on_change()
        if not self.capture.state.final:
            raise ProfdError("Its daemon left the capture unfinished.")
        self._offset = self._offset.narrowed(self.client.clock_offset())

    def stop(self) -> None:
        self._is_stopped = True
        with suppress(ProfdError):  # it has ended already, or `follow` will report the failure
            self.client.stop(self.capture.id)

    def cancel(self) -> None:
        """Unless its window has been ended. The trigger's answer need not have come."""
        if not self._is_stopped:
            self.client._withdraw()

    def download(self, folder: Path, prefix: str, on_bytes: Callable[[int], None]) -> None:
        """Download the artifacts. Pids repeat between hosts, so the files' names get a prefix."""

        def download_one(artifact: Artifact) -> Artifact:
            name = f"{prefix}-{Path(artifact.file).name}"
            self.client.download_artifact(self.capture.id, artifact, folder / name, on_bytes)
            return replace(artifact, file=name)

        targets = [
            replace(target, artifacts=tuple(map(download_one, target.artifacts)))
            for target in self.capture.targets
        ]
        self.capture = replace(self.capture, targets=tuple(targets))

    def remove_capture(self) -> None:
        with suppress(ProfdError):  # the store's size limit will remove it eventually
            self.client.remove(self.capture.id)

    def targets(self) -> list[Target]:
        """This host's targets for the merged capture. They have all failed if the host has."""
        if self.error is None:
            clock = {"clock_offset_ns": self._offset.ns, "clock_error_ns": self._offset.error_ns}
            return [
                replace(target, host=self.name, reason=self._name_host(target.reason), **clock)
                for target in self.capture.targets
            ]
        reason = self._name_host(str(self.error))
        if self.capture.id:
            reason += f" What it recorded stays there, as capture {self.capture.id}."
        return [
            Target(
                pid=target.pid,
                rank=target.rank,
                command=target.command,
                host=self.name,
                state=State.FAILED,
                reason=reason,
                reason_code=reasons.HOST_FAILED,
            )
            for target in self.capture.targets or [Target()]
        ]

    def _name_host(self, text: str) -> str:
        """Says where to run the commands that a daemon suggests, since their pids are its own."""
        return _COMMAND_WITH_PID.sub(lambda command: f"{command[0]} on {self.name}", text)
