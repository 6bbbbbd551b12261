"""Runs a command to its end, and asks the daemon what became of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from profd.agent._process import identity
from profd.agent._shared.protocol import PROFILE_VARIABLE
from profd.client._client import Client
from profd.client._postmortem import DeathDiagnosis, diagnose_death
from profd.client._profile import running
from profd.client._profile.output import Output
from profd.config import Settings
from profd.model import (
    Capture,
    Invalid,
    Options,
    ProcessGoodput,
    ProfdError,
    Selector,
    check_options,
    check_selector,
    wire,
)
from profd.model._checks import check_arguments
from profd.model.summary import Summary
from profd.v1 import daemon_pb2 as pb

_START_TIMEOUT_S = 10.0
_FINISH_TIMEOUT_S = 900.0


class Profile(Struct, frozen=True, kw_only=True):
    """How a command ended, and where its time went."""

    exit_status: int
    """As a shell gives it: 128 plus the number for a signal, and 126 or 127 if it cannot run."""
    started: bool = True
    """False if there is no such program, or it cannot be run."""
    capture: Capture | None = None
    """Of its steady steps. It is in the store."""
    summary: Summary | None = None
    problem: str = ""
    """Why there is no summary."""
    took_steps: bool | None = None
    """None if that is unknown, because profd could not follow the command."""
    goodput: tuple[ProcessGoodput, ...] = ()
    """Of each process that took steps, from its start to its exit."""
    peak_bytes: int | None = None
    """The most resident memory that any one of those had."""
    device_peak_bytes: int | None = None
    """The same for CUDA memory in tensors."""
    postmortem: DeathDiagnosis | None = None
    interrupted: bool = False
    """Whether Ctrl-C or SIGTERM came for the caller while the command ran."""
    output: str = ""
    """If it failed or took no step, the last lines of its stdout, where that is a file."""
    notes: tuple[str, ...] = ()


@check_arguments
def profile(
    command: Sequence[str],
    options: Options | None = None,
    *,
    ranks: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
    stdout: int | None = None,
    settings: Settings | None = None,
    on_message: Callable[[str], None] = lambda text: None,
) -> Profile:
    """Run a command to its end, and profile the job that it starts on this host.

    The command has this process's streams, or the descriptor `stdout` for its own. On the main
    thread, Ctrl-C and SIGTERM go to it while it runs. Only bad arguments raise: whatever else
    fails, the command runs, and `problem` says why there is no answer. `on_message` hears of that
    at once.
    """
    if not command:
        raise Invalid("command must be a program and its arguments, and is empty.")
    check_options(options := options or Options())
    if ranks:
        check_selector(Selector(ranks=tuple(ranks)))
    variables = dict(os.environ if environment is None else environment)
    files = running.inherited_files()  # before gRPC opens any
    output = Output(stdout)
    with ExitStack() as stack:
        client, problem = None, ""
        try:
            client, variables = _follow(stack, variables, options, ranks, settings)
            for mistake in client.settings.all_mistakes:
                on_message(f"Warning: {mistake}")
        except (ProfdError, OSError) as error:
            problem = str(error)
            on_message(f"Warning: the command will run, but cannot be profiled. {error}")
        ending = running.run(command, variables, stdout, files)
        found = Profile(exit_status=ending.status, interrupted=ending.interrupted, problem=problem)
        if ending.problem:
            return replace(found, problem=ending.problem, started=False, took_steps=False)
        if client is not None:
            found = _finish(client, variables[PROFILE_VARIABLE], found)
    has_failed = found.took_steps is False or (found.exit_status and not found.interrupted)
    return replace(found, output=output.tail()) if has_failed else found


def _follow(
    stack: ExitStack,
    variables: dict[str, str],
    options: Options,
    ranks: Sequence[int],
    settings: Settings | None,
) -> tuple[Client, dict[str, str]]:
    """The daemon follows the command until `stack` is closed. Returns the command's variables."""
    if identity.disabled(variables):
        raise ProfdError("PROFD_DISABLE is set. Unset it.")
    client = stack.enter_context(Client(settings))
    channel = client._channel
    # The stream can have no deadline, and a daemon that is stuck must not hold the job up.
    channel.call("GetClock", pb.GetClockRequest(), _START_TIMEOUT_S)
    request = pb.FollowCommandRequest(options=wire.fields(options), ranks=ranks)
    answers = stack.enter_context(closing(channel.stream(channel.stub.FollowCommand(request))))
    return client, {**client.job_environment(variables), PROFILE_VARIABLE: next(answers).key}


def _finish(client: Client, key: str, found: Profile) -> Profile:
    try:
        request = pb.FinishCommandRequest(key=key)
        answer: Any = client._channel.call("FinishCommand", request, _FINISH_TIMEOUT_S)
        found = replace(
            found,
            problem=answer.problem,
            took_steps=answer.took_steps,
            goodput=tuple(wire.value(each, ProcessGoodput) for each in answer.goodput),
            peak_bytes=answer.peak_bytes or None,
            device_peak_bytes=answer.device_peak_bytes or None,
            notes=tuple(answer.notes),
        )
        # A job may run a tool that fails, and a wrapper may hide the job's own failure.
        if answer.postmortem_id and (answer.trainer_died or found.exit_status or found.problem):
            with suppress(ProfdError, IndexError):
                postmortem = client.postmortems(id_prefix=answer.postmortem_id)[0]
                found = replace(found, postmortem=diagnose_death(postmortem))
        if answer.HasField("capture"):
            capture = wire.value(answer.capture, Capture)
            found = replace(found, summary=client.summary(capture.id), capture=capture)
    except ProfdError as error:
        return replace(found, problem=str(error))
    return found
