"""Reports the hosts that dropped out of a command."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from profd.cli._terminal.output import FAILURE, PARTIAL, note

if TYPE_CHECKING:
    from profd.client.fleet import Fleet


def failures_of(fleet: Fleet | None) -> dict[str, str]:
    """Why each host dropped out of the fleet's latest request."""
    return {} if fleet is None else {host: str(error) for host, error in fleet.failures.items()}


def failures_json(fleet: Fleet | None) -> dict[str, dict[str, str]]:
    """The key that --json gains when a command runs across hosts."""
    return {} if fleet is None else {"failures": failures_of(fleet)}


def describe_failure(host: str, error: object) -> str:
    return f"Host {host} is missing. {error}"


def note_failures(failures: Mapping[str, str]) -> None:
    for host, error in failures.items():
        note(describe_failure(host, error))


def finish(fleet: Fleet | None, answered: Sequence[object] = ()) -> None:
    """Name the missing hosts, and exit if there are any, or if a process has not `answered`."""
    note_failures(failures := failures_of(fleet))
    if failures or not all(answered):
        raise SystemExit(FAILURE if answered and not any(answered) else PARTIAL)
