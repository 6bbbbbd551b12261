"""The daemon's RPCs as typed methods."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from profd._diagnosis.deaths.captures import (
    add_postmortem,
    dead_targets,
    explains,
)
from profd._diagnosis.deaths.order import merged
from profd.client._channel import TIMEOUT_S, TOO_OLD, Channel
from profd.client._environment import with_agent
from profd.client._transfer import download
from profd.config import Address, Settings, ensure_daemon, load_settings, parse_address
from profd.model import (
    MANIFEST,
    Capture,
    DaemonInfo,
    Event,
    Incident,
    Invalid,
    Manifest,
    Options,
    Postmortem,
    Process,
    ProcessGoodput,
    ProcessMemory,
    ProcessScopes,
    ProcessStacks,
    ProcessSteps,
    ProfdError,
    Rule,
    Run,
    ScopeSwitch,
    Selector,
    Unreachable,
    check_options,
    check_rule,
    check_selector,
    wire,
)
from profd.model._checks import check_arguments, check_watch_time
from profd.model._secrets import mask_json
from profd.model.summary import Summary
from profd.v1 import daemon_pb2 as pb

_SHUTDOWN_TIMEOUT_S = 15.0

_MEMORY_TIMEOUT_S = 60.0
_WITHDRAW_S = 1.0


@check_arguments
class Client:
    """Talks to one daemon.

    By default that is this user's daemon on this host, which `start` starts if none is running.
    With an `address` such as "node1" or "node1:7461", it is the daemon that listens there, reached
    with the `port` and `tls_dir` settings. That connection is made at the first call.

    Wherever a method takes a capture's id, a unique prefix or "last" will do.
    """

    _timeout_s = TIMEOUT_S
    """The deadline for calls that the daemon can answer without waiting for a job to start."""
    _trigger_key = ""

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        start: bool = True,
        address: str | Address | None = None,
    ) -> None:
        self.settings = settings or load_settings()
        if address is not None:
            self.settings.require("port", "tls_dir")
        self.address = None if address is None else parse_address(str(address), self.settings.port)
        if self.address is None:
            ensure_daemon(self.settings, start=start)
        self._channel = Channel(self.settings, self.address)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def info(self) -> DaemonInfo:
        return wire.value(self._call("GetInfo", pb.GetInfoRequest()).info, DaemonInfo)

    def shutdown(self, *, wait: bool = False) -> None:
        """Stop the local daemon. With `wait`, return only once it has exited."""
        if not wait or self.address is not None:
            self._call("Shutdown", pb.ShutdownRequest())
            return
        with suppress(Unreachable):  # it may exit before it answers
            self._call("Shutdown", pb.ShutdownRequest())
        _wait_for_exit(self.settings)

    def job_environment(self, environment: Mapping[str, str] | None = None) -> dict[str, str]:
        """The environment for a new job whose agents should connect to this local daemon.

        It is a copy of `environment`, or of this process's, with the changes of `profctl run`.
        """
        require_local(self, "Starting a job")
        base = os.environ if environment is None else environment
        return {**with_agent(base), "PROFD_DIR": str(self.settings.directory)}

    def processes(self, who: int | Selector | None = None) -> list[Process]:
        """Every process that has an agent, or those that a `trigger` of `who` would capture."""
        request = pb.ListProcessesRequest(selector=None if who is None else _selector(who))
        timeout = self._timeout_s if who is None else TIMEOUT_S  # the job may still be starting
        answer = self._channel.call("ListProcesses", request, timeout)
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
        return self._trigger(request)

    def _trigger(self, request: pb.TriggerRequest) -> Capture:
        request.key = self._trigger_key = os.urandom(8).hex()
        try:
            capture = wire.value(self._call("Trigger", request).capture, Capture)
        except KeyboardInterrupt:  # the answer may have been on its way
            self._withdraw()
            raise
        if request.options.recorder and not capture.options.recorder:  # it would ignore --last too
            with suppress(ProfdError):
                self.cancel(capture.id)
            raise ProfdError(TOO_OLD)
        return capture

    def _withdraw(self) -> None:
        """Cancel the latest trigger, unless its window has been ended."""
        if key := self._trigger_key:
            request = pb.StopCaptureRequest(discard=True, trigger_key=key)
            with suppress(ProfdError):
                self._channel.call("StopCapture", request, _WITHDRAW_S)

    def watch(self, capture_id: str) -> Iterator[Capture]:
        """The capture now, and after each change until its state is final."""
        return self._watch(capture_id, timeout=None)

    def wait(self, capture_id: str) -> Capture:
        """Return the capture once its state is final."""
        *_, last = self.watch(capture_id)
        return last

    def stop(self, capture_id: str) -> Capture:
        """End the capture's window, and keep what it has recorded."""
        return self._end(capture_id, discard=False)

    def cancel(self, capture_id: str) -> Capture:
        """End the capture's window, and discard what it has recorded."""
        return self._end(capture_id, discard=True)

    def capture(self, capture_id: str) -> Capture:
        request = pb.GetCaptureRequest(id=wire.fields(capture_id))
        return wire.value(self._call("GetCapture", request).capture, Capture)

    def captures(self) -> list[Capture]:
        """The captures in the store, oldest first."""
        call = self._channel.stub.ListCaptures(pb.ListCapturesRequest(), timeout=TIMEOUT_S)
        return [wire.value(answer.capture, Capture) for answer in self._channel.stream(call)]

    def remove(self, capture_id: str) -> str:
        """Remove a capture from the store. Returns its full id."""
        request = pb.RemoveCaptureRequest(id=wire.fields(capture_id))
        return str(self._call("RemoveCapture", request).id)

    def summary(self, capture_id: str) -> Summary:
        answer = self._call("GetSummary", pb.GetSummaryRequest(id=wire.fields(capture_id)))
        try:
            return msgspec.json.decode(mask_json(answer.json.encode()), type=Summary)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ProfdError(
                f"summary.json of capture {capture_id} cannot be read ({error}). "
                f"`profctl summary {capture_id}` works it out from the trace."
            ) from None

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
            download(self._channel, capture.id, artifact, folder / Path(artifact.file).name)
        (folder / MANIFEST).write_bytes(msgspec.json.encode(Manifest(capture=capture)))
        if postmortem := self._postmortem_of(capture):
            add_postmortem(folder, postmortem)
        return capture

    def _postmortem_of(self, capture: Capture) -> Postmortem | None:
        if pids := tuple(target.pid for target in dead_targets(capture)):
            with suppress(ProfdError):  # the capture is whole without it
                found = self.postmortems(Selector(pids=pids))
                return next((each for each in found if explains(each, capture)), None)
        return None

    def events(self) -> Iterator[Event]:
        """The daemon's events, from the return of this call until the daemon stops."""
        call = self._channel.stub.WatchEvents(pb.WatchEventsRequest())
        call.initial_metadata()
        return (wire.value(answer.event, Event) for answer in self._channel.stream(call))

    def steps(self, who: int | Selector, *, first_step: int = 0) -> list[ProcessSteps]:
        """The last 2,000 steps of each process, leaving out those before `first_step`."""
        check_first_step(first_step)
        request = pb.GetStepsRequest(selector=_selector(who), first_step=first_step)
        answers = self._channel.stream(self._channel.stub.GetSteps(request))
        return [wire.value(answer.steps, ProcessSteps) for answer in answers]

    def goodput(self, who: int | Selector) -> list[ProcessGoodput]:
        """Where each process's wall time has gone since its agent started."""
        request = pb.GetGoodputRequest(selector=_selector(who))
        answers = self._channel.stream(self._channel.stub.GetGoodput(request, TIMEOUT_S))
        return [wire.value(answer.goodput, ProcessGoodput) for answer in answers]

    def history(
        self,
        who: int | Selector | None = None,
        *,
        since: float = 0,
        until: float = 0,
        buckets: int = 0,
        lines: bool = False,
    ) -> list[Run]:
        """The runs between two Unix times, live or ended. A run's id counts as a job's name.

        Each comes with about so many `buckets` of its steps, which have their `lines` on request.
        """
        request = pb.GetHistoryRequest(
            selector=None if who is None else _selector(who),
            since=since,
            until=until,
            buckets=max(min(buckets, 1 << 31), 0),
            lines=lines,
        )
        answers = self._channel.stream(self._channel.stub.GetHistory(request, TIMEOUT_S))
        return [wire.value(answer.run, Run) for answer in answers]

    def memory(
        self, who: int | Selector, *, duration_s: float | None = None, snapshot: bool = False
    ) -> list[ProcessMemory]:
        """What holds each process's memory, and what grows. Its loader workers follow each one.

        It watches them for `duration_s`, 3 s by default. `snapshot` adds CUDA's allocator's state.
        """
        check_watch_time(duration_s)
        request = pb.GetMemoryRequest(
            selector=_selector(who), duration_s=duration_s, snapshot=snapshot
        )
        call = self._channel.stub.GetMemory(request, (duration_s or 0) + _MEMORY_TIMEOUT_S)
        return [wire.value(answer.memory, ProcessMemory) for answer in self._channel.stream(call)]

    def stacks(self, who: int | Selector) -> list[ProcessStacks]:
        """What each thread of each process is running now."""
        request = pb.GetStacksRequest(selector=_selector(who))
        call = self._channel.stub.GetStacks(request, self._timeout_s)
        return [wire.value(answer.stacks, ProcessStacks) for answer in self._channel.stream(call)]

    def add_rule(self, rule: Rule) -> Rule:
        """Add a rule that stays in the daemon until it is removed. Returns it with its id."""
        check_rule(rule)
        request = pb.AddRuleRequest(rule=wire.fields(rule))
        return wire.value(self._channel.call("AddRule", request, TIMEOUT_S).rule, Rule)

    def follow_rule(self, rule: Rule) -> Iterator[Incident]:
        """Apply a rule, and yield its incidents as they happen.

        The rule applies from the return of this call until the iterator or the client is closed.
        The iterator ends when the pids that the rule names have ended.
        """
        check_rule(rule)
        call = self._channel.stub.FollowRule(pb.FollowRuleRequest(rule=wire.fields(rule)))
        answers = self._channel.stream(call)
        next(answers)
        return (wire.value(answer.incident, Incident) for answer in answers)

    def rules(self) -> list[Rule]:
        answer = self._call("ListRules", pb.ListRulesRequest())
        return [wire.value(rule, Rule) for rule in answer.rules]

    def remove_rule(self, rule_id: str) -> None:
        self._call("RemoveRule", pb.RemoveRuleRequest(id=wire.fields(rule_id)))

    def incidents(self, who: int | Selector | None = None, *, limit: int = 0) -> list[Incident]:
        """The stored incidents, oldest first. With a `limit`, only that many of the newest."""
        selector = None if who is None else _selector(who)
        request = pb.ListIncidentsRequest(selector=selector, limit=max(min(limit, 1 << 31), 0))
        call = self._channel.stub.ListIncidents(request, TIMEOUT_S)
        return [wire.value(answer.incident, Incident) for answer in self._channel.stream(call)]

    def postmortems(
        self, who: int | Selector | None = None, *, limit: int = 0, id_prefix: str = ""
    ) -> list[Postmortem]:
        """The stored post-mortems, oldest first. With a `limit`, only that many of the newest."""
        request = pb.ListPostmortemsRequest(
            selector=None if who is None else _selector(who),
            limit=max(min(limit, 1 << 31), 0),
            id=wire.fields(id_prefix),
        )
        answers = self._channel.stream(self._channel.stub.ListPostmortems(request, TIMEOUT_S))
        return merged(wire.value(answer.postmortem, Postmortem) for answer in answers)

    def _call(self, method: str, request: object) -> Any:
        return self._channel.call(method, request, self._timeout_s)

    def _watch(self, capture_id: str, timeout: float | None) -> Iterator[Capture]:
        request = pb.WatchCaptureRequest(id=wire.fields(capture_id))
        for answer in self._channel.stream(self._channel.stub.WatchCapture(request, timeout)):
            yield wire.value(answer.capture, Capture)

    def _end(self, capture_id: str, discard: bool) -> Capture:
        request = pb.StopCaptureRequest(id=wire.fields(capture_id), discard=discard)
        return wire.value(self._call("StopCapture", request).capture, Capture)


def as_selector(who: int | Selector) -> Selector:
    """A checked selector, from a selector or a pid."""
    selector = who if isinstance(who, Selector) else Selector(pids=(who,))
    check_selector(selector)
    return selector


def check_first_step(first_step: int) -> None:
    if not 0 <= first_step < 2**63:
        raise Invalid(f"first_step must be a step's number, from 0 up, and not {first_step}.")


def require_local(client: Client, action: str) -> None:
    if client.address is not None:
        raise Invalid(
            f"{action} works only on the job's own host. Run it there, with a Client that has no "
            "address."
        )


def _selector(who: int | Selector) -> Any:
    return wire.fields(as_selector(who))


def _wait_for_exit(settings: Settings) -> None:
    """The daemon holds its lock file until it exits."""
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
    with settings.lock.open("rb") as lock:
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            time.sleep(0.02)
    raise Unreachable(f"The daemon has not stopped. Its log is {settings.log}.")
