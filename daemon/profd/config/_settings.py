"""Each setting comes from a flag, else from the environment, else from the TOML file."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from profd.agent._address import AGENT_SOCKET, default_directories
from profd.config._quantities import parse_size
from profd.model import Invalid

_MAX_FILE_BYTES = 1 << 20


class Settings(Struct, frozen=True, kw_only=True):
    directory: Path
    store: Path
    store_limit: int
    log_format: Literal["console", "json"]
    agent_group: str | None
    """A group whose members' jobs may use this daemon too."""
    file: Path | None
    """The TOML file that was read."""

    @property
    def control_socket(self) -> Path:
        return self.directory / "control.sock"

    @property
    def agent_socket(self) -> Path:
        return self.directory / AGENT_SOCKET

    @property
    def lock(self) -> Path:
        return self.directory / "daemon.lock"

    @property
    def log(self) -> Path:
        """Where a daemon in the background writes."""
        return self.directory / "daemon.log"

    @property
    def control_address(self) -> str:
        """The control socket as gRPC names it, which is a URI."""
        return "unix:" + self.control_socket.as_uri().removeprefix("file://")


class _Given(Struct, forbid_unknown_fields=True):
    """The keys of the file. In capitals and after PROFD_, each is also a variable."""

    dir: str | None = None
    store: str | None = None
    store_limit: str | int = "10GB"
    log_format: Literal["console", "json"] = "console"
    agent_group: str | None = None


def load_settings(config: str | None = None, **flags: str | None) -> Settings:
    """`config` is the TOML file, and `flags` have the names of its keys."""
    named = config or os.environ.get("PROFD_CONFIG")
    file = _path(named) if named else _xdg("CONFIG", ".config") / "profd/config.toml"
    present = bool(named) or os.path.exists(file)
    values = _read(file) if present else {}
    _convert(values, f"The configuration {file}")
    for key in _Given.__struct_fields__:
        if chosen := flags.get(key) or os.environ.get(f"PROFD_{key.upper()}"):
            values[key] = chosen
    given = _convert(values, "A flag or a PROFD_ variable")
    if (store_limit := parse_size(str(given.store_limit))) <= 0:
        raise Invalid("The store's limit must be more than zero, as in 10GB.")
    return Settings(
        directory=_path(given.dir or default_directories()[0]),
        store=_path(given.store or _xdg("DATA", ".local/share") / "profd/captures"),
        store_limit=store_limit,
        log_format=given.log_format,
        agent_group=given.agent_group,
        file=file if present else None,
    )


def _read(file: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MB")
        # Windows editors add a byte-order mark, or save as UTF-16.
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return tomllib.loads(data.decode(encoding))
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Invalid(f"Cannot read the configuration {file}: {reason}.") from None


def _convert(values: dict[str, Any], origin: str) -> _Given:
    try:
        return msgspec.convert(values, _Given)
    except msgspec.ValidationError as error:
        keys = ", ".join(_Given.__struct_fields__)
        raise Invalid(f"{origin} is wrong: {error}. The settings are {keys}.") from None


def _xdg(kind: str, default: str) -> Path:
    chosen = os.environ.get(f"XDG_{kind}_HOME", "")
    return Path(chosen) if os.path.isabs(chosen) else _path("~") / default


def _path(text: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))
