"""The `profd` command."""

from __future__ import annotations

try:
    import asyncio
    import os
    import queue
    import sys
    import threading
    from collections.abc import Iterator
    from contextlib import contextmanager, suppress

    import click
    import structlog

    from profd.config import StartStatus, _flags, load_settings, report_start
    from profd.daemon._server import AlreadyRunning, serve
    from profd.model import Invalid, ProfdError
except KeyboardInterrupt:  # these imports take most of the daemon's start
    raise SystemExit(130) from None

_MAX_UNWRITTEN_LINES = 10_000
_FLUSH_TIMEOUT_S = 2.0


@click.command(cls=_flags.Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--config", metavar="FILE", help="The TOML configuration file.")
@click.option("--dir", metavar="DIR", help="The directory for the daemon's sockets.")
@click.option("--store", metavar="DIR", help="The directory where captures are stored.")
@click.option(
    "--store-limit",
    metavar="SIZE",
    help="Size limit of the store. Above it, the oldest captures are removed.",
)
@click.option(
    "--log-format", type=click.Choice(["console", "json"]), help="The format of the log [console]."
)
@click.option("--agent-group", metavar="GROUP", help="Also accept jobs of the users in this group.")
@click.option(
    "--control-dir", metavar="DIR", help="A separate directory for the control socket and the log."
)
@click.option(
    "--listen", metavar="[HOST:]PORT", help="Also serve the API on this TCP address [off]."
)
@click.option(
    "--tls-dir", metavar="DIR", help="The directory with the certificates from `profctl certs`."
)
@click.option(
    "--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics on this address [off]."
)
@click.option("--exit-with", metavar="PID", help="Exit when the process with this pid exits.")
@click.option("--notify", is_flag=True, hidden=True)
@click.version_option(package_name="profd")
def main(notify: bool, **flags: str | None) -> None:
    """Run the profd daemon in the foreground, logging to stderr.

    A port without a host listens on loopback. On any other address, --listen needs certificates.

    \b
    Example:
      profd --listen 0.0.0.0:7461 --metrics 7462 --log-format json
    """

    def report(status: StartStatus, message: str = "") -> None:
        if notify:  # a client has started this daemon, and may be waiting for it
            report_start(status, message)

    try:
        settings = load_settings(**flags)
        with _logging(settings.log_format):
            asyncio.run(serve(settings, lambda: report(StartStatus.READY)))
    except ProfdError as error:
        locked = isinstance(error, AlreadyRunning)
        report(StartStatus.LOCKED if locked else StartStatus.FAILED, str(error))
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, Invalid) else 1)


class _StderrLogger:
    """Writes the log on a thread, so that a full or slow disk cannot fail or delay a capture."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="profd-log", daemon=True)
        self._writer.start()

    def close(self) -> None:
        self._lines.put(None)
        self._writer.join(_FLUSH_TIMEOUT_S)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(2, line.encode(errors="replace") + b"\n")

    def msg(self, line: str) -> None:
        if self._lines.qsize() < _MAX_UNWRITTEN_LINES:
            self._lines.put(line)

    info = warning = error = exception = msg


@contextmanager
def _logging(log_format: str) -> Iterator[None]:
    logger = _StderrLogger()
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
        repr_native_str=True,
        exception_formatter=structlog.dev.plain_traceback,
    )
    as_json = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *(as_json if log_format == "json" else [console]),
        ],
        logger_factory=lambda: logger,
    )
    try:
        yield
    finally:
        logger.close()


if __name__ == "__main__":
    main()
