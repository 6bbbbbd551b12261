from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
import msgspec

from profd.config import Settings, ensure_daemon, load_settings
from profd.model import (
    MANIFEST,
    Capture,
    DaemonInfo,
    Event,
    Manifest,
    Options,
    Process,
    ProcessScopes,
    ProfdError,
    ScopeSwitch,
    Selector,
    Unreachable,
    check_options,
    check_selector,
    wire,
)
from profd.model.summary import Summary
from profd.v1 import daemon_pb2 as pb
from profd.v1.daemon_pb2_grpc import DaemonServiceStub

_TIMEOUT_S = 30.0
_MAX_MESSAGE_BYTES = 256 << 20
_ERRORS = {code: kind for kind, code in wire.STATUS_CODES.items()}


class Client:
    """Talks to this user's daemon, and with `start` starts one if none is running.

    Wherever a method takes a capture's id, a unique prefix or "last" will do.
    """

    def __init__(self, settings: Settings | None = None, *, start: bool = True) -> None:
        self.settings = settings or load_settings()
        ensure_daemon(self.settings, start=start)
        self._channel = grpc.insecure_channel(
            self.settings.control_address,
            options=[
                ("grpc.enable_http_proxy", 0),
                ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
                # The shared pool would remember, with a back-off, that a former daemon is gone.
                ("grpc.use_local_subchannel_pool", 1),
            ],
        )
        self._stub: Any = DaemonServiceStub(self._channel)  # type: ignore[no-untyped-call]

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def info(self) -> DaemonInfo:
        return wire.value(self._call("GetInfo", pb.GetInfoRequest()).info, DaemonInfo)

    def shutdown(self) -> None:
        self._call("Shutdown", pb.ShutdownRequest())

    def processes(self, who: int | Selector | None = None) -> list[Process]:
        """Every process that has an agent, or those that a `trigger` of `who` would capture."""
        request = pb.ListProcessesRequest(selector=None if who is None else _selector(who))
        answer = self._call("ListProcesses", request)
        return [wire.value(process, Process) for process in answer.processes]

    def scopes(
        self, who: int | Selector, changes: Sequence[ScopeSwitch] = ()
    ) -> list[ProcessScopes]:
        """Apply the changes to the live job, and list the scopes that it has used."""
        request = pb.SwitchScopesRequest(selector=_selector(who), changes=wire.fields(changes))
        return [wire.value(p, ProcessScopes) for p in self._call("SwitchScopes", request).processes]

    def trigger(self, who: int | Selector, options: Options | None = None) -> Capture:
        """Arm a capture of a pid or a selection, and return without waiting for it."""
        check_options(options := options or Options())
        request = pb.TriggerRequest(selector=_selector(who), options=wire.fields(options))
        return wire.value(self._call("Trigger", request).capture, Capture)

    def watch(self, capture_id: str) -> Iterator[Capture]:
        """The capture now, and after each change until its state is final."""
        request = pb.WatchCaptureRequest(id=wire.fields(capture_id))
        for answer in self._stream(self._stub.WatchCapture(request)):
            yield wire.value(answer.capture, Capture)

    def wait(self, capture_id: str) -> Capture:
        *_, last = self.watch(capture_id)
        return last

    def stop(self, capture_id: str) -> Capture:
        """End the window, and keep what it holds."""
        return self._end(capture_id, discard=False)

    def cancel(self, capture_id: str) -> Capture:
        return self._end(capture_id, discard=True)

    def capture(self, capture_id: str) -> Capture:
        request = pb.GetCaptureRequest(id=wire.fields(capture_id))
        return wire.value(self._call("GetCapture", request).capture, Capture)

    def captures(self) -> list[Capture]:
        """Oldest first."""
        call = self._stub.ListCaptures(pb.ListCapturesRequest(), timeout=_TIMEOUT_S)
        return [wire.value(answer.capture, Capture) for answer in self._stream(call)]

    def remove(self, capture_id: str) -> str:
        """Returns the full id."""
        request = pb.RemoveCaptureRequest(id=wire.fields(capture_id))
        return str(self._call("RemoveCapture", request).id)

    def summary(self, capture_id: str) -> Summary:
        answer = self._call("GetSummary", pb.GetSummaryRequest(id=wire.fields(capture_id)))
        try:
            return msgspec.json.decode(answer.json, type=Summary)
        except msgspec.DecodeError as error:
            raise ProfdError(f"The summary of {capture_id} cannot be read: {error}.") from None

    def download(self, capture_id: str, folder: str | os.PathLike[str]) -> Capture:
        """Copy a capture into a folder, which `profd.trace.load` can then read."""
        capture, folder = self.capture(capture_id), Path(folder)
        if not capture.state.has_result:
            raise ProfdError(
                f"Capture {capture.id} is {capture.state.value}, and has no trace. "
                f"`profctl show {capture.id}` says more."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for artifact in capture.artifacts:
            digest = hashlib.sha256()
            request = pb.ReadArtifactRequest(id=capture.id, file=artifact.file)
            with (folder / Path(artifact.file).name).open("wb") as file:
                for chunk in self._stream(self._stub.ReadArtifact(request)):
                    digest.update(chunk.data)
                    file.write(chunk.data)
            if digest.hexdigest() != artifact.sha256:
                raise ProfdError(
                    f"{artifact.file} of capture {capture.id} is damaged in the store."
                )
        (folder / MANIFEST).write_bytes(msgspec.json.encode(Manifest(capture=capture)))
        return capture

    def events(self) -> Iterator[Event]:
        """Every event from the moment that this returns, until the daemon stops."""
        call = self._stub.WatchEvents(pb.WatchEventsRequest())
        call.initial_metadata()
        return (wire.value(answer.event, Event) for answer in self._stream(call))

    def _end(self, capture_id: str, discard: bool) -> Capture:
        request = pb.StopCaptureRequest(id=wire.fields(capture_id), discard=discard)
        return wire.value(self._call("StopCapture", request).capture, Capture)

    def _call(self, method: str, request: object) -> Any:
        with self._errors():
            return getattr(self._stub, method)(request, timeout=_TIMEOUT_S)

    def _stream(self, call: Any) -> Iterator[Any]:
        try:
            with self._errors():
                yield from call
        finally:
            call.cancel()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or ""
            if code in ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED"):
                what = "is not answering" if code == "DEADLINE_EXCEEDED" else "has gone away"
                raise Unreachable(f"The daemon {what}. Its log is {self.settings.log}.") from None
            if code == "UNIMPLEMENTED":
                details = "The running daemon is too old for this. Run `profctl daemon stop`."
            raise _ERRORS.get(code, ProfdError)(details) from None


def _selector(who: int | Selector) -> Any:
    selector = who if isinstance(who, Selector) else Selector(pids=(who,))
    check_selector(selector)
    return wire.fields(selector)
