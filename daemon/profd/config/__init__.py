"""Settings that the daemon and its clients share, and how a client finds its daemon."""

from profd.config._directory import check_directory, make_directory
from profd.config._launch import (
    StartStatus,
    daemon_is_up,
    ensure_daemon,
    report_start,
    stopped_daemon,
)
from profd.config._network import DAEMON_NAME, Address, parse_address, read_identity
from profd.config._quantities import parse_duration, parse_size
from profd.config._rules import parse_memory, parse_slow
from profd.config._settings import Settings, load_settings

__all__ = [
    "DAEMON_NAME",
    "Address",
    "Settings",
    "StartStatus",
    "check_directory",
    "daemon_is_up",
    "ensure_daemon",
    "load_settings",
    "make_directory",
    "parse_address",
    "parse_duration",
    "parse_memory",
    "parse_size",
    "parse_slow",
    "read_identity",
    "report_start",
    "stopped_daemon",
]
