"""The RPCs about the daemon and its captures. They only convert messages and delegate."""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version

from profd.config import Settings
from profd.daemon._agents.registry import Registry
from profd.daemon._agents.selection import STARTING_S
from profd.daemon._api import callers
from profd.daemon._api.job_rpcs import JobRpcs
from profd.daemon._api.rpc import Context, grpc_errors
from profd.daemon._api.triggers import Triggers
from profd.daemon._bus import Bus
from profd.daemon._captures import arming
from profd.daemon._captures.importing import Importer
from profd.daemon._captures.lifecycle import Lifecycle
from profd.daemon._deaths.deaths import Deaths
from profd.daemon._history.keeper import Keeper
from profd.daemon._profiles.profiles import Profiles
from profd.daemon._store.store import Store
from profd.daemon._tasks import uninterrupted
from profd.daemon._watch.watching import IncidentRouter
from profd.model import (
    Busy,
    Capture,
    DaemonInfo,
    NotFound,
    Options,
    Target,
    check_options,
    jobs,
    wire,
)
from profd.model._records import is_past
from profd.v1 import daemon_pb2 as pb

_CHUNK = 1 << 20


class Service(JobRpcs):
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        lifecycle: Lifecycle,
        importer: Importer,
        router: IncidentRouter,
        deaths: Deaths,
        keeper: Keeper,
        profiles: Profiles,
        store: Store,
        bus: Bus,
        shut_down: Callable[[], None],
    ) -> None:
        super().__init__(settings, registry, router, deaths, keeper)
        self._lifecycle = lifecycle
        self._triggers = Triggers(lifecycle)
        self._importer = importer
        self._profiles = profiles
        self._store = store
        self._bus = bus
        self._shut_down = shut_down
        self._version = version("profd")
        self._instance = secrets.token_hex(8)

    async def GetInfo(self, request: pb.GetInfoRequest, context: Context) -> pb.GetInfoResponse:
        info = DaemonInfo(
            pid=os.getpid(),
            version=self._version,
            host=socket.gethostname(),
            directory=str(self._settings.directory),
            store=str(self._store.root),
            store_bytes=await asyncio.to_thread(self._store.size),
            store_limit_bytes=self._store.limit,
            agents=len(self._registry.agents),
            uptime_s=time.monotonic() - self._registry.listening_since,
            listen=str(self._settings.listen or ""),
            metrics=str(self._settings.metrics or ""),
        )
        return pb.GetInfoResponse(info=wire.fields(info))

    async def GetClock(self, request: pb.GetClockRequest, context: Context) -> pb.GetClockResponse:
        return pb.GetClockResponse(unix_ns=time.time_ns(), instance=self._instance)

    async def Shutdown(self, request: pb.ShutdownRequest, context: Context) -> pb.ShutdownResponse:
        async with grpc_errors(context):
            callers.require_local(context, "Stopping the daemon")
            self._shut_down()
            return pb.ShutdownResponse()

    async def Trigger(self, request: pb.TriggerRequest, context: Context) -> pb.TriggerResponse:
        async with grpc_errors(context):
            caller = callers.name(context)
            with callers.audited(caller, request) as outcome:
                capture = await self._lifecycle.trigger(await self._plan(request), caller)
                outcome["capture"] = capture.id
            self._triggers.started(request.key, capture.id)
            return pb.TriggerResponse(capture=wire.fields(capture))

    async def WatchCapture(
        self, request: pb.WatchCaptureRequest, context: Context
    ) -> AsyncIterator[pb.WatchCaptureResponse]:
        async with grpc_errors(context):
            capture = await self._find_capture(request.id)
            if (run := self._lifecycle.runs.get(capture.id)) is None:
                yield pb.WatchCaptureResponse(
                    capture=wire.fields(await self._find_capture(capture.id))
                )
                return
            async for capture in run.watch():
                yield pb.WatchCaptureResponse(capture=wire.fields(capture))

    async def StopCapture(
        self, request: pb.StopCaptureRequest, context: Context
    ) -> pb.StopCaptureResponse:
        async with grpc_errors(context):
            if request.trigger_key:
                self._triggers.withdraw(request.trigger_key)
                return pb.StopCaptureResponse()
            capture = await self._find_capture(request.id)
            run = self._lifecycle.runs.get(capture.id)
            if run is None or run.finished.is_set():
                state = (
                    f"already {capture.state.value}"
                    if capture.state.final
                    else "run by another daemon"
                )
                raise Busy(
                    f"Capture {capture.id} is {state}. `profctl show {capture.id}` shows it."
                )
            self._lifecycle.stop(run, request.discard)
            return pb.StopCaptureResponse(capture=wire.fields(run.snapshot()))

    async def GetCapture(
        self, request: pb.GetCaptureRequest, context: Context
    ) -> pb.GetCaptureResponse:
        async with grpc_errors(context):
            return pb.GetCaptureResponse(capture=wire.fields(await self._find_capture(request.id)))

    async def ListCaptures(
        self, request: pb.ListCapturesRequest, context: Context
    ) -> AsyncIterator[pb.ListCapturesResponse]:
        async with grpc_errors(context):
            for capture in await asyncio.to_thread(self._store.captures):
                run = self._lifecycle.runs.get(capture.id)
                yield pb.ListCapturesResponse(
                    capture=wire.fields(run.snapshot() if run else capture)
                )

    async def RemoveCapture(
        self, request: pb.RemoveCaptureRequest, context: Context
    ) -> pb.RemoveCaptureResponse:
        async with grpc_errors(context):
            capture_id = await asyncio.to_thread(self._store.resolve, request.id)
            await uninterrupted(self._remove(capture_id))
            return pb.RemoveCaptureResponse(id=capture_id)

    async def GetSummary(
        self, request: pb.GetSummaryRequest, context: Context
    ) -> pb.GetSummaryResponse:
        async with grpc_errors(context):
            capture = await self._find_capture(request.id)
            text = None
            if capture.state.has_result:
                text = await asyncio.to_thread(self._store.summary, capture.id)
            if text is None:
                raise NotFound(f"Capture {capture.id} is {capture.state.value}, with no summary.")
            return pb.GetSummaryResponse(json=text)

    async def ReadArtifact(
        self, request: pb.ReadArtifactRequest, context: Context
    ) -> AsyncIterator[pb.ReadArtifactResponse]:
        async with grpc_errors(context):
            capture = await self._find_capture(request.id)
            if "/" in request.file or all(a.file != request.file for a in capture.artifacts):
                raise NotFound(f"Capture {capture.id} has no artifact {request.file[:100]!r}.")
            file = await asyncio.to_thread(self._store.open_artifact, capture.id, request.file)
            try:
                while data := await asyncio.to_thread(file.read, _CHUNK):
                    yield pb.ReadArtifactResponse(data=data)
            finally:
                await asyncio.to_thread(file.close)

    async def ImportCapture(
        self, requests: AsyncIterator[pb.ImportCaptureRequest], context: Context
    ) -> pb.ImportCaptureResponse:
        async with grpc_errors(context):
            callers.require_local(context, "Importing a capture")
            parts = aiter(requests)
            first = await anext(parts, pb.ImportCaptureRequest())
            chunks = (part.data async for part in parts)
            capture = await self._importer.add(wire.value(first.capture, Capture), chunks)
            return pb.ImportCaptureResponse(capture=wire.fields(capture))

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: Context
    ) -> AsyncIterator[pb.WatchEventsResponse]:
        async with grpc_errors(context):
            with self._bus.subscribe() as events:
                await context.send_initial_metadata(())  # tells the client that it is subscribed
                async for event in events:
                    yield pb.WatchEventsResponse(event=wire.fields(event))

    async def FollowCommand(
        self, request: pb.FollowCommandRequest, context: Context
    ) -> AsyncIterator[pb.FollowCommandResponse]:
        async with grpc_errors(context):
            callers.require_local(context, "Profiling a command")
            check_options(options := wire.value(request.options, Options))
            with self._profiles.following(options, request.ranks, callers.LOCAL) as command:
                yield pb.FollowCommandResponse(key=command.key)
                await command.closed.wait()

    async def FinishCommand(
        self, request: pb.FinishCommandRequest, context: Context
    ) -> pb.FinishCommandResponse:
        async with grpc_errors(context):
            return pb.FinishCommandResponse(**wire.fields(await self._profiles.finish(request.key)))

    async def _remove(self, capture_id: str) -> None:
        await asyncio.to_thread(self._store.remove, capture_id)
        self._lifecycle.runs.pop(capture_id, None)
        self._bus.publish("capture.removed", capture_id=capture_id)

    async def _plan(self, request: pb.TriggerRequest) -> jobs.Plan:
        options = wire.value(request.options, Options)
        check_options(options)
        if request.share:
            share = [wire.value(target, Target) for target in request.share]
            return arming.plan_share(share, options, self._registry.agents)
        deadline = time.monotonic() + STARTING_S
        selection = await self._select(request.selector)
        # On a torch that is new to it, an agent first takes some seconds to check what works.
        while time.monotonic() < deadline and not is_past(options) and selection.is_checking:
            await asyncio.sleep(0.2)
            await self._registry.refresh(selection.agents)
        return arming.plan(selection, options)

    async def _find_capture(self, text: str) -> Capture:
        """Look a capture up by its id, a prefix of its id, or "last"."""
        runs = self._lifecycle.runs
        capture_id = text if text in runs else await asyncio.to_thread(self._store.resolve, text)
        if (run := runs.get(capture_id)) is not None:
            return run.snapshot()
        return await asyncio.to_thread(self._store.load, capture_id)
