"""Builds the daemon's parts, serves until asked to stop, and closes them in reverse order."""

from __future__ import annotations

import asyncio
import fcntl
import grp
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from msgspec.structs import replace

from profd.config import Settings, make_directory
from profd.daemon._agents import exits, goodput
from profd.daemon._agents.registry import Registry
from profd.daemon._api import tcp
from profd.daemon._api.service import Service
from profd.daemon._bus import Bus
from profd.daemon._captures.importing import Importer
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._deaths.deaths import Deaths
from profd.daemon._deaths.vitals import Monitor
from profd.daemon._devices.health import Health
from profd.daemon._history.announcing import Announcer
from profd.daemon._history.keeper import Keeper
from profd.daemon._profiles.profiles import Profiles
from profd.daemon._resources import following
from profd.daemon._store.backlog import Backlog
from profd.daemon._store.checker import Checker
from profd.daemon._store.incidents import IncidentStore
from profd.daemon._store.postmortems import PostmortemStore
from profd.daemon._store.runs import RunStore
from profd.daemon._store.store import Store
from profd.daemon._watch.auto_capture import AutoCapture
from profd.daemon._watch.incident_capture import IncidentCapture
from profd.daemon._watch.rules import Rules
from profd.daemon._watch.watching import IncidentRouter
from profd.model import Busy, Denied, Invalid
from profd.v1 import daemon_pb2, daemon_pb2_grpc

MAX_CONCURRENT_RPCS = 1024
_SERVICE = daemon_pb2.DESCRIPTOR.services_by_name["DaemonService"].full_name
_LOCK_CHECK_S = 5.0
_FLUSH_S = 2.0

log = structlog.get_logger()


class AlreadyRunning(Busy):
    """Another daemon holds the socket directory's lock."""


async def serve(settings: Settings, on_ready: Callable[[], None]) -> None:
    settings.require()
    os.umask(0o077)
    _, file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (file_limit, file_limit))
    make_directory(settings)
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async with AsyncExitStack() as stack:
        lock = _lock(settings.lock)
        stack.callback(os.close, lock)
        bus = Bus()
        store = Store(settings.store, settings.store_limit)
        registry = Registry(bus)
        checker = Checker()
        stack.push_async_callback(checker.close)
        lifecycle = Lifecycle(registry, store, bus, checker)
        await lifecycle.resume()
        for mistake in settings.skipped_rules:
            log.error("rule.skipped", error=mistake)
        rules = Rules(settings, bus)
        stack.push_async_callback(rules.close)
        backlog = Backlog(settings.store, settings.control_dir / "unstored")
        stack.push_async_callback(asyncio.to_thread, backlog.close)
        stack.callback(asyncio.create_task(_keep_flushing(backlog)).cancel)
        incidents = IncidentStore(settings.store, backlog)
        deaths = Deaths(PostmortemStore(settings.store, backlog), lifecycle, bus, Monitor())
        capturers = (AutoCapture(registry, lifecycle), IncidentCapture(lifecycle))
        router = IncidentRouter(registry, rules, incidents, *capturers, deaths, bus)
        profiles = Profiles(lifecycle, deaths, store)
        announcer = Announcer(lifecycle, store, router) if settings.history else None
        runs = RunStore(settings.store, settings.store_limit, backlog)
        keeper = Keeper(registry, lifecycle, deaths, runs, announcer)
        stack.callback(asyncio.create_task(router.workers.follow()).cancel)
        stack.callback(asyncio.create_task(goodput.follow(registry)).cancel)
        stack.callback(asyncio.create_task(following.follow(registry.resources)).cancel)

        stack.callback(settings.agent_socket.unlink, missing_ok=True)
        listeners = (lifecycle, deaths, router, profiles, keeper, Health())
        registry.listen(_agent_socket(settings), *listeners)
        stack.callback(registry.close)

        server = grpc.aio.server(
            options=tcp.SERVER_OPTIONS, maximum_concurrent_rpcs=MAX_CONCURRENT_RPCS
        )
        settings = replace(settings, listen=tcp.listen(server, settings))
        if settings.metrics is not None:
            # Imported here, so that a daemon without metrics does not load prometheus_client.
            from profd.daemon._api.metrics import MetricsServer

            metrics = MetricsServer(registry, lifecycle, store, bus)
            settings = replace(settings, metrics=await metrics.listen(settings.metrics))
            stack.callback(metrics.close)
        importer = Importer(store, checker, bus)
        parts = (registry, lifecycle, importer, router, deaths, keeper, profiles, store, bus)
        service = Service(settings, *parts, stopping.set)
        daemon_pb2_grpc.add_DaemonServiceServicer_to_server(service, server)  # type: ignore[no-untyped-call]
        checks = health.aio.HealthServicer()
        await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        reflection.enable_server_reflection(
            (_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server
        )
        server.add_insecure_port(settings.control_address)
        await server.start()
        stack.push_async_callback(server.stop, 0.5)
        stack.callback(bus.close)
        stack.push_async_callback(lifecycle.close)
        stack.push_async_callback(router.close)
        stack.push_async_callback(keeper.close)
        stack.push_async_callback(deaths.close)
        stack.push_async_callback(profiles.close)

        if settings.exit_with is not None:
            stack.callback(exits.on_exit(settings.exit_with, stopping.set))
        places = ("directory", "store", "listen", "metrics")
        log.info("daemon.started", **{k: str(v) for k in places if (v := getattr(settings, k))})
        on_ready()
        await _wait_for_stop(stopping, lock)
    log.info("daemon.stopped")


def _lock(path: Path) -> int:
    """Take the directory's lock. Without it, a second daemon would replace the first's sockets."""
    try:
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise AlreadyRunning(
            f"A daemon is already running in {path.parent}. `profctl daemon stop` ends it."
        ) from None
    except OSError as error:
        raise Denied(f"Cannot write {path}: {error.strerror}. Choose another PROFD_DIR.") from None
    return lock


def _agent_socket(settings: Settings) -> socket.socket:
    path = settings.agent_socket
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    if (name := settings.agent_group) is not None:
        try:
            group = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
            # The control socket keeps mode 700, so the group can reach only the agent socket.
            for shared, mode in ((path, 0o660), (settings.directory, 0o710)):
                os.chown(shared, -1, group)
                shared.chmod(mode)
        except (KeyError, OverflowError, PermissionError):
            listener.close()
            raise Invalid(f"The agent group {name!r} is not one of this user's groups.") from None
    return listener


async def _keep_flushing(backlog: Backlog) -> None:
    while True:
        if backlog.waiting:
            await asyncio.to_thread(backlog.flush)
        await asyncio.sleep(_FLUSH_S)


async def _wait_for_stop(stopping: asyncio.Event, lock: int) -> None:
    """Wait for a request to stop, or for the socket directory to be deleted, as at logout.

    Without that directory, no client or agent could reach the daemon again.
    """
    while not stopping.is_set() and (await asyncio.to_thread(os.fstat, lock)).st_nlink:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stopping.wait(), _LOCK_CHECK_S)
