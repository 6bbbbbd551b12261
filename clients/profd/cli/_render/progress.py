"""Follows a capture until it ends, and shows its progress on stderr."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from profd.cli._terminal.output import note, safe
from profd.client import Client
from profd.client._diagnose.local import watch_and_locate
from profd.model import Busy, Capture, Options, Selector, State, Unreachable
from profd.model._text import plural, size

if TYPE_CHECKING:
    from profd.client.fleet import Fleet

_STAGES = {
    State.WAITING: "waiting for the next step",
    State.WARMUP: "warming up",
    State.RECORDING: "recording",
    State.FINISHING: "finishing, while the job runs on",
    State.STORING: "storing and checking",
}


def follow(client: Client, capture: Capture) -> Capture:
    title = f"Capture {capture.id}"
    located: set[int] = set()

    def on_message(text: str) -> None:
        StatusLine().clear()
        note(text)

    def changes() -> Iterator[Capture]:
        return watch_and_locate(client, capture.id, located, on_message)

    try:
        return _follow(title, changes, lambda: client.stop(capture.id))
    except Unreachable as error:
        raise Unreachable(
            f"{error} The job ends the window by itself and keeps the trace for the next daemon: "
            f"see `profctl show {capture.id}`."
        ) from None


def capture_on_hosts(fleet: Fleet, selector: Selector, options: Options) -> Capture:
    """Trigger a capture on other hosts, follow it, and collect it into the local store."""
    try:
        armed = fleet.trigger(selector, options)
        hosts = {target.host for target in armed.targets if not target.state.final}
        title, line = f"Capture on {plural(len(hosts), 'host')}", StatusLine()
        _follow(title, fleet.watch, fleet.stop)
    except KeyboardInterrupt:
        fleet._capture.cancel()
        raise

    def progress(done: int, total: int) -> None:
        if done < total:
            line.show(f"{title}: downloading {size(total)}", f", {done / total:.0%}")
        else:
            line.show(f"{title}: merging {size(total)}", "")

    try:
        return fleet.collect(progress)
    finally:
        line.clear()


def _follow(
    title: str, watch: Callable[[], Iterator[Capture]], stop: Callable[[], object]
) -> Capture:
    """The first Ctrl-C ends the window and keeps it. A second one stops waiting."""
    line = StatusLine()
    try:
        try:
            return _show_progress(title, watch(), line)
        except KeyboardInterrupt:
            line.clear()
            note("Ending the window. Press Ctrl-C again to stop waiting for its trace.")
            with suppress(Busy):
                stop()
            return _show_progress(title, watch(), line)
    finally:
        line.clear()


def _show_progress(title: str, changes: Iterator[Capture], line: StatusLine) -> Capture:
    for capture in changes:
        if capture.state.final:
            break
        slowest = next((t for t in capture.targets if t.state is capture.state), None)
        text, count = f"{title}: {_STAGES[capture.state]}", ""
        if capture.state is State.RECORDING and slowest is not None:
            options = capture.options
            text += " (Ctrl-C ends it)" if options.until_stopped else ""
            total = (options.active_iters or 0) * (options.repeat or 1)
            count = (
                f", {slowest.steps}/{total} steps"
                if total
                else f", {plural(slowest.steps, 'step')}"
            )
        if slowest is not None and slowest.reason and capture.state is not State.STORING:
            text += f"; {slowest.label}: {slowest.reason}"
        line.show(safe(text), count)
    return capture


class StatusLine:
    """In a terminal, one line that is redrawn. Elsewhere, a new line for each stage."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._shown = ""

    def show(self, text: str, count: str) -> None:
        if self._live:
            fitted = (text + count)[: shutil.get_terminal_size().columns - 1]
            click.echo(f"\r{fitted}\x1b[K", err=True, nl=False)
        elif text != self._shown:
            click.echo(text, err=True)
        self._shown = text

    def clear(self) -> None:
        if self._live:
            click.echo("\r\x1b[K", err=True, nl=False)
