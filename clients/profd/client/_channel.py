"""A gRPC connection to one daemon, local or remote. Turns gRPC's errors into profd's."""

from __future__ import annotations

import socket
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import grpc

from profd.config import DAEMON_NAME, Address, Settings, read_identity, stopped_daemon
from profd.model import Denied, ProfdError, Unreachable, wire
from profd.v1.daemon_pb2_grpc import DaemonServiceStub

TIMEOUT_S = 30.0
TOO_OLD = (
    "The running daemon is too old for this. Run `profctl daemon stop` on its host, and the next "
    "command starts this version."
)
_ERRORS = {code: kind for kind, code in wire.STATUS_CODES.items()}
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 256 << 20),
    # gRPC's shared pool would remember that an earlier daemon has gone, and delay reconnecting.
    ("grpc.use_local_subchannel_pool", 1),
)
# A host that is cut off sends no reset. Only unanswered pings distinguish it from a long capture.
_TCP_OPTIONS = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Channel:
    def __init__(self, settings: Settings, address: Address | None) -> None:
        self._settings = settings
        self._address = address
        self._has_answered = False
        if address is None:
            self._channel = grpc.insecure_channel(settings.control_address, _OPTIONS)
        else:
            self._channel = _open_tcp(address, settings)
        self.stub: Any = DaemonServiceStub(self._channel)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, request: object, timeout: float | None = TIMEOUT_S) -> Any:
        with self._translate_errors():
            answer = getattr(self.stub, method)(request, timeout=timeout)
        self._has_answered = True
        return answer

    def stream(self, call: Any) -> Generator[Any, None, None]:
        try:
            with self._translate_errors():
                yield from call
        finally:
            call.cancel()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or ""
            if code in ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED"):
                raise self._connection_error(code == "DEADLINE_EXCEEDED", details.lower()) from None
            if code == "UNIMPLEMENTED" and self._address is not None:
                details = f"{self._address} is no profd, or too old a one. Check the port."
            elif code == "UNIMPLEMENTED":
                details = TOO_OLD
            raise _ERRORS.get(code, ProfdError)(details) from None

    def _connection_error(self, timed_out: bool, details: str) -> ProfdError:
        """gRPC has one status for all of these failures, so only its text tells them apart."""
        address, settings = self._address, self._settings
        if address is None:
            if pid := stopped_daemon(settings):
                return Unreachable(f"The daemon is stopped: `kill -CONT {pid}` resumes it.")
            what = "is not answering" if timed_out else "has gone away"
            return Unreachable(f"The daemon {what}. Its log is {settings.log}.")
        if self._has_answered:
            return Unreachable(f"The connection to {address} was lost. Check that host.")
        if "connection refused" in details:
            return Unreachable(
                f"No daemon listens on {address}. "
                f"Start one there with `profd --listen 0.0.0.0:{address.port}`."
            )
        if timed_out or any(sign in details for sign in ("unreachable", "no route", "timed out")):
            return Unreachable(
                f"{address} does not answer. Check that the host is up, and that no firewall "
                "closes the port."
            )
        if not settings.uses_tls:
            return Denied(
                f"{address} closed the connection. If it uses TLS, set PROFD_TLS_DIR to your "
                "certificates."
            )
        # TLS 1.3 rejects a client after the handshake, which gRPC reports as a closed socket.
        return Denied(
            f"No secure connection to {address} could be made. Both ends need certificates from "
            f"one `profctl certs` that have not expired; yours are in {settings.tls_dir}."
        )


def _open_tcp(address: Address, settings: Settings) -> grpc.Channel:
    found = _resolve(address)
    target = f"ipv{6 if ':' in found[0].host else 4}:{','.join(map(str, found))}"
    if settings.uses_tls:
        name = ("grpc.ssl_target_name_override", DAEMON_NAME)
        options = (*_OPTIONS, *_TCP_OPTIONS, name)
        return grpc.secure_channel(target, credentials(settings.tls_dir), options)
    if not all(each.is_loopback for each in found):
        raise Denied(
            f"Reaching {address.host} needs mutual TLS, and {settings.tls_dir} does not exist. "
            "Run `profctl certs`, or set PROFD_TLS_DIR to your certificates."
        )
    return grpc.insecure_channel(target, (*_OPTIONS, *_TCP_OPTIONS))


def _resolve(address: Address) -> list[Address]:
    """Asks the OS. gRPC's resolver knows only DNS and /etc/hosts, but clusters use LDAP and NIS."""
    try:
        entries = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise Unreachable(
            f"The name {address.host} is not known here. Check it, or give its address."
        ) from None
    found = [Address(str(entry[4][0]), address.port) for entry in entries]
    return list(dict.fromkeys([each for each in found if ":" not in each.host] or found))


def credentials(folder: Path) -> grpc.ChannelCredentials:
    """The client's TLS credentials, which are read again when its certificate is renewed."""
    try:
        modified_ns = (folder / "client.crt").stat().st_mtime_ns
    except OSError:
        modified_ns = 0
    return _cached_credentials(folder, modified_ns)


@lru_cache(maxsize=4)
def _cached_credentials(folder: Path, modified_ns: int) -> grpc.ChannelCredentials:
    identity = read_identity(folder, "client")
    return grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)
