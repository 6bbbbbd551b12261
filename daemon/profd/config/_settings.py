"""Loads the settings. A flag overrides the environment, which overrides the TOML file.

A wrong setting fails only what needs it: a running daemon can still be reached, and stopped.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from profd.agent._shared.address import AGENT_SOCKET, default_directories
from profd.config import _file
from profd.config._network import DEFAULT_PORT, Address, parse_listener
from profd.config._quantities import parse_size
from profd.config._rules import parse_rules
from profd.model import Invalid, Rule

T = TypeVar("T")

_METRICS_PORT = 7462


class Settings(Struct, frozen=True, kw_only=True):
    directory: Path
    store: Path
    store_limit: int
    history: bool
    log_format: Literal["console", "json"]
    agent_group: str | None
    """A group whose members' jobs may use this daemon too."""
    control_dir: Path
    """The control socket's directory. It differs from `directory` when containers mount that."""
    listen: Address | None
    port: int
    """The TCP port for an address that is given without one."""
    tls_dir: Path
    uses_tls: bool
    """Whether TCP uses TLS, which it does if `tls_dir` was set or exists."""
    metrics: Address | None
    exit_with: int | None
    """The daemon exits when the process with this pid does."""
    rules: tuple[Rule, ...]
    file: Path | None
    """The TOML file that was read."""
    mistakes: tuple[tuple[str, str], ...] = ()
    """Each wrong key, and what is wrong. Its field holds the default, so call `require` first."""
    skipped_rules: tuple[str, ...] = ()
    """What is wrong with each configured rule that is not in `rules`."""

    def require(self, *keys: str) -> None:
        """Raise if one of these keys is wrong. With no keys, if any is: a daemon needs them all."""
        for key, mistake in self.mistakes:
            if key in keys or not keys:
                raise Invalid(mistake)

    @property
    def all_mistakes(self) -> list[str]:
        return [*(mistake for _, mistake in self.mistakes), *self.skipped_rules]

    @property
    def control_socket(self) -> Path:
        return self.control_dir / "control.sock"

    @property
    def agent_socket(self) -> Path:
        return self.directory / AGENT_SOCKET

    @property
    def lock(self) -> Path:
        return self.directory / "daemon.lock"

    @property
    def log(self) -> Path:
        """The log file of a daemon that runs in the background."""
        return self.control_dir / "daemon.log"

    @property
    def control_address(self) -> str:
        """The control socket as a gRPC URI."""
        return "unix:" + self.control_socket.as_uri().removeprefix("file://")


class SettingsFile(Struct, forbid_unknown_fields=True):
    """The keys of the TOML file. Each key but `rules` is also a variable: `dir` is PROFD_DIR."""

    dir: str | None = None
    store: str | None = None
    store_limit: str | int = "10GB"
    history: Literal["on", "off"] = "on"
    log_format: Literal["console", "json"] = "console"
    agent_group: str | None = None
    control_dir: str | None = None
    listen: str | int | None = None
    port: str | int = DEFAULT_PORT
    tls_dir: str | None = None
    metrics: str | int | None = None
    exit_with: str | int | None = None
    rules: tuple[Any, ...] = ()


class _Values:
    """Each key's value from the file, the environment or a flag, and the mistakes found in them."""

    def __init__(self, file: Path | None, flags: dict[str, str | None]) -> None:
        self.mistakes: dict[str, str] = {}
        self._given: dict[str, tuple[Any, str]] = {}
        """By key: its value, and where that comes from."""
        for key in SettingsFile.__struct_fields__:
            if flags.get(key):
                self._given[key] = (flags[key], f"The option --{key.replace('_', '-')}")
            elif key != "rules" and (value := os.environ.get(variable := f"PROFD_{key.upper()}")):
                self._given[key] = (value, f"The variable {variable}")
        if file is not None:
            self._add_file(file)

    def parse(self, key: str, parser: Callable[[Any], T]) -> T:
        """Parse a key's value. If it has none, or a wrong one, parse its default."""
        if key in self._given:
            value, origin = self._given[key]
            try:
                return parser(_check(key, value))
            except Invalid as error:
                self.mistakes[key] = f"{origin} is wrong: {error}"
        return parser(getattr(SettingsFile(), key))

    def _add_file(self, file: Path) -> None:
        try:
            values = _file.read(file)
        except Invalid as error:
            if "dir" not in self._given:  # there is no telling which daemon is meant
                raise
            self.mistakes[""] = str(error)
            return
        for key, value in values.items():
            if key in SettingsFile.__struct_fields__:
                origin = f"The setting {key} in {file}"
                if key in self._given:
                    self._check_overridden(key, value, origin)
                self._given.setdefault(key, (value, origin))
            elif isinstance(value, _file.Unreadable):
                self.mistakes[key] = f"Cannot read the configuration {file}: {value.reason}."
            else:
                self.mistakes[key] = (
                    f"The configuration {file} is wrong: it has the unknown field "
                    f"`{key[:100]}`. The settings are {', '.join(SettingsFile.__struct_fields__)}."
                )
        # TOML puts a setting that is written below a rule into that rule.
        for rule in rules if isinstance(rules := values.get("rules"), list) else ():
            for key in SettingsFile.__struct_fields__ if isinstance(rule, dict) else ():
                if key in rule:
                    self.mistakes[key] = f"The setting {key} in {file} must go above [[rules]]."

    def _check_overridden(self, key: str, value: Any, origin: str) -> None:
        try:
            _check(key, value)
        except Invalid as error:
            self.mistakes[f"overridden {key}"] = f"{origin} is wrong: {error}"


def load_settings(config: str | None = None, **flags: str | None) -> Settings:
    """`config` is the path of the TOML file. `flags` are named like that file's keys.

    Raises only if the daemon's sockets cannot be found. Other mistakes are kept in the result.
    """
    named = config or os.environ.get("PROFD_CONFIG")
    if named and "\0" in named:
        raise Invalid("The configuration's path holds a NUL character. Remove it.")
    file = _path(named) if named else _xdg("CONFIG", ".config") / "profd/config.toml"
    present = bool(named) or os.path.exists(file)
    values = _Values(file if present else None, flags)

    def path(key: str) -> Path | None:
        return values.parse(key, lambda text: _path(text) if text else None)

    directory = path("dir") or _path(default_directories()[0])
    tls_dir, default_tls_dir = path("tls_dir"), _xdg("CONFIG", ".config") / "profd/tls"
    port = values.parse("port", lambda given: _number(given, 65535))
    rules, skipped_rules = values.parse("rules", lambda tables: parse_rules(tables, file))
    # A slip in a header, such as [rules] or [[rule]], costs only those rules.
    skipped_rules += tuple(filter(None, (values.mistakes.pop(k, "") for k in ("rules", "rule"))))
    settings = Settings(
        directory=directory,
        store=path("store") or _xdg("DATA", ".local/share") / "profd/captures",
        store_limit=values.parse("store_limit", _store_limit),
        history=values.parse("history", lambda given: given == "on"),
        log_format=values.parse("log_format", lambda name: name),
        agent_group=values.parse("agent_group", lambda name: name or None),
        control_dir=path("control_dir") or directory,
        listen=values.parse("listen", lambda given: parse_listener(given, port)),
        port=port,
        tls_dir=tls_dir or default_tls_dir,
        uses_tls=tls_dir is not None or os.path.lexists(default_tls_dir),
        metrics=values.parse("metrics", lambda given: parse_listener(given, _METRICS_PORT)),
        exit_with=values.parse("exit_with", lambda pid: _number(pid, 2**31 - 1) if pid else None),
        rules=rules,
        file=file if present else None,
        skipped_rules=skipped_rules,
        mistakes=tuple(values.mistakes.items()),
    )
    settings.require("dir", "control_dir")
    return settings


def _check(key: str, value: Any) -> Any:
    """The value, if it has the key's type."""
    if isinstance(value, _file.Unreadable):
        raise Invalid(f"{value.reason}.")
    try:
        if isinstance(value, str) and b"\0" in os.fsencode(value):
            raise Invalid("It holds a NUL character. Remove it.")
    except UnicodeError:
        raise Invalid("This locale lacks one of its characters. Set LC_ALL=C.UTF-8.") from None
    try:
        return getattr(msgspec.convert({key: value}, SettingsFile), key)
    except (msgspec.ValidationError, UnicodeError) as error:
        hint = {
            "history": ' Use "on" or "off".',
            "log_format": " Use console or json.",
            "rules": " Start each with [[rules]].",
        }
        raise Invalid(f"{str(error).partition(' - at ')[0][:200]}.{hint.get(key, '')}") from None


def _store_limit(given: str | int) -> int:
    if not 0 < (limit := parse_size(str(given))) < 2**63:
        raise Invalid("The store's limit must be more than zero and fit a disk, as in 10GB.")
    return limit


def _number(given: str | int, maximum: int) -> int:
    text = str(given)
    if not (text.isdecimal() and len(text) <= 10 and 0 < int(text) <= maximum):
        raise Invalid(f"It must be a number from 1 to {maximum}, not {text[:100]!r}.")
    return int(text)


def _xdg(kind: str, default: str) -> Path:
    chosen = os.environ.get(f"XDG_{kind}_HOME", "")
    return Path(chosen) if os.path.isabs(chosen) else _path("~") / default


def _path(text: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))
